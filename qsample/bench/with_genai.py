"""onnxruntime-genai as a contender. Batches are static: in 0.18, continuous batching needs CUDA's PagedAttention."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from qsample.bench.workloads import MAX_CONTEXT, MAX_STEPS, PROMPT, Generator, Settings, Step, TimedSampler, Work, timed
from qsample.errors import QsampleError

CONFIG = "genai_config.json"
MAX_BATCH = 32  # onnxruntime-genai 0.18 refuses a larger batch


class GenaiGenerator(Generator):
    on_gpu = False

    def load(self) -> None:
        self.loaded = _load(self.model, self.threads, self.on_gpu)
        self.config = json.loads((self.model / CONFIG).read_bytes())["model"]

    def run(self, work: Work) -> list[float]:
        firsts: list[float] = []
        for batch in work.static_batches(min(self.slots, MAX_BATCH)):
            ids, steps = batch.left_padded(self.config["pad_token_id"]), max(batch.new_tokens)
            generator = _start(self.loaded, ids, steps, work.settings)
            generator.generate_next_token()
            _wait(generator, self.on_gpu)
            firsts += [time.perf_counter()] * len(ids)
            for _ in range(steps - 1):
                generator.generate_next_token()
            _wait(generator, self.on_gpu)
            del generator  # or two caches would count towards its peak
        return firsts

    def host_bytes(self) -> int:
        return 4 * min(self.slots, MAX_BATCH) * self.config["vocab_size"]


class GenaiCudaGenerator(GenaiGenerator):
    on_gpu = True

    def warm_up(self, work: Work) -> str:
        super().warm_up(work)
        graph = ir.load(self.model / self.config["decoder"]["filename"]).graph
        cache = graph.outputs[-1]  # the logits come first, and may be wider than the model
        return f"{str(cache.dtype).lower()}, CUDA graphs"

    def host_bytes(self) -> int:
        return 4 * min(self.slots, MAX_BATCH)  # it samples on the GPU


class GenaiSampler(TimedSampler):
    """Times only `generate_next_token`, by when the model has run and its logits have been replaced."""

    on_gpu = False

    def start(self, settings: Sequence[Settings]) -> Step:
        folder = self.folder / "genai"
        if not folder.exists():
            _write_empty_model(folder, self.logits.shape[1], self.on_gpu)
        model = _load(folder, self.threads, self.on_gpu)
        generator = _start(model, [PROMPT] * len(settings), MAX_STEPS + 1, settings[0])

        def sample() -> None:
            generator.generate_next_token()
            _wait(generator, self.on_gpu)

        def step(logits: np.ndarray, _keep_alive: Any = model) -> float:
            generator.get_logits()
            generator.set_logits(logits[:, None])
            _wait(generator, self.on_gpu)
            return timed(sample)

        return step


class GenaiCudaSampler(GenaiSampler):
    on_gpu = True


def _wait(generator: Any, on_gpu: bool) -> None:
    if on_gpu:
        generator.get_next_tokens()  # a copy to the host, which follows all that is on the generator's stream


def _load(folder: Path, threads: int, on_gpu: bool = False) -> Any:
    import onnxruntime_genai as og

    og.disable_telemetry_events()
    if on_gpu:
        if not og.is_cuda_available():
            raise QsampleError("the build that Python imports has no CUDA; keep only onnxruntime-genai-cuda")
        ort.preload_dlls()  # finds the CUDA and cuDNN that pip installed
    config = og.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = og.Model(config)
    if on_gpu and model.device_type.upper() != "CUDA":
        raise QsampleError(f"it would run on {model.device_type}, and not on CUDA")
    return model


def _start(model: Any, ids: list[list[int]], steps: int, settings: Settings) -> Any:
    import onnxruntime_genai as og

    params, length = og.GeneratorParams(model), len(ids[0]) + steps
    params.set_search_options(
        batch_size=len(ids), max_length=length, min_length=length, do_sample=True, **settings._asdict()
    )
    generator = og.Generator(model, params)
    generator.append_tokens(np.array(ids, np.int32))
    return generator


def _write_empty_model(folder: Path, vocab: int, on_gpu: bool) -> None:
    """Write a decoder with no layers and zero logits, since onnxruntime-genai has no sampler without a model."""
    import onnx

    text = f"""<ir_version: 9, opset_import: ["": 18]>
    empty (int64[B, S] input_ids) => (float[B, 1, {vocab}] logits) <int64[2] row = {{1, {vocab}}}> {{
        rows = Shape<end = 1>(input_ids)
        shape = Concat<axis = 0>(rows, row)
        logits = ConstantOfShape(shape)
    }}"""
    sizes = {"head_size": 1, "hidden_size": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = {"type": "llama", "vocab_size": vocab, "context_length": MAX_CONTEXT, "eos_token_id": 0, "pad_token_id": 0}
    decoder = {"filename": "model.onnx", "num_hidden_layers": 0, **sizes}
    if on_gpu:
        decoder["session_options"] = {"provider_options": [{"cuda": {}}]}
    folder.mkdir()
    onnx.save(onnx.parser.parse_model(text), folder / "model.onnx")
    (folder / CONFIG).write_text(json.dumps({"model": model | {"decoder": decoder}, "search": {}}))
