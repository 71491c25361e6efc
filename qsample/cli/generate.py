"""`qsample generate`."""

import json
import warnings
from dataclasses import asdict
from typing import Any

import click

from qsample.cli import options
from qsample.cli.prompt_file import Entry, at, read_entries
from qsample.errors import QsampleError
from qsample.params import SamplingParams


@click.command()
@options.model
@click.option("--prompt", help="Text to continue. The output is streamed.")
@click.option("--input", "path", metavar="FILE", help="A prompt a line, or JSON Lines with parameters; - is stdin.")
@click.option("--chat", is_flag=True, help="Send each text prompt as a user's message, through the chat template.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a completion, in input order.")
@click.option("--slots", type=int, help="Requests to run at once.  [default: 8]")
@options.backend
@options.threads
@options.speculate
@options.sampling
def generate(
    model: str,
    prompt: str | None,
    path: str | None,
    chat: bool,
    as_json: bool,
    slots: int | None,
    backend: str,
    threads: int | None,
    speculate: str | None,
    **sampling: Any,
) -> None:
    """Generate text. A sampling option left out takes the checkpoint's default, or else is neutral."""
    if (prompt is None) == (path is None):
        raise click.UsageError("give exactly one of --prompt and --input")
    params = SamplingParams(**sampling)
    entries = [Entry("", prompt, None, params)] if path is None else read_entries(path, params)
    count = sum(entry.params.n for entry in entries)

    from qsample.runtime.llm import Stream
    from qsample.runtime.runner import DEFAULT_SLOTS, Runner

    beams = max(entry.params.num_beams for entry in entries)
    if slots is None and (count == 1 or beams > DEFAULT_SLOTS):
        slots = beams
    runner = Runner(model, backend=backend, slots=slots, threads=threads, speculate=speculate)
    jobs, places = [], []
    for where, text, messages, own in entries:
        with at(where):
            if chat and isinstance(text, str):
                messages = [{"role": "user", "content": text}]
            jobs += runner.jobs(text if messages is None else runner.needs_tokenizer().encode_chat(messages), own)
            places += [where] * own.n
    if not as_json:
        runner.needs_tokenizer()

    if count == 1 and not as_json:
        with Stream(runner.worker, jobs[0]) as stream:
            for piece in stream:
                click.echo(piece, nl=False, color=True)
        click.echo()
    else:
        with runner.running(jobs):
            for job in jobs:
                done = job.result.result()
                click.echo(json.dumps(asdict(done)) if as_json else done.text, color=True)
    if speculate is not None:
        drafted, accepted = sum(job.request.drafted for job in jobs), sum(job.request.accepted for job in jobs)
        click.echo(f"Accepted {accepted} of {drafted} drafted tokens ({accepted / max(drafted, 1):.0%}).", err=True)
    if any(job.request.truncated for job in jobs):
        warnings.warn("this bundle has no control flow, so it sampled from its top --max-top-k only", stacklevel=1)
    if failed := [(where, job.request.error) for where, job in zip(places, jobs, strict=True) if job.request.error]:
        with at(failed[0][0]):
            raise QsampleError(f"{failed[0][1]} ({len(failed)} of {count} requests failed)")
