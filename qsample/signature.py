"""Every input and output of the graph. The exporter, the runtime, the manifest and the docs all come from here.

Axes in comments: B slots, S tokens fed, T positions sampled, V vocabulary, K shortlist, C cache length.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, StrEnum
from itertools import count
from typing import Any, NamedTuple

from qsample.limits import TOP_LOGPROBS
from qsample.params import BIAS_AXIS, PORTS, STOP_AXIS

BATCH = "batch_size"
SEQUENCE = "sequence_length"
POSITIONS = "sampled_positions"
BIASES = BIAS_AXIS
STOPS = STOP_AXIS
MASKS = "num_masks"

STEP_STATUS = "step_status"  # the input by which a dense graph learns which rows are PENDING
TARGET_IDS = "target_ids"  # the input of a scoring graph that is not one of the step's tensors
FEATURES, NO_SPEECH = "features", "no_speech_prob"  # a speech encoder's input, and an output of a speech step
PREVIOUS_HIDDEN = "previous_hidden"  # the input by which a multi-token-prediction head learns the model's state
PIXELS, IMAGE_EMBEDDINGS, IMAGE_REMAINING = "pixels", "image_embeddings", "image_remaining"
BY_TOKEN = (PREVIOUS_HIDDEN, IMAGE_EMBEDDINGS, IMAGE_REMAINING)  # the inputs with a row of floats for each token
STAGE_INPUT, STAGE_OUTPUT = "stage_input", "stage_output"  # the hidden state between two stages of a split model
COLLECTIVE = "DistCollective"  # the operator by which a stage's shards exchange a tensor

MAX_CHUNK = 256  # most tokens a row may bring to one step
MAX_DRAFTS = 32
MAX_TOP_K = 3839  # TensorRT's TopK stops at 3840


class Status(IntEnum):
    OK = 0
    IDLE = 1  # nothing was sampled here: an idle row, an unfinished prompt, a position past a rejected draft
    INVALID_LOGITS = 2  # NaN or +inf
    ALL_MASKED = 3
    TRUNCATED = 4  # only from a truncating bundle of an earlier format: drawn from the top max_top_k alone
    PENDING = 5  # from a step that has a dense graph beside it: that graph has this row's outputs


class Role(StrEnum):
    """What a tensor of retained state holds."""

    HISTORY = "history"  # which tokens the penalties have seen
    CACHE = "cache"  # a layer's keys or values: an entry for each position
    RECURRENT = "recurrent"  # a summary of every position so far
    FIXED = "fixed"  # written when a request starts, and only read after that


@dataclass(frozen=True)
class Port:
    """One tensor of the signature."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    doc: str = ""
    neutral: int | float | None = None
    output: str | None = None  # retained state: the output that becomes this input, unless it is only read
    alias: str | None = None  # "required" or "cpu": where that pair shares one buffer
    role: str | None = None  # retained state: a Role
    time_axis: int | None = None  # a cache's axis that counts positions
    window: int | None = None  # how many of a cache's latest positions are read, if not all
    time_step: int = 1  # the positions at each index of a cache's time axis
    ring: int | None = None  # how many positions a slot can go back, if its cache's time axis wraps round


class Cache(NamedTuple):
    """The shape of one attention layer's key cache, and of its value cache."""

    heads: int
    length: int
    size: int  # the size of a head
    window: int | None = None

    @property
    def tensors(self) -> int:
        return 2


class Recurrent(NamedTuple):
    """The state in which a recurrent layer summarises all the positions so far."""

    name: str
    shape: tuple[int, ...]  # the shape of one slot's state

    @property
    def tensors(self) -> int:
        return 1


class CrossAttentionCache(NamedTuple):
    """The shape of the keys, and of the values, that one layer takes from the encoder."""

    heads: int
    length: int
    size: int

    @property
    def tensors(self) -> int:
        return 2


