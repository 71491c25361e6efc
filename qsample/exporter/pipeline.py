"""Checkpoint to bundle. Arguments are checked before torch, which is slow to import, is loaded."""

import os
from pathlib import Path

from qsample.bundle import Options
from qsample.errors import ParameterError
from qsample.exporter import checkpoint as checkpoints
from qsample.exporter import recipe as recipes
from qsample.exporter.destination import check_destination
from qsample.params import check_choice, check_int
from qsample.signature import MAX_POSITION, MAX_TOP_K, MAX_VOCAB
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
    max_context: int | None = None,
    max_top_k: int = 512,
    return_probs: bool = False,
    progress: bool = False,
) -> Path:
    """Export an alias, hub id or checkpoint folder as a bundle, by default to `./<name>-qsample`.

    `calibration` is a text file, "self" (the default for int4) or "none".
    """
    check_choice("dtype", dtype, (None, *recipes.DTYPES))
    check_choice("quantize", quantize, (None, *QUANTIZATIONS))
    check_int("max_top_k", max_top_k, 1, MAX_TOP_K)
    if max_context is not None:
        check_int("max_context", max_context, 2, MAX_POSITION // 2)
    calibration, text = _calibration(calibration, quantize)
    folder = Path(f"{Path(model).resolve().name}-qsample" if output is None else output).expanduser()
    check_destination(folder)
    own = None if recipe is None else recipes.read(Path(recipe))
    checkpoint = checkpoints.find(model, revision=revision, recipe=own)

    dtype = dtype or checkpoint.recipe.dtype or "float32"
    if dtype in checkpoint.recipe.unsafe_dtypes:
        safe = " or ".join(name for name in recipes.DTYPES if name not in checkpoint.recipe.unsafe_dtypes)
        raise ParameterError(f"{checkpoint.model_type} overflows in {dtype}: use --dtype {safe}")
    options = Options(dtype, quantize, calibration, max_top_k, return_probs)

    from qsample.exporter.build import build_model

    build_model(checkpoint, folder, options, max_context, text, progress)
    return folder


def _calibration(given: StrPath | None, quantize: str | None) -> tuple[str | None, str | None]:
    """What the manifest records, and the text if there is a file."""
    if given == "none" or (given is None and quantize != "int4"):
        return None, None
    if quantize not in ("int8", "int4"):
        raise ParameterError("calibration applies only with --quantize int8 or int4")
    return ("self", None) if given in (None, "self") else (Path(given).name, read_text(Path(given)))


def export_sampler(vocab_size: int, output: StrPath, *, max_top_k: int = 512, return_probs: bool = False) -> Path:
    """Export the sampler alone: logits in, tokens out."""
    check_int("vocab_size", vocab_size, 2, MAX_VOCAB)
    options = Options(max_top_k=check_int("max_top_k", max_top_k, 1, MAX_TOP_K), return_probs=return_probs)
    folder = Path(output).expanduser()
    check_destination(folder)

    from qsample.exporter.modules import build_sampler

    build_sampler(vocab_size, folder, options)
    return folder
