"""onnxruntime-genai as a contender. Batches are static: in 0.18, continuous batching needs CUDA's PagedAttention."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qsample.bench.workloads import MAX_CONTEXT, MAX_STEPS, PROMPT, Generator, Settings, Step, TimedSampler, Work, timed

CONFIG = "genai_config.json"
MAX_BATCH = 32  # onnxruntime-genai 0.18 refuses a larger batch


class GenaiGenerator(Generator):
    def load(self) -> None:
        self.loaded = _load(self.model, self.threads)
        self.config = json.loads((self.model / CONFIG).read_bytes())["model"]

    def run(self, work: Work) -> list[float]:
        firsts: list[float] = []
        for batch in work.static_batches(min(self.slots, MAX_BATCH)):
            ids, steps = batch.left_padded(self.config["pad_token_id"]), max(batch.new_tokens)
            generator = _start(self.loaded, ids, steps, work.settings)
            generator.generate_next_token()
            firsts += [time.perf_counter()] * len(ids)
            for _ in range(steps - 1):
                generator.generate_next_token()
            del generator  # or two caches would count towards its peak
        return firsts

    def host_bytes(self) -> int:
        return 4 * min(self.slots, MAX_BATCH) * self.config["vocab_size"]


class GenaiSampler(TimedSampler):
    """Times only `generate_next_token`, by when the model has run and its logits have been replaced."""

    def start(self, settings: Sequence[Settings]) -> Step:
        folder = self.folder / "genai"
        if not folder.exists():
            _write_empty_model(folder, self.logits.shape[1])
        model = _load(folder, self.threads)
        generator = _start(model, [PROMPT] * len(settings), MAX_STEPS + 1, settings[0])

        def step(logits: np.ndarray, _keep_alive: Any = model) -> float:
            generator.get_logits()
            generator.set_logits(logits[:, None])
            return timed(generator.generate_next_token)

        return step


def _load(folder: Path, threads: int) -> Any:
    import onnxruntime_genai as og

    og.disable_telemetry_events()
    config = og.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    return og.Model(config)


def _start(model: Any, ids: list[list[int]], steps: int, settings: Settings) -> Any:
    import onnxruntime_genai as og

    params, length = og.GeneratorParams(model), len(ids[0]) + steps
    params.set_search_options(
        batch_size=len(ids), max_length=length, min_length=length, do_sample=True, **settings._asdict()
    )
    generator = og.Generator(model, params)
    generator.append_tokens(np.array(ids, np.int32))
    return generator


def _write_empty_model(folder: Path, vocab: int) -> None:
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
    folder.mkdir()
    onnx.save(onnx.parser.parse_model(text), folder / "model.onnx")
    (folder / CONFIG).write_text(json.dumps({"model": model | {"decoder": decoder}, "search": {}}))
