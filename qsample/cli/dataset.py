"""The command `qsample dataset`, which samples a corpus from a model."""

import math
import warnings
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from qsample.backends import as_opened, check_settings, default_slots, runs_program
from qsample.backends.caching import Caching
from qsample.cli import options
from qsample.cli.export_flags import on_demand
from qsample.cli.prompt_file import read_records
from qsample.cli.sampling import distribution
from qsample.errors import QsampleError
from qsample.params import SamplingParams

DEFAULT_SLOTS = 32


def _count(_context: click.Context, _option: click.Parameter, value: str | None) -> int | None:
    if value is None:
        return None
    with suppress(ValueError):
        if 1 <= (number := float(value)) <= 1e15 and number.is_integer():
            return int(number)
    raise click.BadParameter(f"expected a whole number from 1 to 1e15, such as 500000 or 1e8, got {value!r}")


@click.command()
@options.model
@click.option("-o", "--output", type=Path, metavar="DIR", required=True, help="The dataset's folder.")
@click.option("--total-tokens", callback=_count, metavar="N", help="Such as 1e8.  [default: a sample for each prompt]")
@click.option("--max-tokens", type=int, default=1024, show_default=True, help="Most tokens in a sample.")
@click.option(
    "--seed", type=int, help="For the samples whose record gives none.  [default: the folder's, or else a fresh one]"
)
@click.option("--shard-tokens", callback=_count, default="1e6", metavar="N", show_default=True, help="Tokens a file.")
@click.option("--input", "path", metavar="PROMPTS", help="As for generate.  [default: start from BOS]")
@options.column
@options.parameters
@click.option("--chat", is_flag=True, help="Send each text prompt as a user's message, through the chat template.")
@options.chat_template
@options.template_kwargs
@click.option(
    "--max-failed",
    type=click.FloatRange(0, 1, max_open=True),
    default=0.5,
    show_default=True,
    help="Stop once more than this share of the samples has failed.",
)
@click.option("--push-to-hub", "repo", metavar="REPO", help="Upload each shard to this Hugging Face dataset.")
@click.option("--private/--public", default=None, help="Who may see that dataset.  [default: private]")
@click.option(
    "--ray", "address", metavar="ADDRESS|local", help="Spread the work, or a split model's ranks, over a Ray cluster."
)
@click.option("--workers", type=click.IntRange(1), help="With --ray: engines.  [default: one a GPU, or one a machine]")
@click.option("--slots", type=int, help=f"Samples at once in each engine.  [default: {DEFAULT_SLOTS}]")
@options.runtime
@options.kv_cache
@options.kv_cache_memory
@distribution
@on_demand
def dataset(
    model: str,
    output: Path,
    total_tokens: int | None,
    shard_tokens: int,
    path: str | None,
    column: str | None,
    parameters: list[str] | None,
    chat: bool,
    chat_template: str | None,
    chat_template_kwargs: Any,
    max_failed: float,
    repo: str | None,
    private: bool | None,
    address: str | None,
    workers: int | None,
    slots: int | None,
    backend: str,
    device: str | None,
    threads: int | None,
    kv_cache: str | None,
    kv_cache_memory: int | None,
    export_options: dict[str, Any],
    **sampling: Any,
) -> None:
    """Sample a corpus into Parquet shards. The same command resumes it, and a larger total extends it.

    A sampling option left out is neutral, whatever the checkpoint's defaults are.
    """
    if total_tokens is None and path is None:
        raise click.UsageError("give --total-tokens, --input or both")
    for flag, value, needed, given in (
        ("--column", column, "--input", path),
        ("--chat", chat, "--input", path),
        ("--parameters", parameters is not None, "--input", path),
        ("--private" if private else "--public", private is not None, "--push-to-hub", repo),
        ("--workers", workers, "--ray", address),
    ):
        if value and not given:
            raise click.UsageError(f"{flag} needs {needed}")
    params = SamplingParams(**sampling)
    local_device = None if address and backend == "openvino" else device  # each Ray worker checks its own device
    check_settings(backend, DEFAULT_SLOTS if slots is None else slots, threads, local_device)
    if not find_spec("pyarrow"):
        raise QsampleError("this command needs pyarrow: install the extra `dataset`")

    from qsample.dataset import earlier_formats, folder, job, plan, pools, shards
    from qsample.runtime.runner import bundle_for
    from qsample.text import template

    if repo:
        from qsample.dataset import uploads
        from qsample.store.hub.upload import check_repo

        check_repo(repo)
    output = output.expanduser()
    begun = folder.stored(output)
    if not earlier_formats.takes_parameters(begun.format_version):
        if parameters:
            raise QsampleError(f"{output} was begun by a release that ignored such columns: leave out --parameters")
        parameters = []
    records = [] if path is None else read_records(path, column, parameters, may_have_both=True)
    source = None if chat_template is None else template.read(chat_template)
    bundle = bundle_for(model, backend, export_options)
    if workers and bundle.manifest.ranks:
        raise click.UsageError("a split model is one engine, whose ranks are the workers: leave out --workers")
    slots = slots or default_slots(backend, bundle, DEFAULT_SLOTS)
    cache = Caching(export_options.get("max_context"), kv_cache, kv_cache_memory).check()
    if runs_program(backend, bundle, slots):
        cache = plan.cache_to_resume(cache, bundle.manifest, begun.settings)
    bundle = as_opened(bundle, cache, backend, slots)
    planned = plan.make_plan(bundle, params, records, plan.Templating(chat, source, chat_template_kwargs), begun)
    goal = job.Goal(total_tokens or math.inf, math.inf if total_tokens else len(planned.starts))
    engine: dict[str, Any] = {"backend": backend, "device": device, "threads": threads, "slots": slots}
    engine |= cache._asdict()

    def open_pool() -> pools.Pool:
        if address is None or bundle.manifest.ranks:
            return pools.LocalPool(str(bundle.path), ray=address, **engine)
        from qsample.dataset.ray_pool import RayPool

        name = str(bundle.path) if address == "local" or Path(model).expanduser().exists() else model
        return RayPool(address, workers, name, plan.describe_model(bundle), export_options=export_options, **engine)

    with folder.claim(output, planned.settings) as format_version:
        schema = shards.schema_of(format_version, with_prompts=bool(path))
        sender = uploads.Uploads(output, repo, private is not False) if repo else None
        with closing(shards.Shards(output, shard_tokens, schema, sender.add if sender else lambda _: None)) as kept:
            try:
                kept.recover(lambda: goal.is_met(kept))
                if not goal.is_met(kept):
                    with closing(open_pool()) as pool:
                        job.fill(kept, goal, planned, pool, max_failed)
                kept.seal(even_if_short=True)
                if sender:
                    sender.finish()
            except KeyboardInterrupt:
                click.echo(f"Stopped with {kept.tokens:,} tokens kept. The same command goes on from there.", err=True)
                raise SystemExit(130) from None
    if kept.failures:
        warnings.warn(f"{kept.failures:,} samples failed: their finish_reason is error", stacklevel=1)
    click.echo(
        f"{output} holds {kept.rows:,} samples and {kept.tokens:,} tokens, from --seed {planned.settings['seed']}."
    )
