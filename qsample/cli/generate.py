"""`qsample generate`."""

import json
import time
import warnings
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from qsample.cli import adapters, options, pace
from qsample.cli.export_flags import on_demand
from qsample.cli.prompt_file import read_records
from qsample.cli.sampling import FLAGS, every_parameter
from qsample.errors import QsampleError, at
from qsample.params import SamplingParams, updated
from qsample.text.prompts import Record

if TYPE_CHECKING:
    from qsample.runtime.llm import Stream


@click.command()
@options.model
@click.option("--prompt", help="Text to continue. The output is streamed.")
@click.option("--input", "path", metavar="FILE", help="Text, JSON, JSON Lines, CSV, TSV or Parquet; - is stdin.")
@options.column
@options.parameters
@click.option("--chat", is_flag=True, help="Send each text prompt as a user's message, through the chat template.")
@options.images
@options.chat_template
@options.template_kwargs
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a completion, in input order.")
@click.option("--slots", type=int, help="Requests to run at once.  [default: 8]")
@options.engine
@adapters.option("A LoRA adapter's folder or hub id. Repeatable, if a column of --input named adapter chooses.")
@every_parameter
@on_demand
def generate(
    model: str,
    prompt: str | None,
    path: str | None,
    column: str | None,
    parameters: list[str] | None,
    chat: bool,
    images: list[dict[str, Any]],
    chat_template_kwargs: Any,
    as_json: bool,
    slots: int | None,
    **settings: Any,
) -> None:
    """Generate text. A sampling option left out takes the checkpoint's default, or else is neutral."""
    if (prompt is None) == (path is None):
        raise click.UsageError("give exactly one of --prompt and --input")
    if (column or parameters is not None) and not path:
        raise click.UsageError(f"{'--column' if column else '--parameters'} needs --input")
    of_flags = SamplingParams(**{name: settings.pop(name) for name in FLAGS})  # the rest are for the Runner
    records = [Record("", prompt, {})] if path is None else read_records(path, column, parameters)
    params = []
    for record in records:
        with at(record.where):
            params.append(updated(of_flags, record.parameters))
    params = adapters.choose(params, settings["adapters"])
    count = sum(own.n for own in params)

    from qsample.runtime.llm import Stream
    from qsample.runtime.runner import DEFAULT_SLOTS, Runner

    beams = max(own.num_beams for own in params)
    if slots is None and (count == 1 or beams > DEFAULT_SLOTS):
        slots = beams
    runner = Runner(model, slots=slots, **settings)
    jobs, places = [], []
    for (where, value, _), own in zip(records, params, strict=True):
        with at(where):
            if images and not isinstance(value, str):
                raise QsampleError("--image goes with prompts that are text, and not with messages or token ids")
            prompted = [options.user_message(value, images)] if images else value
            jobs += runner.jobs(runner.preparation.encode_record(prompted, chat, chat_template_kwargs), own)
            places += [where] * own.n
    if not as_json:
        runner.preparation.needs_tokenizer()

    began = time.monotonic()
    if count == 1 and not as_json:
        with Stream(runner.worker, jobs[0]) as stream:
            print_stream(stream)
        click.echo()
    else:
        with runner.running(jobs):
            for job in jobs:
                done = job.result.result()
                if done.reasoning and not as_json:
                    click.secho(done.reasoning, err=True, dim=True)
                click.echo(json.dumps(asdict(done)) if as_json else done.text, color=True)
    pace.report(jobs, began, runner.manifest.max_context)
    if settings["speculate"] is not None:
        drafted, accepted = sum(job.request.drafted for job in jobs), sum(job.request.accepted for job in jobs)
        click.echo(f"Accepted {accepted} of {drafted} drafted tokens ({accepted / max(drafted, 1):.0%}).", err=True)
    if any(job.request.truncated for job in jobs):
        warnings.warn("this bundle of an earlier release sampled from its top --max-top-k only", stacklevel=1)
    if failed := [(where, job.request.error) for where, job in zip(places, jobs, strict=True) if job.request.error]:
        with at(failed[0][0]):
            raise QsampleError(f"{failed[0][1]} ({len(failed)} of {count} requests failed)")


def print_stream(stream: "Stream") -> None:
    """Print a reply as it arrives: its text to standard output, and its reasoning to standard error."""
    is_reasoning = False
    for piece in stream.parts():
        if piece.reasoning or is_reasoning:
            is_reasoning = not piece.text
            click.secho(piece.reasoning + "\n\n" * bool(piece.text), nl=False, err=True, dim=True)
        click.echo(piece.text, nl=False, color=True)
