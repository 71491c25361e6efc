"""Every input and output of the graph. The exporter, the runtime, the manifest and the docs all come from here.

Axes in comments: B slots, S tokens fed, T positions sampled, V vocabulary, K shortlist, C cache length.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

BATCH = "batch_size"
SEQUENCE = "sequence_length"
POSITIONS = "sampled_positions"
BIASES = "num_biases"
STOPS = "num_stop_tokens"
MASKS = "num_masks"

HISTORY = ("repetition_state", "presence_state", "frequency_state")  # the first of the retained state

TOP_LOGPROBS = 20
MAX_CHUNK = 256  # most tokens a row may bring to one step
MAX_LIST = 1024  # most entries in logit_bias, and in stop_token_ids
MAX_DRAFTS = 32
MAX_TOP_K = 3839  # TensorRT's TopK stops at 3840
MAX_VOCAB = 1 << 22
MAX_POSITION = 1 << 24  # integers above this are inexact on OpenVINO


class Status(IntEnum):
    OK = 0
    IDLE = 1  # nothing was sampled here: an idle row, an unfinished prompt, a position past a rejected draft
    INVALID_LOGITS = 2  # NaN or +inf
    ALL_MASKED = 3
    TRUNCATED = 4  # without control flow only: a token was drawn, but from the top max_top_k alone


@dataclass(frozen=True)
class Port:
    """One tensor of the signature."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    doc: str = ""
    neutral: float | None = None
    output: str | None = None  # retained state: the output that becomes this input at the next step
    alias: str | None = None  # "required" or "cpu": where that pair shares one buffer


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]
    state: tuple[Port, ...]
    outputs: tuple[Port, ...]

    @property
    def graph_inputs(self) -> tuple[Port, ...]:
        return self.inputs + self.state

    @property
    def graph_outputs(self) -> tuple[Port, ...]:
        return self.outputs + tuple(Port(str(port.output), port.dtype, port.shape) for port in self.state)

    @property
    def has_hidden_states(self) -> bool:
        return any(port.name == "hidden_states" for port in self.outputs)

    def in_float32(self) -> "Signature":
        """This signature with float32 caches, as a CPU runs a half-precision bundle."""
        return replace(self, state=tuple(replace(p, dtype="float32") if "float" in p.dtype else p for p in self.state))

    def fixed(self, sizes: dict[str, int]) -> "Signature":
        """This signature with some dynamic axes given a size."""

        def fix(ports: tuple[Port, ...]) -> tuple[Port, ...]:
            return tuple(replace(p, shape=tuple(sizes.get(str(axis), axis) for axis in p.shape)) for p in ports)

        return Signature(fix(self.inputs), fix(self.state), fix(self.outputs))


def _per_slot(name: str, dtype: str, neutral: float, doc: str) -> Port:
    return Port(name, dtype, (BATCH, 1), doc, neutral)


def _retained(name: str, dtype: str, shape: tuple[int, ...], alias: str, doc: str) -> Port:
    return Port(name, dtype, (BATCH, *shape), doc, 0, f"{name}_out", alias)


