"""Report on standard error how fast some jobs ran."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from qsample.runtime.worker import Job


def report(jobs: Sequence["Job"], began: float, context: int) -> None:
    """Print the speed of `jobs`, which were submitted at `began`, by time.monotonic, and have just finished."""
    now, requests = time.monotonic(), [job.request for job in jobs]
    firsts = [job.first_token_at for job in jobs if job.first_token_at is not None]
    if firsts:
        tokens, first = sum(request.generated for request in requests), min(firsts)
        is_decoding = len(jobs) == 1 and tokens > 1 and jobs[0].search is None  # else the prompts' time counts too
        rate = (tokens - 1) / (now - first) if is_decoding else tokens / (now - began)
        facts = [f"{tokens} token{'s' * (tokens > 1)}", f"{rate:.1f} tokens/s", f"first after {first - began:.2f} s"]
        if reused := sum(request.reused for request in requests):
            facts.append(f"{reused} of {sum(request.prompt_length for request in requests)} prompt tokens reused")
        click.secho(", ".join(facts), err=True, dim=True)
    if full := sum(request.finish_reason == "length" and len(request.tokens) >= context for request in requests):
        which = "the output" if len(jobs) == 1 else f"{full} of the {len(jobs)} outputs"
        click.echo(f"The context of {context} tokens ended {which}. --max-context sets its size.", err=True)
