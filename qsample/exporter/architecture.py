"""Decide from a model's config, before any weight is read, whether it can be exported."""

import sys
from typing import Any

import transformers

from qsample.errors import QsampleError
from qsample.nn.recurrence import CONVOLUTION, SCANS

_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}
_SCANNED = {"linear_attention", "mamba", "hybrid"}


def is_recurrent(config: Any) -> bool:
    """Whether an exportable text model's config has any layer that is not attention."""
    return bool(set(getattr(config, "layer_types", None) or ()) - _ATTENTION)


def check_architecture(whole: Any, kind: str) -> None:
    causal, config = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, whole.get_text_config()
    has_text_model = type(whole) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and type(config) in causal
    if whole.is_encoder_decoder or not (type(whole) in causal or has_text_model):
        raise QsampleError(f"{kind} is not a decoder-only language model")
    if reason := _obstacle(config, causal[type(config) if type(config) in causal else type(whole)]):
        raise QsampleError(f"{kind} cannot be exported: {reason}")


def _obstacle(config: Any, model_class: type) -> str | None:
    if getattr(config, "alibi", False):
        return "it tells positions by a bias on attention (ALiBi), and qsample's attention takes none"
    layers, functions = set(getattr(config, "layer_types", None) or ()), vars(sys.modules[model_class.__module__])
    others = layers - _ATTENTION
    if not others and not getattr(model_class, "_is_stateful", False):
        return None
    if not layers & {*_ATTENTION, "hybrid"}:
        return "it has no attention layer, and qsample takes recurrent layers only in a hybrid"
    known = {"conv"} if CONVOLUTION in functions else set()
    if any(name in functions for name in SCANS):
        known |= _SCANNED
    if others and others <= known:
        return None
    which = " and ".join(sorted(others - known)).replace("_", " ") or "recurrent"
    return (
        f"its {which} layers remember earlier tokens in a way that qsample cannot keep for each slot. "
        "It can keep attention, short convolutions, the gated delta rule and Mamba-2."
    )
