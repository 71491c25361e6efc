"""Checkpoint to bundle. Arguments are checked before torch, which is slow to import, is loaded."""

import os
from dataclasses import replace
from pathlib import Path

from qsample.bundle import Options
from qsample.errors import ParameterError, needing_the_full_install
from qsample.exporter import checkpoint as checkpoints
from qsample.exporter import recipe as recipes
from qsample.exporter.destination import check_destination
from qsample.params import check_choice, check_int
from qsample.signature import MAX_CHUNK, MAX_DRAFTS, MAX_POSITION, MAX_TOP_K, MAX_VOCAB
from qsample.textfile import read_text

QUANTIZATIONS = ("int8", "int4", "fp8")
StrPath = str | os.PathLike[str]


def export(
    model: StrPath,
    output: StrPath | None = None,
    *,
    revision: str | None = None,
    recipe: StrPath | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    calibration: StrPath | None = None,
    coarse_head: bool = False,
    tune: str = "latency",
    max_context: int | None = None,
    max_top_k: int = 512,
    speculative_tokens: int = 0,
    return_probs: bool = False,
    no_control_flow: bool = False,
    opset: int = 24,
    batch_size: int | None = None,
    prefill_length: int | None = None,
    progress: bool = False,
) -> Path:
    """Export an alias, hub id or checkpoint folder as a bundle, by default to `./<name>-qsample`.

    `calibration` is a text file, "self" (the default for int4 and for a coarse head) or "none".
    """
    check_choice("dtype", dtype, (None, *recipes.DTYPES))
    check_choice("quantize", quantize, (None, *QUANTIZATIONS))
    options = graph_options(max_top_k, return_probs, no_control_flow, opset, batch_size, prefill_length)
    if quantize and opset < 21:
        raise ParameterError(
            f"quantize needs opset 24: the DequantizeLinear of opset {opset} has no blocks, int4 or fp8"
        )
    options = replace(options, speculative_tokens=check_int("speculative_tokens", speculative_tokens, 0, MAX_DRAFTS))
    if speculative_tokens and prefill_length is not None:
        raise ParameterError(
            "speculative_tokens needs a dynamic sequence axis, so it cannot be combined with prefill_length"
        )
    check_choice("tune", tune, ("latency", "throughput"))
    if (coarse_head or tune != "latency") and quantize not in ("int8", "int4"):
        raise ParameterError(f"{'coarse_head' if coarse_head else 'tune'} applies only with --quantize int8 or int4")
    if tune != "latency" and (batch_size or prefill_length):
        raise ParameterError("tune changes only the graph for ONNX Runtime, which a bundle with a static axis lacks")
    if max_context is not None:
        check_int("max_context", max_context, 2, MAX_POSITION // 2)
    calibration, text = _calibration(calibration, quantize, coarse_head)
    folder = Path(f"{Path(model).resolve().name}-qsample" if output is None else output).expanduser()
    check_destination(folder)
    own = None if recipe is None else recipes.read(Path(recipe))
    checkpoint = checkpoints.find(model, revision=revision, recipe=own)

    dtype = dtype or checkpoint.recipe.dtype or "float32"
    if dtype in checkpoint.recipe.unsafe_dtypes:
        safe = " or ".join(name for name in recipes.DTYPES if name not in checkpoint.recipe.unsafe_dtypes)
        raise ParameterError(f"{checkpoint.model_type} overflows in {dtype}: use --dtype {safe}")
    options = replace(
        options, dtype=dtype, quantize=quantize, calibration=calibration, coarse_head=bool(coarse_head), tune=tune
    )
    with needing_the_full_install("exporting"):
        from qsample.exporter.build import build_model

    build_model(checkpoint, folder, options, max_context, text, progress)
    return folder


def _calibration(given: StrPath | None, quantize: str | None, coarse_head: bool) -> tuple[str | None, str | None]:
    """What the manifest records, and the text if there is a file."""
    if given == "none" or (given is None and quantize != "int4" and not coarse_head):
        return None, None
    if quantize not in ("int8", "int4"):
        raise ParameterError("calibration applies only with --quantize int8 or int4")
    return ("self", None) if given in (None, "self") else (Path(given).name, read_text(Path(given)))


def graph_options(
    max_top_k: int,
    return_probs: bool,
    no_control_flow: bool,
    opset: int = 24,
    batch_size: int | None = None,
    prefill_length: int | None = None,
) -> Options:
    check_choice("opset", opset, (18, 24))
    if return_probs and no_control_flow:
        raise ParameterError("return_probs needs a Loop, so it cannot be combined with no_control_flow")
    return Options(
        max_top_k=check_int("max_top_k", max_top_k, 1, MAX_TOP_K),
        return_probs=bool(return_probs),
        control_flow=not no_control_flow,
        opset=int(opset),
        batch_size=None if batch_size is None else check_int("batch_size", batch_size, 1, 4096),
        prefill_length=None if prefill_length is None else check_int("prefill_length", prefill_length, 1, MAX_CHUNK),
    )


def export_sampler(
    vocab_size: int,
    output: StrPath,
    *,
    max_top_k: int = 512,
    return_probs: bool = False,
    no_control_flow: bool = False,
    opset: int = 24,
    batch_size: int | None = None,
    prefill_length: int | None = None,
) -> Path:
    """Export the sampler alone: logits in, tokens out."""
    vocab_size = check_int("vocab_size", vocab_size, 2, MAX_VOCAB)
    options = graph_options(max_top_k, return_probs, no_control_flow, opset, batch_size, prefill_length)
    folder = Path(output).expanduser()
    check_destination(folder)
    with needing_the_full_install("exporting"):
        from qsample.exporter.modules import build_sampler

    build_sampler(vocab_size, folder, options)
    return folder
