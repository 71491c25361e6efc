"""The commands that make bundles and plans."""

from pathlib import Path
from typing import Any

import click

from qsample.cli import options

sampler_options = options.together(
    click.option("--max-top-k", type=int, default=512, show_default=True, help="A larger top_k is clipped to this."),
    click.option("--return-probs", is_flag=True, help="Also output each token's whole distribution. Slow."),
    click.option("--no-control-flow", is_flag=True, help="No If or Loop: samples among the top --max-top-k only."),
)
compiler_options = options.together(
    click.option("--opset", type=click.Choice([18, 24]), default=24, show_default=True, help="The ONNX opset."),
    click.option("--batch-size", type=int, help="Make the batch axis static."),
    click.option("--prefill-length", type=int, help="Make the sequence axis static, and add a graph for length 1."),
    click.option("--compile", "then_compile", is_flag=True, help="Then build a TensorRT plan."),
)


@click.command()
@click.option("--model", required=True, help="An alias (smollm2, gemma), a hub id or a checkpoint folder.")
@click.option("-o", "--output", metavar="DIR", help="The bundle to write.  [default: ./NAME-qsample]")
@click.option("--revision", help="A branch, tag or commit of a hub model.")
@click.option("--recipe", metavar="FILE", help="A recipe of your own, over the built-in one.")
@click.option("--dtype", type=click.Choice(["float32", "float16", "bfloat16"]), help="[default: float32]")
@click.option("--quantize", type=click.Choice(["int8", "int4", "fp8"]), help="Store the weights in fewer bits.")
@click.option(
    "--calibration",
    metavar="FILE|self|none",
    help="Text to fit the quantization to; self has the model write it.  [default: self for int4 and --coarse-head]",
)
@click.option("--coarse-head", is_flag=True, help="With --quantize: a 4-bit head, whose best logits are rescored.")
@click.option(
    "--tune",
    type=click.Choice(["latency", "throughput"]),
    default="latency",
    show_default=True,
    help="With --quantize: 8-bit CPU kernels for one slot, or for many slots and long prompts.",
)
@click.option(
    "--max-context", type=int, help="Most tokens of prompt and output.  [default: 2048, or the model's limit]"
)
@click.option("--speculative-tokens", type=int, default=0, help="Let the graph verify up to this many drafts a step.")
@sampler_options
@compiler_options
@click.option("--push-to-hub", metavar="REPO", help="Then publish the bundle, as `qsample push` does.")
@click.option("--private", is_flag=True, help="With --push-to-hub: create the repo as private.")
def export(then_compile: bool, push_to_hub: str | None, private: bool, **arguments: Any) -> None:
    """Export a model and the sampler as one graph."""
    from qsample.bundle import Bundle
    from qsample.exporter import pipeline

    if push_to_hub is None:
        if private:
            raise click.UsageError("--private applies only with --push-to-hub")
        _make(lambda: pipeline.export(**arguments, progress=True), then_compile)
        return

    from qsample.hub.upload import Repo

    repo = Repo(push_to_hub, private=private)  # say now, not after the export, that it cannot be used
    folder = _make(lambda: pipeline.export(**arguments, progress=True), then_compile)
    click.echo(repo.push(Bundle(folder)))


@click.command("export-sampler")
@click.option("--vocab-size", type=int, required=True, help="How many logits a row has.")
@click.option("-o", "--output", metavar="DIR", required=True, help="The bundle to write.")
@sampler_options
@compiler_options
def export_sampler(then_compile: bool, **arguments: Any) -> None:
    """Export the sampler alone: logits in, tokens out."""
    from qsample.exporter import pipeline

    _make(lambda: pipeline.export_sampler(**arguments), then_compile)


@click.command()
@click.argument("model", metavar="MODEL.onnx", type=click.Path(path_type=Path))
@click.option("-o", "--output", type=click.Path(path_type=Path), metavar="DIR", required=True, help="Where to write.")
@click.option("--logits", help="The output that holds the logits, if that is not clear.")
@click.option("--vocab-size", type=int, help="Its width, if the model does not state it.")
@sampler_options
def attach(model: Path, output: Path, logits: str | None, vocab_size: int | None, **arguments: Any) -> None:
    """Append the sampler to an ONNX decoder that was exported elsewhere."""
    from qsample.exporter.destination import check_destination
    from qsample.exporter.pipeline import graph_options

    chosen = graph_options(**arguments)
    check_destination(output)

    from qsample.exporter.attach import attach

    attach(model, output, logits, vocab_size, chosen)
    click.echo(output)


@click.command("compile")
@options.model
@click.option("--max-slots", type=int, default=16, show_default=True, help="The largest batch that the plan takes.")
def compile_(model: str, max_slots: int) -> None:
    """Build a TensorRT plan, and write it into the bundle."""
    from qsample.backends import plan
    from qsample.runtime.locate import locate

    plan.import_tensorrt()
    _compile(locate(model).path, max_slots)


def _make(make_bundle: Any, then_compile: bool) -> Path:
    from qsample.backends import plan

    if then_compile:
        plan.import_tensorrt()  # say now, not after the export, that it is missing
    folder = make_bundle()
    click.echo(folder)
    if then_compile:
        _compile(folder)
    return folder


def _compile(folder: Path, max_slots: int = 16) -> None:
    from qsample.backends import plan
    from qsample.bundle import MTP, Bundle, is_bundle

    for path in filter(is_bundle, (folder, folder / MTP)):
        click.echo(plan.compile_bundle(Bundle(path), max_slots=max_slots, progress=True))
