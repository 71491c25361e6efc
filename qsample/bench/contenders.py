"""The libraries that the benchmark compares: qsample and its peers."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from qsample.bench import models, weights
from qsample.bench.rounds import OURS
from qsample.bench.with_genai import GenaiGenerator, GenaiSampler
from qsample.bench.with_llama_cpp import LlamaCppGenerator, LlamaCppSampler
from qsample.bench.with_qsample import QsampleGenerator, QsampleSampler
from qsample.bench.with_transformers import TransformersGenerator, TransformersSampler
from qsample.bench.workloads import Generator, TimedSampler
from qsample.errors import QsampleError


class Contender(NamedTuple):
    name: str
    sampler: type[TimedSampler]
    generator: Callable[[Path, int, int], Generator]
    build: Callable[[models.Model], Path]
    weight_bytes: Callable[[Path], int]
    precisions: tuple[str, ...] = ("float32", "int8", "int4")
    modules: tuple[str, ...] = ()
    extra: str = "bench"

    def check_installed(self) -> None:
        if not all(map(find_spec, self.modules)):
            raise QsampleError(f"not installed; the `{self.extra}` extra has it")


QSAMPLE = Contender(OURS, QsampleSampler, QsampleGenerator, models.qsample_model, weights.in_bundle)
PEERS = (
    Contender(
        "onnxruntime-genai",
        GenaiSampler,
        GenaiGenerator,
        models.fastest_genai_model,
        lambda folder: weights.in_onnx(folder / "model.onnx"),
        modules=("onnxruntime_genai",),
    ),
    Contender(
        "llama.cpp",
        LlamaCppSampler,
        LlamaCppGenerator,
        models.gguf_model,
        weights.in_gguf,
        modules=("llama_cpp", "gguf"),
        extra="bench-llama",
    ),
    Contender(
        "transformers",
        TransformersSampler,
        TransformersGenerator,
        lambda model: model.find().folder,
        weights.in_checkpoint,
        precisions=("float32",),
        modules=("transformers",),
    ),
)
