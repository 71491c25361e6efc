"""The sampler on the GPU: its state and parameters there, its launches, and the start of each step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from qsample.backends import Arrays
from qsample.backends.native_cuda import step as steps
from qsample.backends.native_cuda.gpu import Gpu, Mailbox
from qsample.backends.native_cuda.launches import Argument, Buffer, Call, Launch, divide_up, power_of_two
from qsample.kernels import noise_tables
from qsample.limits import TOP_LOGPROBS
from qsample.processing import WITHOUT_A_CONTEXT

THREADS, SPAN = 256, 256  # as in kernels/cuda/sampling.cuh
LEAST_CHUNK, MOST_CHUNKS = 4096, 128  # ids that one block takes, and blocks for one row
CLASSES, CANDIDATES = 1024, 8192  # of a row: about how many, and the most that are listed
PARAMETERS = """
    prompt_length reset seed temperature top_k top_p min_p repetition_penalty presence_penalty frequency_penalty
    min_tokens logprobs repeat_last_n dry_multiplier dry_base dry_allowed_length dry_penalty_last_n dry_start
    top_n_sigma typical_p xtc_probability xtc_threshold stop_token_ids logit_bias_ids logit_bias_values
""".split()  # noqa: SIM905
LONGEST_LIST = 4096  # of a slot's stops or biases, whose arrays are as wide as a power of two
OUTCOME = np.dtype(
    [
        *(("tokens", "i4"), ("status", "i4"), ("num_accepted", "i4"), ("token_logprobs", "f4")),
        *(("top_ids", "i4", TOP_LOGPROBS), ("top_logprobs", "f4", TOP_LOGPROBS)),
    ]
)


class SamplerLaunches:
    """The part that needs no GPU. `settings` has `num_valid`, `max_top_k` and `ahead`, as a program's sampler does."""

    def __init__(
        self,
        allocate: Callable[[int, int], Buffer],
        slots: int,
        positions: int,
        vocab: int,
        settings: Mapping[str, Any],
        remembered: int = WITHOUT_A_CONTEXT,
    ) -> None:
        self.positions, self.vocab = positions, vocab
        self.step = allocate(steps.most_bytes(slots, positions, vocab), 1)
        self.drawn = allocate(positions * OUTCOME.itemsize, slots)
        self.history, self.latest = allocate(4 * vocab, slots), allocate(4, slots)
        self.ring, self.breakers = allocate(4 * remembered, slots), allocate(vocab, slots)
        widths = {"seed": 8} | dict.fromkeys(PARAMETERS[-3:], LONGEST_LIST)
        self.parameters = {name: allocate(4 * widths.get(name, 1), slots) for name in PARAMETERS}
        self.tables = {name: allocate(table.nbytes, 1) for name, table in noise_tables.by_name().items()}

        chunk = min(max(LEAST_CHUNK, power_of_two(divide_up(vocab, MOST_CHUNKS))), max(SPAN, power_of_two(vocab)))
        self._chunks, candidates = divide_up(vocab, chunk), min(vocab, CANDIDATES)
        classes = min(THREADS, power_of_two(divide_up(CLASSES, self._chunks)))
        self._survey_bytes = 16 * (divide_up(self._chunks * classes + candidates, 2) + divide_up(vocab, SPAN) + 1)
        self._constants = {
            name: int(settings.get(name, name != "ahead")) for name in ("num_valid", "max_top_k", "ahead")
        }
        self._constants |= {"vocab": vocab, "positions": positions, "chunk": chunk, "classes": classes}
        self._constants |= {"candidates": candidates, "survey_bytes": self._survey_bytes, "remembered": remembered}

    def launches(
        self, runs: int, logits: Buffer, scored: Buffer | None = None, probs: Buffer | None = None
    ) -> list[Launch]:
        """For steps of up to so many runs. `logits` and `scored` have a row a pick, and `probs` a row a draw."""
        draws, rows = runs * self.positions, runs * self.positions + logits.rows
        arguments: dict[str, Argument] = {"step": self.step, "logits": logits, **self.parameters}
        arguments |= {"history": self.history, "latest": self.latest, "ring": self.ring, "dry_breakers": self.breakers}
        arguments |= {**self.tables, "room": draws}
        arguments |= {
            "adjusted": Buffer.scratch(8 * self.vocab, draws),
            "surveys": Buffer.scratch(self._survey_bytes, rows),
        }
        arguments |= {"drawn": self.drawn}
        grids = {"survey_rows": (rows, self._chunks), "gather_candidates": (rows, self._chunks)}
        grids |= {"weigh_above": (draws, self._chunks + 1)}
        calls = [(Call(name, self._constants, arguments), grid) for name, grid in grids.items()]
        calls.append((Call("sample_run", self._constants, arguments | {"probs": probs}), (runs, 1)))
        if scored:
            calls.append((Call("score", self._constants, arguments | {"scored": scored}), (logits.rows, 1)))
        return [Launch([call], grid, THREADS) for call, grid in calls]


