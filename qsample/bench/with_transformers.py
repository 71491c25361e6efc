"""transformers as a contender. Its batches are static, and its weights float32 on a CPU and bfloat16 on a GPU."""

import time
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from qsample.bench.workloads import PROMPT, Generator, Settings, Step, TimedSampler, Work, timed
from qsample.errors import QsampleError


class TransformersGenerator(Generator):
    device, dtype = "cpu", "float32"

    def load(self) -> None:
        import torch
        import transformers as hf

        _check_usable(self.device)
        hf.logging.disable_progress_bar()
        torch.set_num_threads(self.threads)
        self.loaded = hf.AutoModelForCausalLM.from_pretrained(self.model, dtype=self.dtype).to(self.device)
        self.loaded.generation_config = hf.GenerationConfig(do_sample=True, pad_token_id=0)  # with no end token

    def run(self, work: Work) -> list[float]:
        import torch

        firsts: list[float] = []
        times: list[float] = []  # a streamer is given the prompts, and then each step's tokens, on the host
        clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
        for batch in work.static_batches(self.slots):
            ids, begin = torch.tensor(batch.left_padded(-1), device=self.device), len(times)
            with torch.inference_mode():
                self.loaded.generate(
                    ids.clamp(min=0),
                    attention_mask=(ids >= 0).long(),
                    max_new_tokens=max(batch.new_tokens),
                    streamer=clock,
                    **work.settings._asdict(),
                )
            firsts += [times[begin + 1]] * len(ids)
        _wait(self.device)
        return firsts

    def host_bytes(self) -> int:
        return 4 * self.slots * self.loaded.config.get_text_config().vocab_size


class CompiledGenerator(TransformersGenerator):
    """With a static cache on a GPU, `generate` compiles the decode step by `torch.compile`, into CUDA graphs."""

    device, dtype = "cuda", "bfloat16"

    def load(self) -> None:
        super().load()
        self.loaded.generation_config.cache_implementation = "static"

    def warm_up(self, work: Work) -> str:
        """Run all the work twice: the first run settles the cache's length, and each new length is compiled anew."""
        for _ in range(2):
            self.run(work)
        return f"{self.dtype}, static cache, {'compiled' if hasattr(self.loaded, '_compiled_call') else 'not compiled'}"

    def host_bytes(self) -> int:
        return 8 * self.slots  # it samples on the GPU


class TransformersSampler(TimedSampler):
    """Times the logits processors and the draw that transformers' `generate` uses, on logits that are on the device."""

    device = "cpu"

    def __init__(self, folder: Path, threads: int) -> None:
        _check_usable(self.device)
        super().__init__(folder, threads)

    def start(self, settings: Sequence[Settings]) -> Step:
        import torch
        import transformers as hf

        torch.set_num_threads(self.threads)
        neutral, history = Settings(), torch.tensor([PROMPT] * len(settings), device=self.device)
        kinds = {
            "repetition_penalty": hf.RepetitionPenaltyLogitsProcessor,
            "temperature": hf.TemperatureLogitsWarper,
            "top_k": hf.TopKLogitsWarper,
            "top_p": hf.TopPLogitsWarper,
        }
        processors = hf.LogitsProcessorList(
            kind(getattr(settings[0], name))
            for name, kind in kinds.items()
            if getattr(settings[0], name) != getattr(neutral, name)
        )

        def sample(logits: torch.Tensor) -> None:
            nonlocal history
            probs = processors(history, logits).softmax(-1)
            history = torch.cat([history, torch.multinomial(probs, 1)], 1)
            _wait(self.device)

        def step(logits: np.ndarray) -> float:
            placed = torch.from_numpy(logits).to(self.device)
            _wait(self.device)
            return timed(sample, placed)

        return step


class TransformersCudaSampler(TransformersSampler):
    device = "cuda"


def _check_usable(device: str) -> None:
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        reason = "sees no NVIDIA GPU" if torch.version.cuda else "was built without CUDA"
        raise QsampleError(f"torch {torch.__version__} {reason}")


def _wait(device: str) -> None:
    import torch

    if device == "cuda":
        torch.cuda.synchronize()
