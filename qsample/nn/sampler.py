"""The sampler: logits, per-slot parameters and retained state in; tokens and new state out.

1. Record the tokens fed in the history, and run the user's processors.
2. Shortlist the largest logits, and apply masks, biases and penalties to those alone.
3. Filter and draw there. Where the cut lies above anything another token could reach, that is the exact answer.
4. Send the other rows down the dense path, with those that use a built-in processor.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from qsample.errors import QsampleError
from qsample.limits import MAX_POSITION, MAX_VOCAB, TOP_LOGPROBS
from qsample.nn import built_in, dense, filters, noise, penalties
from qsample.nn.filters import INF, MASKED
from qsample.nn.history import History, record
from qsample.nn.primitives import Tensors, anywhere, branch, columns
from qsample.nn.probs import distribution
from qsample.nn.processor import LogitsProcessor, combined
from qsample.nn.sequence import Past, remember
from qsample.nn.shortlist import has_nan, top
from qsample.params import check_int
from qsample.processing import TOKEN_STATE, WITHOUT_A_CONTEXT
from qsample.signature import MAX_TOP_K, Signature, Status, sampler_signature

SHORTLIST = 128
NOT_BY_TORCH = (
    "torch cannot export the sampler's loops, so qsample writes its graph itself. "
    "Use qsample.attach(decoder, output) for a decoder of your own, or qsample.export_sampler for the sampler alone."
)


class Places(NamedTuple):
    """Where in each row's sequence a step samples."""

    settled: Tensor  # [B, 1]: how many of its tokens are not drafts
    position: Tensor  # [B, T]
    drafts: Tensor | None  # [B, T]


