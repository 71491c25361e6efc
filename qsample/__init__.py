"""Export a language model and its sampler as one ONNX graph, and generate from it."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from qsample.errors import QsampleError, needing_the_full_install
from qsample.params import SamplingParams

if TYPE_CHECKING:
    from transformers import GenerationConfig as GenerationConfig

    from qsample.compat.model import AutoModelForCausalLM as AutoModelForCausalLM
    from qsample.compat.text_generation import pipeline as pipeline
    from qsample.compat.tokenizer import AutoTokenizer as AutoTokenizer
    from qsample.exporter.pipeline import attach, export, export_sampler
    from qsample.runtime.llm import LLM
    from qsample.runtime.logits_sampler import LogitsSampler
    from qsample.runtime.request import Completion
    from qsample.runtime.transcriber import Transcriber

__version__ = "0.4.0"
__all__ = [
    "LLM",
    "Completion",
    "LogitsSampler",
    "QsampleError",
    "SamplingParams",
    "Transcriber",
    "attach",
    "export",
    "export_sampler",
]

# ONNX Runtime's Linux wheels report usage unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_LAZY = {
    "LLM": "qsample.runtime.llm",
    "Completion": "qsample.runtime.request",
    "LogitsSampler": "qsample.runtime.logits_sampler",
    "Transcriber": "qsample.runtime.transcriber",
    "attach": "qsample.exporter.pipeline",
    "export": "qsample.exporter.pipeline",
    "export_sampler": "qsample.exporter.pipeline",
    # These load torch, so they stay out of __all__, where `import *` would ask for them.
    "AutoModelForCausalLM": "qsample.compat.model",
    "AutoTokenizer": "qsample.compat.tokenizer",
    "GenerationConfig": "transformers",
    "pipeline": "qsample.compat.text_generation",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'qsample' has no attribute {name!r}")
    with needing_the_full_install(f"qsample.{name}"):
        return getattr(importlib.import_module(_LAZY[name]), name)
