"""`export` and `export_sampler`. What can be checked without torch, which is slow to import, is checked first."""

import os
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from qsample.errors import QsampleError, needing_the_full_install
from qsample.exporter.destination import check_destination
from qsample.limits import MAX_VOCAB
from qsample.options import SAMPLER, Options, check_combination, read_options
from qsample.params import check_int
from qsample.store import checkpoint as checkpoints
from qsample.store import recipe as recipes
from qsample.text.messages import read_messages, text_of
from qsample.text.prompts import Prompt, read_prompts
from qsample.text.prompts.records import NO_COLUMN
from qsample.textfile import read_text

StrPath = str | os.PathLike[str]


def export(model: StrPath, output: StrPath | None = None, *, progress: bool = False, **keywords: Any) -> Path:
    """Export an alias, hub id or checkpoint folder as a bundle, by default to `./<name>-qsample`.

    The keywords are the options of `qsample export`, as in `quantize="int8"` or `target=["onnxruntime"]`.
    """
    options = read_options(keywords)
    check_combination(options)
    calibration, text = _calibration(options)
    folder = Path(f"{Path(model).resolve().name}-qsample" if output is None else output).expanduser()
    check_destination(folder)
    recipe = None if options.recipe is None else recipes.read(Path(options.recipe))
    with needing_the_full_install("exporting"):
        from qsample.exporter import targets

    options = targets.fit_options(options)
    checkpoint = checkpoints.find(model, revision=options.revision, recipe=recipe)
    if checkpoint.is_speech and options.calibration is None:  # it cannot sample text to calibrate on
        calibration = None
    options = replace(options, dtype=options.dtype or checkpoint.recipe.dtype, calibration=calibration)
    dtype = targets.choose_dtype(options, checkpoint.recipe.unsafe_dtypes, checkpoint.model_type)
    with needing_the_full_install("exporting"):
        from qsample.exporter.build import build_model

    build_model(checkpoint, folder, replace(options, dtype=dtype), text, progress)
    return folder


def export_sampler(vocab_size: int, output: StrPath, **keywords: Any) -> Path:
    """Export the sampler alone: logits in, tokens out. The keywords are the options of `qsample export-sampler`."""
    vocab_size = check_int("vocab_size", vocab_size, 2, MAX_VOCAB)
    options = replace(read_options(keywords, SAMPLER), dtype="float32")
    check_combination(options)
    folder = Path(output).expanduser()
    check_destination(folder)
    with needing_the_full_install("exporting"):
        from qsample.exporter import targets
        from qsample.exporter.build_sampler import build_sampler

    options = targets.fit_options(options)
    build_sampler(vocab_size, folder, options)
    return folder


def _calibration(options: Options) -> tuple[str | None, str | None]:
    """The calibration's name for the manifest, and its text if it comes from a file."""
    given = options.calibration
    if given is None:
        given = "self" if options.quantize == "int4" or options.coarse_head else "none"
    if given in ("none", "self"):
        return None if given == "none" else given, None
    return Path(given).name, _calibration_text(given)


def _calibration_text(path: str) -> str:
    try:
        found = read_prompts(path)
    except QsampleError as error:
        if error.code != NO_COLUMN:
            raise
        warnings.warn(f"{path} has no column named prompt, messages or text: calibrating on it whole", stacklevel=3)
        return read_text(path)
    if found.text is not None:
        return found.text
    print(found, file=sys.stderr)
    return "\n\n".join(map(_as_text, found.prompts))


def _as_text(prompt: Prompt) -> str:
    try:
        return prompt.value if isinstance(prompt.value, str) else "\n".join(map(text_of, read_messages(prompt.value)))
    except QsampleError as error:
        raise error.at(f"{prompt.where}: calibration needs text or messages") from None
