"""transformers as a contender. On a CPU it has float32 weights only, and static batches."""

import time
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from qsample.bench.workloads import PROMPT, Generator, Settings, Step, TimedSampler, Work, timed


class TransformersGenerator(Generator):
    def load(self) -> None:
        import torch
        import transformers as hf

        hf.logging.disable_progress_bar()
        torch.set_num_threads(self.threads)
        self.loaded = hf.AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32)
        self.loaded.generation_config = hf.GenerationConfig(do_sample=True, pad_token_id=0)  # with no end token

    def run(self, work: Work) -> list[float]:
        import torch

        firsts: list[float] = []
        times: list[float] = []  # a streamer is given the prompts, and then each step's tokens
        clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
        for batch in work.static_batches(self.slots):
            ids, begin = torch.tensor(batch.left_padded(-1)), len(times)
            with torch.inference_mode():
                self.loaded.generate(
                    ids.clamp(min=0),
                    attention_mask=(ids >= 0).long(),
                    max_new_tokens=max(batch.new_tokens),
                    streamer=clock,
                    **work.settings._asdict(),
                )
            firsts += [times[begin + 1]] * len(ids)
        return firsts

    def host_bytes(self) -> int:
        return 4 * self.slots * self.loaded.config.get_text_config().vocab_size


class TransformersSampler(TimedSampler):
    """Times the logits processors and the draw that transformers' `generate` uses."""

    def start(self, settings: Sequence[Settings]) -> Step:
        import torch
        import transformers as hf

        torch.set_num_threads(self.threads)
        neutral, history = Settings(), torch.tensor([PROMPT] * len(settings))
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

        def step(logits: np.ndarray) -> None:
            nonlocal history
            probs = processors(history, torch.from_numpy(logits)).softmax(-1)
            history = torch.cat([history, torch.multinomial(probs, 1)], 1)

        return lambda logits: timed(step, logits)