def sampler_signature(vocab: int, *, speculative: bool = False, probs: bool = False) -> Signature:
    """The sampler alone: logits in, tokens out."""
    sampled = (BATCH, POSITIONS if speculative else 1)
    inputs = [
        Port("logits", "float32", (*sampled, vocab), "The model's output for the positions to sample.", 0),
        Port("input_ids", "int32", (BATCH, SEQUENCE), "The row's new tokens, padded on the right.", 0),
        _per_slot("start_position", "int32", 0, "How many tokens the row was given in earlier steps."),
        _per_slot("num_tokens", "int32", 0, "How many of `input_ids` are real. 0 makes the row idle."),
        _per_slot("prompt_length", "int32", 0, "Tokens before this position are prompt, the rest are output."),
        _per_slot("reset", "bool", 0, "Forget the slot's penalty state first. Set on a request's first step."),
        Port("seed", "int32", (BATCH, 8), "The 64-bit seed as eight bytes (0 to 255), lowest first.", 0),
        _per_slot("temperature", "float32", 1, "0 is greedy."),
        _per_slot("top_k", "int32", 0, "0, -1 or at least the vocabulary size is off. 1 is greedy."),
        _per_slot("top_p", "float32", 1, "0 is greedy."),
        _per_slot("min_p", "float32", 0, "Relative to the most likely token."),
        _per_slot("repetition_penalty", "float32", 1, "Applies to prompt and output tokens."),
        _per_slot("presence_penalty", "float32", 0, "Applies to output tokens, once."),
        _per_slot("frequency_penalty", "float32", 0, "Applies to output tokens, for each occurrence."),
        _per_slot("min_tokens", "int32", 0, "`stop_token_ids` are forbidden until the output is this long."),
        _per_slot("logprobs", "bool", 0, "Compute the three log-probability outputs for this row."),
        Port("stop_token_ids", "int32", (BATCH, STOPS), "Ids that end the request, padded with -1.", -1),
        Port("logit_bias_ids", "int32", (BATCH, BIASES), "Ids to bias, padded with -1.", -1),
        Port("logit_bias_values", "float32", (BATCH, BIASES), "What to add to each. -inf forbids the token.", 0),
        Port("token_masks", "bool", (MASKS, vocab), "A table of masks, true where a token is allowed.", 1),
        Port("mask_index", "int32", sampled, "The row of `token_masks` for each position, or -1 for none.", -1),
    ]
    state = (
        _retained("repetition_state", "bool", (vocab,), "cpu", "True for ids in the prompt or the output."),
        _retained("presence_state", "bool", (vocab,), "cpu", "True for ids in the output."),
        _retained("frequency_state", "int32", (vocab,), "cpu", "How often each id is in the output."),
    )
    outputs = [
        Port("tokens", "int32", sampled, "The sampled id, or -1 where there is none."),
        Port("status", "int32", sampled, "Why there is or is not a token."),
        Port("token_logprobs", "float32", sampled, "The token's log-probability under the raw logits."),
        Port("top_ids", "int32", (*sampled, TOP_LOGPROBS), "The ids with the largest raw logits, best first."),
        Port("top_logprobs", "float32", (*sampled, TOP_LOGPROBS), "Their log-probabilities."),
    ]
    if speculative:
        inputs.append(_per_slot("num_drafts", "int32", 0, "How many of the row's last real tokens are drafts."))
        outputs.append(Port("num_accepted", "int32", (BATCH, 1), "How many drafts were kept."))
    if probs:
        outputs.append(Port("probs", "float32", (*sampled, vocab), "The distribution that the token was drawn from."))
    return Signature(tuple(inputs), state, tuple(outputs))


def with_hidden_states(model: Signature, width: int, *, as_input: bool) -> Signature:
    """For a model that has a multi-token-prediction head, and (`as_input`) for that head."""
    shape = (BATCH, SEQUENCE, width)
    given = Port("previous_hidden", "float32", shape, "The hidden state that predicted each of `input_ids`.", 0)
    made = Port("hidden_states", "float32", shape, "The last hidden state at each of `input_ids`.")
    return Signature((*model.inputs, *[given] * as_input), model.state, (*model.outputs, made))


def model_signature(sampler: Signature, caches: Sequence[tuple[int, int, int]], dtype: str) -> Signature:
    """A model followed by `sampler`. `caches` gives each layer's (heads, length, head size)."""
    cache_ports = tuple(
        _retained(f"{kind}_cache_{layer}", dtype, shape, "required", f"A layer's {kind}s: heads, length, head size.")
        for layer, shape in enumerate(caches)
        for kind in ("key", "value")
    )
    inputs = tuple(port for port in sampler.inputs if port.name != "logits")
    return Signature(inputs, sampler.state + cache_ports, sampler.outputs)
