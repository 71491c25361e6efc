"""`qsample bench`."""

import os
import shlex
from pathlib import Path

import click

from qsample.backends import NAMES, backend_class, resolve
from qsample.errors import QsampleError

SUITES = (
    *("sampler", "decode", "mixed", "plain", "prefill", "long"),
    *("chat", "host", "scaling", "context", "speculation"),
)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@click.command()
@click.option(
    "--model",
    "names",
    multiple=True,
    default=("smollm2", "gemma-shape"),
    show_default=True,
    help="An alias, hub id, checkpoint folder or bundle. gemma-shape, lfm2-shape and llama-shape have random "
    "weights. Repeatable: decode, mixed, prefill and long run every model, plain the last, and the other suites the "
    "first.",
)
@click.option(
    "--precision",
    "precisions",
    type=click.Choice(("float32", "int8", "int4")),
    multiple=True,
    default=("int8", "int4"),
    show_default=True,
    help="Of the weights; a bundle keeps its own. Repeatable: context and speculation run the first; chat, "
    "host and scaling the last; and the other suites all.",
)
@click.option(
    "--backend",
    type=click.Choice(NAMES),
    help="The back end to time; auto is the one that the first model would run on. An NVIDIA one has its peers on "
    "the GPU.  [default: native, or else onnxruntime]",
)
@click.option("--suite", "chosen", type=click.Choice(SUITES), multiple=True, help="Repeatable.  [default: all]")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True, help="Interleaved rounds.")
@click.option("--threads", type=click.IntRange(1), default=_usable_cores, help="For every contender.  [default: all]")
@click.option("-o", "--output", type=Path, metavar="DIR", help="Write bench.md, bench.json and bench.svg here.")
def bench(
    names: tuple[str, ...],
    precisions: tuple[str, ...],
    backend: str | None,
    chosen: tuple[str, ...],
    rounds: int,
    threads: int,
    output: Path | None,
) -> None:
    """Time qsample against the peers that are installed."""
    from importlib.util import find_spec

    from qsample.backends import ON_NVIDIA
    from qsample.bench import gpu, machine, models, suites
    from qsample.bench.harness import Bench
    from qsample.bench.report import Report, describe
    from qsample.bench.rounds import OURS
    from qsample.bundle import Bundle

    timed = [models.resolve(name, precisions) for name in names]
    if backend == "auto":
        backend = resolve(backend, Bundle(models.qsample_model(timed[0][0])))
    if unsuited := [suite for suite in chosen if not suites.applies(suite, backend)]:
        raise QsampleError(f"the {unsuited[0]} suite does not apply to the {backend} back end: leave it out")
    if backend:
        backend_class(backend)  # an absent library should fail before the first export
    harness = Bench(timed, threads, rounds, backend)
    repeated = {"--model": names, "--precision": precisions, "--backend": filter(None, [backend]), "--suite": chosen}
    words = [word for flag, values in repeated.items() for value in values for word in (flag, value)]
    report = Report(
        {
            "command": shlex.join(["qsample", "bench", *words, "--rounds", str(rounds), "--threads", str(threads)]),
            "back end": backend or "native, or else onnxruntime",
            "hardware": machine.hardware(),
            **({"GPU": gpu.describe()} if backend in ON_NVIDIA else {}),
            "memory bandwidth GB/s": round(harness.bandwidth / 1e9, 1) if harness.bandwidth else "unknown",
            "versions": machine.versions(),
            "weights": {model.name: "random" if model.random else "real" for model in harness.every_model},
        }
    )
    if output and not find_spec("matplotlib"):
        click.echo("Warning: there will be no plot without matplotlib, which the `bench` extra has", err=True)
    if output:
        report.write(output)  # a folder that cannot be written to should fail before the first cell
    for suite in chosen or [suite for suite in SUITES if suites.applies(suite, backend)]:
        for cell in getattr(suites, suite)(harness):
            report.cells.append(cell)
            click.echo(describe(cell))
            if output:
                report.write(output)
    if failed := [cell for cell in report.cells if OURS in cell.absent]:
        raise QsampleError(f"qsample could not run {failed[0].title}: {failed[0].absent[OURS]}")