LayerState = Cache | Recurrent | CrossAttentionCache


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]
    state: tuple[Port, ...]
    outputs: tuple[Port, ...]
    handover: tuple[Port, ...] = ()  # outputs that stay on the device, for the dense graph to read

    @property
    def graph_inputs(self) -> tuple[Port, ...]:
        return self.inputs + self.state

    @property
    def graph_outputs(self) -> tuple[Port, ...]:
        written = tuple(Port(port.output, port.dtype, port.shape) for port in self.state if port.output)
        return self.outputs + self.handover + written

    @property
    def has_hidden_states(self) -> bool:
        return any(port.name == "hidden_states" for port in self.outputs)

    @property
    def token_widths(self) -> dict[str, int]:
        """The width of each input that has a row for each token."""
        return {port.name: int(port.shape[2]) for port in self.inputs if port.name in BY_TOKEN}

    @property
    def is_recurrent(self) -> bool:
        return any(port.role == Role.RECURRENT for port in self.state)

    def in_float32(self) -> "Signature":
        """This signature as a CPU runs a half-precision bundle."""
        inputs = (replace(port, dtype="float32") if "float" in port.dtype else port for port in self.inputs)
        state = (replace(port, dtype="float32") if "float" in port.dtype else port for port in self.state)
        return replace(self, inputs=tuple(inputs), state=tuple(state))

    def with_caches(self, **changes: Any) -> "Signature":
        state = (replace(port, **changes) if port.role == Role.CACHE else port for port in self.state)
        return replace(self, state=tuple(state))

    def fixed(self, sizes: Mapping[str, int]) -> "Signature":
        """This signature with some dynamic axes given a size."""

        def fix(ports: tuple[Port, ...]) -> tuple[Port, ...]:
            return tuple(replace(p, shape=tuple(sizes.get(str(axis), axis) for axis in p.shape)) for p in ports)

        return Signature(fix(self.inputs), fix(self.state), fix(self.outputs), fix(self.handover))


def _per_slot(name: str, dtype: str, neutral: float, doc: str) -> Port:
    return Port(name, dtype, (BATCH, 1), doc, neutral)


def _parameter_ports() -> list[Port]:
    """The sampling parameters' inputs: the seed, then those with one value for each slot, then the lists."""
    ordered = sorted(PORTS.values(), key=lambda port: (isinstance(port.width, str), port.name != "seed"))
    return [Port(port.name, port.dtype, (BATCH, port.width), port.doc, port.neutral) for port in ordered]


def _history(name: str, dtype: str, vocab: int, doc: str) -> Port:
    return Port(name, dtype, (BATCH, vocab), doc, 0, f"{name}_out", "cpu", Role.HISTORY)


def _cache(kind: str, layer: int, dtype: str, cache: Cache) -> Port:
    name, doc = f"{kind}_cache_{layer}", f"A layer's {kind}s: heads, length, head size."
    shape = (BATCH, cache.heads, cache.length, cache.size)
    return Port(name, dtype, shape, doc, 0, f"{name}_out", "required", Role.CACHE, time_axis=2, window=cache.window)


def _recurrent(number: int, state: Recurrent) -> Port:
    name, doc = f"{state.name}_{number}", "What a layer keeps of all the row's tokens so far."
    return Port(name, "float32", (BATCH, *state.shape), doc, 0, f"{name}_out", "cpu", Role.RECURRENT)


def _cross_attention(kind: str, layer: int, dtype: str, shape: CrossAttentionCache) -> Port:
    doc = f"A layer's {kind}s of the audio, from the encoder graph."
    return Port(f"encoder_{kind}_{layer}", dtype, (BATCH, *shape), doc, 0, role=Role.FIXED)


