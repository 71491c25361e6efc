"""The commands that make bundles, and compile them."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from qsample.cli import options
from qsample.cli.export_flags import export_flags, on_demand
from qsample.options import ATTACH, SAMPLER

_then_compile = click.option("--compile", "then_compile", is_flag=True, help="Then do as `qsample compile` does.")


@click.command()
@click.option("--model", required=True, help="An alias (smollm2, gemma), a hub id, a checkpoint folder or a GGUF file.")
@click.option("-o", "--output", metavar="DIR", help="The bundle to write.  [default: ./NAME-qsample]")
@export_flags()
@_then_compile
@click.option("--push-to-hub", metavar="REPO", help="Then publish the bundle, as `qsample push` does.")
@click.option("--private/--public", default=None, help="With --push-to-hub: who may see the repo.  [default: private]")
def export(
    model: str,
    output: str | None,
    export_options: dict[str, Any],
    then_compile: bool,
    push_to_hub: str | None,
    private: bool | None,
) -> None:
    """Export a model and the sampler as one graph."""
    from qsample.bundle import Bundle
    from qsample.exporter import pipeline

    repo = None
    if push_to_hub is not None:
        from qsample.store.hub.upload import Repo

        repo = Repo(push_to_hub, public=private is False)  # refuses an unusable repo before the export
    elif private is not None:
        raise click.UsageError(f"--{'private' if private else 'public'} applies only with --push-to-hub")
    folder = _make(
        lambda: pipeline.export(model, output, progress=True, **export_options), export_options, then_compile
    )
    if repo is not None:
        click.echo(repo.push(Bundle(folder)))


@click.command("export-sampler")
@click.option("--vocab-size", type=int, required=True, help="How many logits a row has.")
@click.option("-o", "--output", metavar="DIR", required=True, help="The bundle to write.")
@export_flags(SAMPLER)
@_then_compile
def export_sampler(vocab_size: int, output: str, export_options: dict[str, Any], then_compile: bool) -> None:
    """Export the sampler alone: logits in, tokens out."""
    from qsample.exporter import pipeline

    _make(lambda: pipeline.export_sampler(vocab_size, output, **export_options), export_options, then_compile)


@click.command()
@click.argument("model", metavar="FOLDER|MODEL.onnx", type=click.Path(path_type=Path))
@click.option("-o", "--output", type=click.Path(path_type=Path), metavar="DIR", required=True, help="Where to write.")
@click.option("--logits", help="The output that holds the logits, if that is not clear.")
@click.option("--vocab-size", type=int, help="Its width, if the model does not state it.")
@export_flags(ATTACH)
def attach(
    model: Path, output: Path, logits: str | None, vocab_size: int | None, export_options: dict[str, Any]
) -> None:
    """Append the sampler to an ONNX decoder that was exported elsewhere, with the tokenizer beside it."""
    from qsample.exporter import pipeline

    click.echo(pipeline.attach(model, output, logits=logits, vocab_size=vocab_size, **export_options))


@click.command("compile")
@options.model
@click.option("--max-slots", type=int, default=16, show_default=True, help="The largest batch that the plan takes.")
@click.option("--turing", is_flag=True, help="With tensorrt-rtx: also serve Turing GPUs (RTX 20).")
@click.option("--soc-model", type=int, help="QNN's number for the Snapdragon.  [default: this machine's, or 60]")
@click.option(
    "--gpu-memory",
    type=click.FloatRange(0, 1e6, min_open=True),
    metavar="GIB",
    help="Suggest a split if the model will not fit in this.  [default: this machine's GPU]",
)
@on_demand
def compile_(
    model: str,
    max_slots: int,
    turing: bool,
    soc_model: int | None,
    gpu_memory: float | None,
    export_options: dict[str, Any],
) -> None:
    """Build a TensorRT plan, or Qualcomm's context binary for --target npu, and write it into the bundle."""
    from qsample.backends.onnxruntime import installs
    from qsample.backends.qnn import contexts
    from qsample.backends.tensorrt import plan
    from qsample.backends.tensorrt.plan_memory import suggest_split
    from qsample.bundle import MTP, Bundle, is_bundle
    from qsample.store.locate import locate_with_source

    if not is_bundle(model) and not installs.version("onnxruntime-qnn"):  # a bundle on the Hub may be for the NPU
        _import_compilers(export_options.get("target") or ())
    whole = locate_with_source(model, export_options).bundle
    targets = whole.manifest.options.targets
    if _wants_plan(targets) and (advice := suggest_split(whole, max_slots, gpu_memory)):
        warnings.warn(advice, stacklevel=1)
    for bundle in [*whole.ranks, *([Bundle(whole.path / MTP)] if MTP in whole.inner_folders else [])]:
        if _wants_plan(targets):
            click.echo(plan.compile_bundle(bundle, max_slots=max_slots, turing=turing, progress=True))
        if "npu" in targets:
            click.echo(contexts.compile_context(bundle, soc_model))


def _make(make_bundle: Callable[[], Path], export_options: dict[str, Any], then_compile: bool) -> Path:
    if then_compile:
        _import_compilers(export_options.get("target") or ())
    folder = make_bundle()
    click.echo(folder)
    if then_compile:
        click.get_current_context().invoke(compile_, model=str(folder))
    return folder


def _wants_plan(targets: Sequence[str]) -> bool:
    return "tensorrt" in targets or "npu" not in targets


def _import_compilers(targets: Sequence[str]) -> None:
    """Import the compilers that `targets` need, so that a missing one is reported before the export."""
    from qsample.backends.qnn import contexts
    from qsample.backends.tensorrt import plan

    if _wants_plan(targets):
        plan.import_tensorrt()
    if "npu" in targets:
        contexts.import_qnn()