class Sampler(SamplerLaunches):
    def __init__(
        self, gpu: Gpu, slots: int, positions: int, vocab: int, settings: Mapping[str, Any], remembered: int
    ) -> None:
        super().__init__(gpu.buffer, slots, positions, vocab, settings, remembered)
        self._has_breakers: set[int] = set()  # the slots whose request's breakers the GPU has
        self._gpu, self._mailbox = gpu, Mailbox(gpu, self.drawn)
        self._sent: dict[str, bytes] = {}  # what the GPU has of each parameter
        for name, table in noise_tables.by_name().items():
            gpu.send(self.tables[name].address, table)

    def start(self, graph: Any, step: steps.Step, inputs: Arrays) -> Callable[[], dict[str, np.ndarray]]:
        """Queue a step. `inputs` has the parameters by slot, and the masks. The result waits for the outputs."""
        for name, buffer in self.parameters.items():
            if (values := inputs[name].tobytes()) != self._sent.get(name):
                assert len(values) <= buffer.rows * buffer.row_bytes
                self._gpu.send(buffer.address, inputs[name])
                self._sent[name] = values
        if self._sent["dry_multiplier"].strip(b"\0"):
            self._send_breakers(step.runs[:, 0].tolist(), inputs)
        widths = inputs["stop_token_ids"].shape[1], inputs["logit_bias_ids"].shape[1]
        packed = step.packed(*widths, inputs["token_masks"])
        assert len(packed) <= self.step.row_bytes
        self._gpu.send(self.step.address, packed)
        self._gpu.replay(graph)
        collect = self._mailbox.ask(len(step.runs))

        def outputs() -> dict[str, np.ndarray]:
            drawn = collect().view(OUTCOME).reshape(-1, self.positions)
            return {name: drawn[name] for name in OUTCOME.names or ()} | {"num_accepted": drawn["num_accepted"][:, :1]}

        return outputs

    def _send_breakers(self, slots: list[int], inputs: Arrays) -> None:
        """They are too many to compare at every step, and change only with a slot's request."""
        for slot in slots:
            if inputs["dry_multiplier"][slot, 0] and (inputs["reset"][slot, 0] or slot not in self._has_breakers):
                self._gpu.send(self.breakers.address + slot * self.breakers.row_bytes, inputs["dry_breakers"][slot])
                self._has_breakers.add(slot)

    def copy(self, source: int, target: int) -> None:
        self._has_breakers.discard(target)
        for buffer in (self.history, self.ring):
            self._gpu.copy_row(buffer, source, target)

    def set_history(self, slot: int, history: Sequence[np.ndarray]) -> None:
        seen, _, counts, tokens = history
        self._has_breakers.discard(slot)
        if len(tokens):
            self._gpu.send(self.ring.address + slot * self.ring.row_bytes, tokens)
        self._gpu.send(self.history.address + slot * self.history.row_bytes, 2 * counts + seen, np.uint32)
