"""llama.cpp as a contender, through its C API: one batch for all sequences, refilled at every step."""

import ctypes
import logging
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from qsample.bench.rounds import SECONDS, STEP_RATE
from qsample.bench.workloads import MAX_CONTEXT, PROMPT, WARM_UP_TOKENS, Generator, Settings, Step, TimedSampler, Work
from qsample.errors import QsampleError

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


@dataclass
class _Sequence:
    chain: Any
    pending: list[int]
    remaining: int
    position: int = 0


class LlamaCppGenerator(Generator):
    def load(self) -> None:
        self.api = api = _api()
        self.loaded = api.llama_model_load_from_file(bytes(self.model), api.llama_model_default_params())
        if not self.loaded:
            raise QsampleError(f"llama.cpp cannot load {self.model}")
        self.vocab = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.loaded))
        self.context = None

    def warm_up(self, work: Work) -> str:
        """Whether flash attention helps on a CPU depends on the model and the work, so try both."""
        estimates = {}
        for flash in (False, True):
            self.open(work, flash)
            self.run(Work([work.prompts[0][:2]], [1], work.settings))  # pages the weights in
            sample = self.measure(work.short(self.slots))
            unmeasured = max(0, np.mean(work.new_tokens) - WARM_UP_TOKENS)
            estimates[flash] = sample[SECONDS] + unmeasured / sample.get(STEP_RATE, np.inf)
        if not (flash := estimates[True] <= estimates[False]):
            self.open(work, flash)
            super().warm_up(work)
        return f"flash attention {'on' if flash else 'off'}"

    def open(self, work: Work, flash: bool) -> None:
        api, longest = self.api, max(map(len, work.prompts))
        if self.context:
            api.llama_free(self.context)
            api.llama_batch_free(self.batch)
        params = api.llama_context_default_params()
        params.n_seq_max, params.n_threads, params.n_threads_batch = self.slots, self.threads, self.threads
        params.n_ctx = self.slots * (longest + max(work.new_tokens))
        params.n_batch = self.slots * longest
        params.flash_attn_type = int(flash)
        # With a cache for each sequence, it splits a batch wherever the sequences bring unequal numbers of tokens.
        params.kv_unified = len(set(map(len, work.prompts))) > 1
        self.context = api.llama_init_from_model(self.loaded, params)
        if not self.context:
            raise QsampleError(f"llama.cpp cannot make a context for {self.slots} sequences")
        self.batch = api.llama_batch_init(params.n_batch, 0, 1)

    def run(self, work: Work) -> list[float]:
        api, memory = self.api, self.api.llama_get_memory(self.context)
        waiting = deque(zip(work.prompts, work.new_tokens, strict=True))
        live: dict[int, _Sequence] = {}
        firsts = []
        while waiting or live:
            for slot in range(self.slots):
                if waiting and slot not in live:
                    prompt, count = waiting.popleft()
                    live[slot] = _Sequence(_chain(work.settings, self.vocab, len(waiting), prompt), prompt, count)
            for slot, index in self._decode(live).items():
                sequence = live[slot]
                token = api.llama_sampler_sample(sequence.chain, self.context, index)
                if sequence.position == 0:
                    firsts.append(time.perf_counter())
                sequence.position += len(sequence.pending)
                sequence.pending, sequence.remaining = [token], sequence.remaining - 1
                if not sequence.remaining:
                    api.llama_sampler_free(live.pop(slot).chain)
                    api.llama_memory_seq_rm(memory, slot, -1, -1)
        return firsts

    def _decode(self, live: dict[int, _Sequence]) -> dict[int, int]:
        """Feed every pending token. Returns where in the batch each slot's logits are."""
        batch, index, lasts = self.batch, 0, {}
        tokens, positions, counts, slots, wanted = batch.token, batch.pos, batch.n_seq_id, batch.seq_id, batch.logits
        for slot, sequence in sorted(live.items()):
            for position, token in enumerate(sequence.pending, sequence.position):
                tokens[index], positions[index], counts[index], slots[index][0] = token, position, 1, slot
                wanted[index] = False
                index += 1
            wanted[index - 1], lasts[slot] = True, index - 1
        batch.n_tokens = index
        if status := self.api.llama_decode(self.context, batch):
            raise QsampleError(f"llama_decode returned {status}")
        return lasts

    def host_bytes(self) -> int:
        return 4 * self.slots * self.vocab


class LlamaCppSampler(TimedSampler):
    """Counts applying each slot's chain and accepting its token, on one thread as llama.cpp's server does.

    Filling the array of candidates, which `llama_sampler_sample` also does, is not counted: numpy is slower at it.
    """

    def start(self, settings: Sequence[Settings]) -> Step:
        api, vocab = _api(), self.logits.shape[1]
        chains = [_chain(own, vocab, slot, PROMPT) for slot, own in enumerate(settings)]
        candidates, ids = np.zeros(vocab, _CANDIDATE), np.arange(vocab, dtype=np.int32)

        def step(logits: np.ndarray) -> float:
            seconds = 0.0
            for chain, row in zip(chains, logits, strict=True):
                candidates["id"], candidates["logit"], candidates["p"] = ids, row, 0
                array = api.llama_token_data_array(candidates.ctypes.data_as(api.llama_token_data_p), vocab, -1, False)
                start = time.perf_counter()
                api.llama_sampler_apply(chain, ctypes.byref(array))
                api.llama_sampler_accept(chain, array.data[array.selected].id)
                seconds += time.perf_counter() - start
            return seconds

        return step


def _chain(settings: Settings, vocab: int, seed: int, prompt: list[int]) -> Any:
    """A sampler chain without idle links. Temperature commutes with top-k, and is cheaper after it."""
    api = _api()
    chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
    links = []
    if settings.repetition_penalty != 1:
        links.append(api.llama_sampler_init_penalties(vocab, MAX_CONTEXT, settings.repetition_penalty, 0, 0))
    if settings.top_k:
        links.append(api.llama_sampler_init_top_k(settings.top_k))
    if settings.temperature != 1:
        links.append(api.llama_sampler_init_temp(settings.temperature))
    if settings.top_p != 1:
        links.append(api.llama_sampler_init_top_p(settings.top_p, 1))
    for link in (*links, api.llama_sampler_init_dist(seed)):
        api.llama_sampler_chain_add(chain, link)
    for token in prompt:
        api.llama_sampler_accept(chain, token)
    return chain


@cache
def _api() -> Any:
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    llama_cpp.llama_backend_init()
    return llama_cpp