def sampler_signature(vocab: int, *, speculative: bool = False, probs: bool = False) -> Signature:
    """The signature of the sampler alone: logits in, tokens out."""
    sampled = (BATCH, POSITIONS if speculative else 1)
    inputs = [
        Port("logits", "float32", (*sampled, vocab), "The model's output for the positions to sample.", 0),
        Port("input_ids", "int32", (BATCH, SEQUENCE), "The row's new tokens, padded on the right.", 0),
        _per_slot("start_position", "int32", 0, "How many tokens the row was given in earlier steps."),
        _per_slot("num_tokens", "int32", 0, "How many of `input_ids` are real. 0 makes the row idle."),
        _per_slot("prompt_length", "int32", 0, "Tokens before this position are prompt, the rest are output."),
        _per_slot("reset", "bool", 0, "Forget the slot's penalty state first. Set on a request's first step."),
        *_parameter_ports(),
        Port("token_masks", "bool", (MASKS, vocab), "A table of masks, true where a token is allowed.", 1),
        Port("mask_index", "int32", sampled, "The row of `token_masks` for each position, or -1 for none.", -1),
    ]
    state = (
        _history("repetition_state", "bool", vocab, "True for ids in the prompt or the output."),
        _history("presence_state", "bool", vocab, "True for ids in the output."),
        _history("frequency_state", "int32", vocab, "How often each id is in the output."),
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


def scorer_signature(vocab: int) -> Signature:
    each, best = (BATCH, SEQUENCE), (BATCH, SEQUENCE, TOP_LOGPROBS)
    inputs = (
        Port("logits", "float32", (*each, vocab), "The model's output after each of `input_ids`.", 0),
        Port(TARGET_IDS, "int32", each, "The token that follows each of the step's `input_ids`.", 0),
    )
    outputs = (
        Port("target_logprobs", "float32", each, "Its log-probability."),
        Port("scored_ids", "int32", best, "The likeliest ids in its place, best first."),
        Port("scored_logprobs", "float32", best, "Their log-probabilities."),
    )
    return Signature(inputs, (), outputs)


def with_hidden_states(model: Signature, width: int, *, as_input: bool) -> Signature:
    """Add the hidden states that a multi-token-prediction head needs. The head also takes them, `as_input`."""
    shape = (BATCH, SEQUENCE, width)
    given = Port(PREVIOUS_HIDDEN, "float32", shape, "The hidden state that predicted each of `input_ids`.", 0)
    made = Port("hidden_states", "float32", shape, "The last hidden state at each of `input_ids`.")
    return Signature((*model.inputs, *[given] * as_input), model.state, (*model.outputs, made))


def with_images(model: Signature, width: int) -> Signature:
    remaining = "For a token of an image's tile, how many are left of that tile, itself included. 0 for text."
    inputs = (
        Port(IMAGE_EMBEDDINGS, "float32", (BATCH, SEQUENCE, width), "The encoder's output for an image's tokens.", 0),
        Port(IMAGE_REMAINING, "float32", (BATCH, SEQUENCE, 1), remaining, 0),
    )
    return replace(model, inputs=(*model.inputs, *inputs))


def vision_signature(edge: int, tokens: int, width: int) -> Signature:
    """The signature of the graph that encodes one tile of an image."""
    given = Port(PIXELS, "uint8", (1, edge, edge, 3), "A tile in RGB, row by row.", 0)
    made = Port(IMAGE_EMBEDDINGS, "float32", (1, tokens, width), "What takes the place of its tokens' embeddings.")
    return Signature((given,), (), (made,))


def stage_signature(model: Signature, kept: Container[str], width: int) -> Signature:
    """The signature of one pipeline stage of `model`. `kept` names the inputs and outputs that its graph has."""
    shape = (BATCH, SEQUENCE, width)
    inputs = (*model.inputs, Port(STAGE_INPUT, "float32", shape, "The `stage_output` of the stage before.", 0))
    outputs = (*model.outputs, Port(STAGE_OUTPUT, "float32", shape, "The hidden state after the stage's layers."))
    return Signature(*(tuple(port for port in ports if port.name in kept) for ports in (inputs, model.state, outputs)))


def with_speech_rules(model: Signature) -> Signature:
    inputs = (
        _per_slot("task", "int32", -1, "The task's token. -1 switches all the rules off."),
        _per_slot("language", "int32", -1, "The language's token, or -1 to detect it."),
        _per_slot("timestamps", "bool", 0, "Whether the output has timestamps."),
    )
    state = _recurrent(0, Recurrent("timestamp_state", (2,)))
    output = Port(NO_SPEECH, "float32", (BATCH, 1), "In the step that ends a prompt: the chance that nothing is said.")
    return Signature((*model.inputs, *inputs), (*model.state, state), (*model.outputs, output))


def encoder_signature(step: Signature, features: tuple[int, int]) -> Signature:
    """The signature of the encoder graph, which fills one slot's fixed state for this step."""
    given = Port(FEATURES, "float32", (1, *features), "A window's log-mel spectrogram.", 0)
    fixed = (port for port in step.state if port.role == Role.FIXED)
    return Signature((given,), (), tuple(Port(port.name, port.dtype, (1, *port.shape[1:])) for port in fixed))


def model_signature(sampler: Signature, states: Sequence[LayerState], dtype: str) -> Signature:
    """The signature of a model with these layers, followed by `sampler`. Each kind of state is numbered from 0."""
    ports: list[Port] = []
    numbers: defaultdict[str, Iterator[int]] = defaultdict(count)
    for state in states:
        if isinstance(state, Cache):
            ports += [_cache(kind, next(numbers[kind]), dtype, state) for kind in ("key", "value")]
        elif isinstance(state, CrossAttentionCache):
            layer = next(numbers["encoder"])
            ports += [_cross_attention(kind, layer, dtype, state) for kind in ("key", "value")]
        else:
            ports.append(_recurrent(next(numbers[state.name]), state))
    inputs = tuple(port for port in sampler.inputs if port.name != "logits")
    return Signature(inputs, (*sampler.state, *ports), sampler.outputs)
