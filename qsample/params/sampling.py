"""Every sampling parameter, declared once. Its check, flag, ports and other names all come from here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from qsample.errors import ParameterError
from qsample.limits import MAX_LIST, MAX_POSITION, MAX_REPEAT, MAX_VOCAB, TOP_LOGPROBS
from qsample.params import kinds
from qsample.params.declaration import Input, Parameter
from qsample.params.kinds import Kind, integer, number, token_ids

MAX_SAMPLES = 4096
MAX_BEAMS = 16
STOP_AXIS = "num_stop_tokens"
BIAS_AXIS = "num_biases"
VOCAB_AXIS = "vocab_size"
_MASKS = ("token_masks", "mask_index")


def _filter(kind: Kind, help: str, neutral: float, input_doc: str, **facts: Any) -> Any:
    """A parameter that reshapes the distribution, through one input of the graph. A checkpoint may set its default."""
    inputs = (Input("int32" if kind.flag_type is int else "float32", input_doc),)
    parameter = Parameter(kind, help, neutral=neutral, inputs=inputs, from_checkpoint=True, with_beams=False, **facts)
    return parameter.as_field()


def _built_in(processor: str, kind: Kind, help: str, neutral: float, input_doc: str) -> Any:
    """A parameter of a built-in processor. A checkpoint may set its default."""
    inputs = (Input("int32" if kind.flag_type is int else "float32", input_doc),)
    facts: dict[str, Any] = {"from_checkpoint": True, "with_beams": False, "processor": processor}
    return Parameter(kind, help, neutral=neutral, inputs=inputs, **facts).as_field()


def _grammar(kind: Kind, help: str) -> Any:
    return Parameter(kind, help, shared_inputs=_MASKS, with_beams=False, needs_llm=True, is_grammar=True).as_field()


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to sample one request. A field left as None takes the checkpoint's default, or else is neutral."""

    temperature: float | None = _filter(
        number(0, 1e30), "0 is greedy.", neutral=1.0, input_doc="0 is greedy.", beam_value=0
    )
    top_k: int | None = _filter(
        integer(-1),
        "Keep the k likeliest tokens. 0 is off.",
        neutral=0,
        input_doc="0, -1 or at least the vocabulary size is off. 1 is greedy.",
        also_neutral=(-1,),
    )
    top_p: float | None = _filter(
        number(0, 1),
        "Keep the likeliest tokens that hold this much probability.",
        neutral=1.0,
        input_doc="0 is greedy.",
    )
    min_p: float | None = _filter(
        number(0, 1),
        "Keep tokens at least this likely, relative to the likeliest.",
        neutral=0.0,
        input_doc="Relative to the most likely token.",
    )
    repetition_penalty: float | None = _filter(
        number(1e-6, 1e6),
        "Above 1 discourages tokens of the prompt and the output.",
        neutral=1.0,
        input_doc="Applies to prompt and output tokens.",
    )
    presence_penalty: float | None = _filter(
        number(-1e6, 1e6),
        "Subtracted once from each token already generated.",
        neutral=0.0,
        input_doc="Applies to output tokens, once.",
    )
    frequency_penalty: float | None = _filter(
        number(-1e6, 1e6),
        "Subtracted for each time a token was generated.",
        neutral=0.0,
        input_doc="Applies to output tokens, for each occurrence.",
    )
    repeat_last_n: int | None = _built_in(
        "repeat_last_n",
        integer(-1, MAX_POSITION),
        "The three penalties see only this many of the latest tokens. -1 is no window.",
        neutral=-1,
        input_doc="How many of the latest tokens the penalties see. -1 is off.",
    )
    dry_multiplier: float | None = _built_in(
        "dry",
        number(0, 1e6),
        "DRY: subtracted from a token that would extend a repeated run. 0 is off.",
        neutral=0.0,
        input_doc="0 is off.",
    )
    dry_base: float | None = _built_in(
        "dry",
        number(0, 1e6),
        "DRY: the penalty grows by this factor with each token of the run.  [default: 1.75]",
        neutral=1.75,
        input_doc="Below 1 is off.",
    )
    dry_allowed_length: int | None = _built_in(
        "dry",
        integer(0, MAX_REPEAT),
        "DRY: the shortest repeated run that is penalised.  [default: 2]",
        neutral=2,
        input_doc="The shortest repeated run that is penalised.",
    )
    dry_penalty_last_n: int | None = _built_in(
        "dry",
        integer(-1, MAX_POSITION),
        "DRY: search only this many of the latest tokens.  [default: -1, all]",
        neutral=-1,
        input_doc="How many of the latest tokens are searched. -1 is all of `token_state`.",
    )
    dry_sequence_breakers: Sequence[str | Sequence[int]] | None = Parameter(
        kinds.BREAKERS,
        'DRY: no repeated run reaches back past this text.  [default: a new line, :, " and *]',
        neutral=("\n", ":", '"', "*"),
        inputs=(
            Input("bool", "True for each id that is a sequence breaker by itself.", "dry_breakers", 0, VOCAB_AXIS),
            Input("int32", "The position after the latest sequence breaker of several tokens.", "dry_start", 0),
        ),
        from_checkpoint=True,
        with_beams=False,
        processor="dry",
    ).as_field()
    top_n_sigma: float | None = _built_in(
        "top_n_sigma",
        number(-1, 1e6),
        "Keep the logits within this many standard deviations of the largest. 0 is off.",
        neutral=0.0,
        input_doc="0 or less is off.",
    )
    typical_p: float | None = _built_in(
        "typical_p",
        number(0, 1),
        "Keep the most typical tokens that hold this much probability.",
        neutral=1.0,
        input_doc="1 is off.",
    )
    xtc_probability: float | None = _built_in(
        "xtc",
        number(0, 1),
        "XTC: the chance that a step drops its likeliest tokens. 0 is off.",
        neutral=0.0,
        input_doc="0 is off.",
    )
    xtc_threshold: float | None = _built_in(
        "xtc",
        number(0, 1),
        "XTC: of the tokens at least this likely, only the least likely stays.  [default: 0.1]",
        neutral=0.1,
        input_doc="Above 0.5 is off.",
    )
    extra: Mapping[str, float] | None = Parameter(
        kinds.SETTINGS, "A setting of one of the bundle's processors.", neutral={}, with_beams=False
    ).as_field()
    adapter: str | None = Parameter(
        kinds.NAME, "Generate with this LoRA adapter, of those that the model was opened with.", needs_llm=True
    ).as_field()
    seed: int | None = Parameter(
        integer(-(2**63), 2**64 - 1),
        "[default: a fresh one for each request]",
        inputs=(Input("int32", "The 64-bit seed as eight bytes (0 to 255), lowest first.", neutral=0, width=8),),
    ).as_field()
    max_tokens: int | None = Parameter(
        integer(1), "[default: until the context is full]", transformers_name="max_new_tokens", from_checkpoint=True
    ).as_field()
    min_tokens: int | None = Parameter(
        integer(0, MAX_POSITION),
        "Do not stop before this many tokens.",
        neutral=0,
        inputs=(
            Input("int32", "`stop_token_ids` are forbidden until the output is this long."),
            Input("int32", "Ids that end the request, padded with -1.", "stop_token_ids", -1, STOP_AXIS),
        ),
        transformers_name="min_new_tokens",
        from_checkpoint=True,
    ).as_field()
    thinking_token_budget: int | None = Parameter(
        integer(0, MAX_POSITION),
        "Close the model's reasoning after this many tokens, so that the answer follows.",
        shared_inputs=_MASKS,
        with_beams=False,
        needs_llm=True,
    ).as_field()
    ignore_eos: bool = Parameter(
        kinds.BOOLEAN, "Go on past end-of-sequence tokens.", default=False, neutral=False
    ).as_field()
    stop: str | Sequence[str] | None = Parameter(
        kinds.STOP_STRINGS,
        "Stop before this text.",
        neutral=(),
        transformers_name="stop_strings",
        with_beams=False,
        needs_llm=True,
    ).as_field()
    stop_token_ids: Sequence[int] | None = Parameter(
        token_ids(MAX_LIST // 2),  # the model's EOS ids join them
        "Stop at this id.",
        neutral=(),
        transformers_name="eos_token_id",
    ).as_field()
    logprobs: int | None = Parameter(
        integer(0, TOP_LOGPROBS),
        "Report log-probabilities, with this many alternatives.",
        inputs=(Input("bool", "Compute the three log-probability outputs for this row.", neutral=0),),
    ).as_field()
    logit_bias: Mapping[int, float] | None = Parameter(
        kinds.BIASES,
        "Add to this id's logit.",
        neutral={},
        inputs=(
            Input("int32", "Ids to bias, padded with -1.", "logit_bias_ids", -1, BIAS_AXIS),
            Input("float32", "What to add to each. -inf forbids the token.", "logit_bias_values", 0, BIAS_AXIS),
        ),
        transformers_name="sequence_bias",
        with_beams=False,
    ).as_field()
    n: int = Parameter(
        integer(1, MAX_SAMPLES),
        "Samples for each prompt, each with a seed of its own.",
        default=1,
        neutral=1,
        transformers_name="num_return_sequences",
        needs_llm=True,
    ).as_field()
    json_schema: Mapping[str, Any] | str | None = _grammar(kinds.SCHEMA, "Write JSON that fits this schema.")
    regex: str | None = _grammar(kinds.STRING, "Write text that matches this, whole.")
    choices: Sequence[str] | None = _grammar(kinds.STRINGS, "Write one of these.")
    grammar: str | None = _grammar(kinds.STRING, "Write text that fits this grammar, in Lark or GBNF.")
    bad_words: Sequence[str | Sequence[int]] | None = Parameter(
        kinds.WORDS,
        "Never write this word's tokens.",
        neutral=(),
        shared_inputs=_MASKS,
        transformers_name="bad_words_ids",
        needs_llm=True,
    ).as_field()
    suppress_tokens: Sequence[int] | None = Parameter(
        token_ids(MAX_VOCAB), "Never this id.", neutral=(), shared_inputs=_MASKS, needs_llm=True
    ).as_field()
    no_repeat_ngram_size: int | None = Parameter(
        integer(0, MAX_POSITION),
        "No run of this many tokens may occur twice.",
        neutral=0,
        shared_inputs=_MASKS,
        needs_llm=True,
    ).as_field()
    num_beams: int = Parameter(
        integer(1, MAX_BEAMS),
        "Above 1, beam search in place of sampling.",
        default=1,
        neutral=1,
        shared_inputs=("logprobs",),
        needs_llm=True,
    ).as_field()
    length_penalty: float | None = Parameter(
        number(-10, 10), "Beams score by their length to this power.  [default: 1]", neutral=1.0
    ).as_field()
    prompt_logprobs: int | None = Parameter(
        integer(0, TOP_LOGPROBS),
        "Report the log-probabilities of the prompt's tokens, with this many alternatives.",
        with_beams=False,
        needs_llm=True,
    ).as_field()
    skip_special_tokens: bool = Parameter(
        kinds.BOOLEAN, "Leave special tokens out of the text.  [default: skip]", default=True, neutral=True
    ).as_field()

    def __post_init__(self) -> None:
        for name, parameter in PARAMETERS.items():
            value = getattr(self, name)
            if value is not None or parameter.default is not None:
                object.__setattr__(self, name, parameter.kind.check(name, value))
        _check_lengths(self)
        _check_grammars(self)
        _check_beams(self)


PARAMETERS: dict[str, Parameter] = {field.name: field.metadata[Parameter] for field in fields(SamplingParams)}
GRAMMARS = tuple(name for name, parameter in PARAMETERS.items() if parameter.is_grammar)


def _check_lengths(params: SamplingParams) -> None:
    least, most = params.min_tokens, params.max_tokens
    if least is not None and most is not None and least > most:
        raise ParameterError(f"min_tokens ({least}) must not exceed max_tokens ({most})", field="min_tokens")


def _check_grammars(params: SamplingParams) -> None:
    given = [name for name in GRAMMARS if getattr(params, name) is not None]
    if len(given) > 1:
        raise ParameterError(f"{given[0]} cannot be combined with {given[1]}", field=given[0])
    if given and params.ignore_eos:
        message = f"{given[0]} cannot be combined with ignore_eos: only the end of the text may follow it"
        raise ParameterError(message, field=given[0])


def _check_beams(params: SamplingParams) -> None:
    if params.num_beams == 1:
        if params.length_penalty not in (None, 1):
            raise ParameterError("length_penalty needs num_beams above 1", field="length_penalty")
        return
    if params.n > params.num_beams:
        raise ParameterError(f"n ({params.n}) must not exceed num_beams ({params.num_beams})", field="n")
    for name, parameter in PARAMETERS.items():
        if not parameter.suits_beams(getattr(params, name)):
            message = f"{name} cannot be combined with num_beams: beam search ranks raw log-probabilities"
            raise ParameterError(message, field=name)
