"""Checkpoint to bundle. Arguments are checked before torch, which is slow to import, is loaded."""

import os
from pathlib import Path

from qsample.bundle import Options
from qsample.exporter import checkpoint as checkpoints
from qsample.exporter.destination import check_destination
from qsample.params import check_int
from qsample.signature import MAX_POSITION, MAX_TOP_K, MAX_VOCAB

StrPath = str | os.PathLike[str]


def export(
    model: StrPath,
    output: StrPath | None = None,
    *,
    revision: str | None = None,
    max_context: int | None = None,
    max_top_k: int = 512,
    return_probs: bool = False,
    progress: bool = False,
) -> Path:
    """Export an alias, hub id or checkpoint folder as a bundle, by default to `./<name>-qsample`."""
    options = Options(max_top_k=check_int("max_top_k", max_top_k, 1, MAX_TOP_K), return_probs=return_probs)
    if max_context is not None:
        check_int("max_context", max_context, 2, MAX_POSITION // 2)
    folder = Path(f"{Path(model).resolve().name}-qsample" if output is None else output).expanduser()
    check_destination(folder)
    checkpoint = checkpoints.find(model, revision=revision)

    from qsample.exporter.build import build_model

    build_model(checkpoint, folder, options, max_context, progress)
    return folder


def export_sampler(vocab_size: int, output: StrPath, *, max_top_k: int = 512, return_probs: bool = False) -> Path:
    """Export the sampler alone: logits in, tokens out."""
    check_int("vocab_size", vocab_size, 2, MAX_VOCAB)
    options = Options(max_top_k=check_int("max_top_k", max_top_k, 1, MAX_TOP_K), return_probs=return_probs)
    folder = Path(output).expanduser()
    check_destination(folder)

    from qsample.exporter.modules import build_sampler

    build_sampler(vocab_size, folder, options)
    return folder