class Sampler(nn.Module):
    """The whole sampler (see docs/reference/graph.md).

    It takes and returns dicts of tensors, named as in `self.signature`.
    `num_valid` forbids the ids from there on, for a head that is wider than its tokenizer.
    `processors` holds modules and the names of built-in processors. Those look back at most `context` tokens.
    """

    key_table: Tensor
    round_table: Tensor
    branches = True  # whether an `If` may skip work that no row needs
    stop_bias = -INF  # the bias of a stop token before min_tokens
    _ahead = 0  # added to the position that keys the noise, for a sequence that lacks the request's first tokens

    def __init__(
        self,
        vocab_size: int,
        *,
        num_valid: int | None = None,
        max_top_k: int = 512,
        speculative: bool = False,
        return_probs: bool = False,
        processors: Sequence[LogitsProcessor | str] = (),
        context: int = WITHOUT_A_CONTEXT,
    ) -> None:
        super().__init__()
        self.vocab_size = check_int("vocab_size", vocab_size, 2, MAX_VOCAB)
        self.num_valid = vocab_size if num_valid is None else check_int("num_valid", num_valid, 2, vocab_size)
        self.max_top_k = check_int("max_top_k", max_top_k, 1, MAX_TOP_K)
        self.speculative, self.return_probs = speculative, return_probs
        processing, self.processor = combined(processors)
        self.context = check_int("context", context, 1, MAX_POSITION)
        self.processing = processing.remembering(self.context)
        self.signature = self._signature()
        self.register_buffer("key_table", noise.key_table(), persistent=False)
        self.register_buffer("round_table", noise.round_table(), persistent=False)

    @classmethod
    def like(cls, other: "Sampler") -> Self:
        """Make a sampler of this class with the settings of `other`."""
        settings = ("num_valid", "max_top_k", "speculative", "return_probs", "context")
        processors = [*other.processing.built_in, *([] if other.processor is None else [other.processor])]
        made = cls(other.vocab_size, processors=processors, **{name: getattr(other, name) for name in settings})
        made._ahead = other._ahead
        return made

    @property
    def has_dense_path(self) -> bool:
        return self.num_valid > SHORTLIST or bool(self.processing.built_in)

    @property
    def needs_dense_graph(self) -> bool:
        """Whether the dense path is left to a graph of its own, as it must be in a sampler with no control flow."""
        return self.has_dense_path and not self.branches

    def forward(self, inputs: Mapping[str, Tensor], lanes: int = 64) -> dict[str, Tensor]:
        """Sample every active row. `lanes` rows take the dense path at once; it changes only speed. 1 suits a CPU."""
        if torch.compiler.is_exporting() and self.branches:
            raise QsampleError(NOT_BY_TORCH)
        raw = inputs["logits"].float()
        places = settled, position, drafts = self._places(inputs)
        history = History(inputs["repetition_state"], inputs["presence_state"], inputs["frequency_state"])
        history, past = self._history(inputs, history, settled), self._past(inputs, places)

        end = inputs["start_position"] + settled
        active = self._active(inputs, end, settled)
        if drafts is not None:
            active = active & (columns(inputs["mask_index"]) <= inputs["num_drafts"])
        generated = (position - inputs["prompt_length"])[..., None]

        problem = self._problem(inputs, self._process(inputs, raw, past), history, past, places, generated)
        outputs = self._sample(problem, raw, active[..., None], generated, inputs["logprobs"][..., None], lanes)

        ring = None if past is None else past.ring
        if drafts is not None:
            step = columns(inputs["mask_index"])
            _accept(outputs, drafts, step < inputs["num_drafts"])
            is_kept = step < (kept := self._drafts_to_record(outputs))
            history = record(history, drafts, is_kept, is_kept)
            ring = None if ring is None else remember(ring, drafts, end, kept)
        outputs |= {f"{name}_state_out": buffer for name, buffer in history._asdict().items()}
        return outputs if ring is None else outputs | {f"{TOKEN_STATE}_out": ring}

    def _signature(self) -> Signature:
        plain = sampler_signature(self.vocab_size, speculative=self.speculative, probs=self.return_probs)
        return self.processing.added_to(plain, self.vocab_size)

    def _places(self, inputs: Mapping[str, Tensor]) -> Places:
        if not self.speculative:
            return Places(inputs["num_tokens"], inputs["start_position"] + inputs["num_tokens"], None)
        settled, step = inputs["num_tokens"] - inputs["num_drafts"], columns(inputs["mask_index"])
        draft_columns = torch.minimum(settled + step, inputs["num_tokens"] - 1).clamp(min=0)
        drafts = inputs["input_ids"].gather(1, draft_columns.long())
        return Places(settled, inputs["start_position"] + settled + step, drafts)

    def _past(self, inputs: Mapping[str, Tensor], places: Places) -> Past | None:
        if not self.processing.remembered:
            return None
        settled, position, drafts = places
        if drafts is not None:
            drafts = drafts[:, None].expand_as(position[..., None] + columns(drafts))
        end = (inputs["start_position"] + settled)[..., None]
        return Past(self._ring(inputs, settled), end, position[..., None], drafts)

    def _ring(self, inputs: Mapping[str, Tensor], settled: Tensor) -> Tensor:
        """The ring of tokens, with the first `settled` [B, 1] of this step's."""
        return remember(inputs[TOKEN_STATE], inputs["input_ids"], inputs["start_position"], settled)

    def _process(self, inputs: Mapping[str, Tensor], raw: Tensor, past: Past | None) -> Tensor:
        """The logits after the user's processors, to which each position is a row."""
        if self.processor is None:
            return raw
        like, window = inputs["mask_index"], self.processor.window  # [B, T]
        recent = like[..., None]  # it is not read if there is no window, and a graph can have no empty tensor
        if past is not None and window:
            recent = past.at(torch.arange(window - 1, -1, -1, dtype=torch.int32, device=raw.device))
        settings = {name: inputs[name].expand_as(like)[..., None].flatten(0, 1) for name in self.processor.settings}
        return self.processor(raw.flatten(0, 1), recent.flatten(0, 1), **settings).view_as(raw)

    def _history(self, inputs: Mapping[str, Tensor], before: History, settled: Tensor) -> History:
        """The history after recording the first `settled` [B, 1] tokens of this step."""
        column = columns(inputs["input_ids"])
        is_output = inputs["start_position"] + column >= inputs["prompt_length"]
        return record(before, inputs["input_ids"], column < settled, is_output, inputs["reset"])

    def _active(self, inputs: Mapping[str, Tensor], position: Tensor, settled: Tensor) -> Tensor:
        """Which rows [B, 1] are to be sampled."""
        return (settled > 0) & (position >= inputs["prompt_length"])

    def _drafts_to_record(self, outputs: Mapping[str, Tensor]) -> Tensor:
        return outputs["num_accepted"]

    def _top(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return top(logits, k)

    def _resolve(self, problem: dense.Problem, pending: Tensor, tokens: Tensor, peak: Tensor, lanes: int) -> Tensors:
        """Correct `tokens` and `peak` in the rows that the shortlist left `pending`."""
        return dense.sample(problem, pending, tokens, peak, lanes)

    def _status(self, active: Tensor, broken: Tensor, peak: Tensor, pending: Tensor | None) -> Tensor:
        broken = broken | ~(peak < INF)
        status = (peak <= MASKED).int() * Status.ALL_MASKED.value
        return torch.where(active, torch.where(broken, Status.INVALID_LOGITS.value, status), Status.IDLE.value)

    def _problem(
        self,
        inputs: Mapping[str, Tensor],
        logits: Tensor,
        history: History,
        past: Past | None,
        places: Places,
        generated: Tensor,
    ) -> dense.Problem:
        _, position, drafts = places
        names = self.processing.built_in

        def per_slot(*names: str) -> list[Tensor]:
            return [inputs[name][:, None] for name in names]

        min_tokens, stop_ids, bias_ids, bias_values = per_slot(
            "min_tokens", "stop_token_ids", "logit_bias_ids", "logit_bias_values"
        )
        stop_bias = torch.where((generated < min_tokens) & (stop_ids >= 0), self.stop_bias, 0.0)
        if drafts is not None:
            step = columns(drafts)
            bias_values = bias_values + torch.zeros_like(generated, dtype=torch.float32)  # [B, T, biases]
            drafts = torch.where(step < step[:, None], drafts[:, None], -1)
        repetition, presence, frequency = per_slot("repetition_penalty", "presence_penalty", "frequency_penalty")
        temperature, top_k, top_p, min_p = per_slot("temperature", "top_k", "top_p", "min_p")
        return dense.Problem(
            self._valid(logits),
            history,
            inputs["token_masks"],
            penalties.Penalties(
                repetition,
                presence,
                frequency,
                torch.cat([bias_ids, stop_ids], -1),
                torch.cat([bias_values, stop_bias], -1),
                inputs["mask_index"][..., None],
                drafts,
            ),
            filters.normalise(temperature, top_k, top_p, min_p, self.num_valid, self.max_top_k),
            noise.round_keys(self.key_table, inputs["seed"], position + self._ahead if self._ahead else position),
            self.round_table,
            self.max_top_k,
            anywhere(torch.cat([inputs["logit_bias_ids"], inputs["mask_index"], inputs["min_tokens"] - 1], 1) >= 0),
            built_in.read(inputs, names, past, self.num_valid, self.max_top_k) if names else None,
        )

    def _valid(self, logits: Tensor) -> Tensor:
        return logits[..., : self.num_valid] if self.num_valid < self.vocab_size else logits

    def _sample(
        self, problem: dense.Problem, raw: Tensor, active: Tensor, generated: Tensor, wanted: Tensor, lanes: int
    ) -> dict[str, Tensor]:
        best_raw, best_ids = self._top(problem.logits, min(SHORTLIST, self.num_valid))
        broken = has_nan(problem.logits) | (best_raw[..., :1] >= INF)
        lazy = self.branches and lanes == 1
        logits, ids, outside = self._adjust_shortlist(problem, best_raw, best_ids, generated, lazy)

        if self.processor is not None:  # the outputs that describe the logits are of the raw ones
            best_raw, best_ids = self._top(self._valid(raw), min(TOP_LOGPROBS, self.num_valid))
            broken = broken | has_nan(self._valid(raw)) | (best_raw[..., :1] >= INF)

        cut = filters.cut(logits, outside, problem.filters)
        if problem.built_in is not None:
            cut = cut._replace(certain=cut.certain & ~problem.built_in.any_on())
        weights = filters.weigh(logits, cut.peak, problem.filters) * (logits >= cut.lowest).float()
        draw = noise.exponential(noise.random_bits(problem.round_table, problem.keys, ids))
        tokens, peak = filters.race(weights, ids, draw, problem.filters), cut.peak
        pending = None
        if self.has_dense_path:
            pending = active & ~(cut.certain | broken)
            tokens, peak = self._resolve(problem, pending, tokens, peak, lanes)

        status = self._status(active, broken, peak, pending)
        drawn = status == Status.OK.value
        tokens = torch.where(drawn, tokens, -1)

        best_ids, best_raw = best_ids[..., :TOP_LOGPROBS].int(), best_raw[..., :TOP_LOGPROBS]
        if (spare := TOP_LOGPROBS - self.num_valid) > 0:
            best_ids, best_raw = pad(best_ids, (0, spare), value=-1), pad(best_raw, (0, spare), value=-INF)
        logprobs = partial(_logprobs, raw, tokens, best_raw, wanted)
        if self.branches:
            of_token, of_best = branch(anywhere(wanted), logprobs, lambda: _zeros(tokens[..., 0], best_ids))
        else:
            of_token, of_best = logprobs()
        outputs = {
            "tokens": tokens[..., 0],
            "status": status[..., 0],
            "token_logprobs": of_token,
            "top_ids": best_ids,
            "top_logprobs": of_best,
        }
        if self.return_probs:
            probs = torch.where(drawn, distribution(problem, cut), 0.0)
            outputs["probs"] = pad(probs, (0, self.vocab_size - self.num_valid))
        return outputs

    def _adjust_shortlist(
        self, problem: dense.Problem, raw: Tensor, ids: Tensor, generated: Tensor, lazy: bool
    ) -> Tensors:
        """The raw shortlist after masks, biases and penalties, and the most that any other token can reach."""
        by = problem.penalties
        biases = partial(penalties.bias_and_mask, ids, problem.masks, by)
        # Never lazy in the portable graph: OpenVINO 2026.5 loses this branch's results whenever the batch grows.
        bias, lift = branch(problem.biased, biases, lambda: _zeros(ids, generated)) if lazy else biases()
        logits = penalties.penalise(raw + bias, penalties.with_drafts(problem.history.at(ids), ids, by), by)
        outside = penalties.ceiling(raw[..., -1:] + lift, generated, by)
        if self.num_valid <= SHORTLIST:
            outside = torch.full_like(outside, -INF)
        return logits, ids.int(), outside


def _logprobs(raw: Tensor, tokens: Tensor, best: Tensor, wanted: Tensor) -> Tensors:
    peak, wanted = best[..., :1], wanted & (tokens >= 0)
    normaliser = (raw - peak).exp().sum(-1, keepdim=True).log() + peak  # ReduceLogSumExp is five times slower
    of_token = raw.gather(-1, tokens.clamp(min=0).long()) - normaliser
    return torch.where(wanted, of_token, 0.0)[..., 0], torch.where(wanted, best - normaliser, 0.0)


def _zeros(*shaped: Tensor) -> Tensors:
    return tuple(torch.zeros_like(like, dtype=torch.float32) for like in shaped)


def _accept(outputs: dict[str, Tensor], drafts: Tensor, is_draft: Tensor) -> None:
    """Keep drafts while they equal the tokens drawn, and blank every position after the first that does not."""
    differs = (~(is_draft & (outputs["tokens"] == drafts))).float()
    misses = differs.cumsum(1)
    reached = misses - differs < 0.5
    outputs["tokens"] = torch.where(reached, outputs["tokens"], -1)
    outputs["status"] = torch.where(reached, outputs["status"], Status.IDLE.value)
    outputs["num_accepted"] = (misses < 0.5).float().sum(1, keepdim=True).int()
