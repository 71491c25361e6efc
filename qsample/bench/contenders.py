"""The libraries that the benchmark compares: qsample and its peers."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from qsample.backends import ON_NVIDIA
from qsample.backends.onnxruntime import installs
from qsample.bench import models, weights
from qsample.bench.backends import ONNXRUNTIME_CUDA
from qsample.bench.rounds import OURS
from qsample.bench.with_genai import GenaiCudaGenerator, GenaiCudaSampler, GenaiGenerator, GenaiSampler
from qsample.bench.with_llama_cpp import LlamaCppGenerator, LlamaCppSampler
from qsample.bench.with_qsample import QsampleGenerator, QsampleSampler
from qsample.bench.with_transformers import (
    CompiledGenerator,
    TransformersCudaSampler,
    TransformersGenerator,
    TransformersSampler,
)
from qsample.bench.workloads import Generator, TimedSampler
from qsample.errors import QsampleError
from qsample.support import QUANTIZATIONS


class Contender(NamedTuple):
    name: str
    sampler: Callable[[Path, int], TimedSampler]
    generator: Callable[..., Generator]  # takes the build, the slots and the threads
    build: Callable[..., Path]  # takes the model. qsample's also takes export options
    weight_bytes: Callable[[Path], int]
    precisions: tuple[str, ...] = ("float32", "int8", "int4")
    modules: tuple[str, ...] = ()
    extra: str = "bench"
    distribution: str | None = None  # a build for CUDA, whose module has the name of the CPU's
    is_qsample: bool = False
    backend: str | None = None  # qsample's, where None is the CPU's best

    def check_installed(self) -> None:
        if not all(map(find_spec, self.modules)):
            raise QsampleError(f"not installed; the `{self.extra}` extra has it")
        if self.distribution and not installs.version(self.distribution):
            raise QsampleError(f"{self.distribution} is not installed")


def ours(backend: str | None = None) -> Contender:
    return Contender(
        OURS,
        partial(QsampleSampler, backend=backend),
        partial(QsampleGenerator, backend=backend),
        partial(models.qsample_model, backend=backend),
        partial(weights.in_bundle, backend=backend),
        is_qsample=True,
        backend=backend,
    )


def peers_of(backend: str | None) -> list[Contender]:
    if backend not in ON_NVIDIA:
        return list(PEERS)
    return [peer for peer in NVIDIA_PEERS if peer.backend != backend]


def _in_genai(folder: Path) -> int:
    return weights.in_onnx(folder / "model.onnx")


PEERS = (
    Contender(
        "onnxruntime-genai",
        GenaiSampler,
        GenaiGenerator,
        models.fastest_genai_model,
        _in_genai,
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
NVIDIA_PEERS = (
    Contender(
        "onnxruntime-genai",
        GenaiCudaSampler,
        GenaiCudaGenerator,
        partial(models.fastest_genai_model, provider="cuda"),
        _in_genai,
        distribution="onnxruntime-genai-cuda",
    ),
    Contender(
        "transformers",
        TransformersCudaSampler,
        CompiledGenerator,
        lambda model: model.find().folder,
        partial(weights.in_checkpoint, weight_bytes=2),
        precisions=("float32", *QUANTIZATIONS),  # it is bfloat16 beside each of them
        modules=("transformers",),
    ),
    ours(ONNXRUNTIME_CUDA)._replace(
        name=f"qsample on {ONNXRUNTIME_CUDA}",
        build=partial(models.peer_model, backend=ONNXRUNTIME_CUDA),
        distribution="onnxruntime-gpu",
    ),
)
