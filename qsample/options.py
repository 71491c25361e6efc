"""The export's options. A field of `Options` is the one declaration of an option: from it come the keyword of
`export`, the flag, the check of its value, its place in the manifest, the cache's key and a dataset's identity.
"""

import os
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, NamedTuple

from qsample.errors import ParameterError
from qsample.limits import MAX_POSITION
from qsample.params import BUILT_IN, check_choice, check_int, check_list, unknown_name
from qsample.signature import MAX_CHUNK, MAX_DRAFTS, MAX_TOP_K
from qsample.support import DTYPES, QUANTIZATIONS, SUPPORT

TARGETS = tuple(SUPPORT)
PORTABLE, ONNXRUNTIME = TARGETS[:2]
NATIVE = "native"  # a target that nobody asks for by name: it comes with ONNXRUNTIME
MAX_CONTEXT = MAX_POSITION // 2
MAX_RANKS = 64
CACHE_TYPES = ("float32", "float16", "int8")  # of a program, which are chosen when it opens

# The commands that take options: attach, export-sampler and export. Each also takes the options of those before it.
ATTACH, SAMPLER, MODEL = range(3)


class Declared(NamedTuple):
    help: str
    scope: int = MODEL  # the first of ATTACH, SAMPLER and MODEL that takes the option
    choices: tuple[Any, ...] = ()
    span: tuple[int, int] | None = None  # the least and greatest value, if the option is an integer
    metavar: str | None = None  # the placeholder in --help, if the option is a name or a path
    repeatable: bool = False
    flag: str | None = None  # on the command line, if it is not the keyword's
    stored: bool = True  # whether the manifest records the option
    changes_tokens: bool = False  # if so, a dataset cannot be resumed with another value


def _option(default: Any, help: str, **facts: Any) -> Any:
    return field(default=default, metadata={"declared": Declared(help, **facts)})


@dataclass(frozen=True)
class Options:
    """What an export is asked for. A switch that is on by default has the keyword `no_NAME`."""

    target: tuple[str, ...] = _option(
        (),
        "What to write a graph for. Repeatable.  [default: onnxruntime, and portable if the source is unquantized]",
        scope=SAMPLER,
        choices=TARGETS,
        repeatable=True,
    )
    revision: str | None = _option(None, "A branch, tag or commit of a hub model.", metavar="TEXT", stored=False)
    base: str | None = _option(
        None, "The base of an adapter, in place of the one that it names.", metavar="MODEL", stored=False
    )
    recipe: str | None = _option(None, "A recipe of your own, over the built-in one.", metavar="FILE", stored=False)
    dtype: str | None = _option(
        None,
        "Of the weights and the cache.  [default: what suits the targets, or float32]",
        choices=DTYPES,
        changes_tokens=True,
    )
    quantize: str | None = _option(None, "Store the weights in fewer bits.", choices=QUANTIZATIONS, changes_tokens=True)
    dequantize: bool = _option(False, "Widen a quantized checkpoint's weights to floats.")
    sparsity: str | None = _option(
        None, "Zero two weights of every four. It harms small models.", choices=("2:4",), changes_tokens=True
    )
    calibration: str | None = _option(
        None,
        "Text to fit rounding and pruning to; self has the model write it.  [default: self for int4 and --coarse-head]",
        metavar="FILE|self|none",
        changes_tokens=True,
    )
    coarse_head: bool = _option(
        False, "With --quantize: a 4-bit head, whose best logits are rescored.", changes_tokens=True
    )
    text_only: bool = _option(False, "Leave out the vision tower, and the graphs' inputs for images.")
    max_top_k: int = _option(
        512, "The largest top_k that a request may ask for.", scope=ATTACH, span=(1, MAX_TOP_K), changes_tokens=True
    )
    max_context: int | None = _option(
        None,
        "Most tokens of prompt and output.  [default: the model's own on the native back ends, else at most 2048]",
        span=(2, MAX_CONTEXT),
        changes_tokens=True,
    )
    speculative_tokens: int = _option(0, "Let the graph verify up to this many drafts a step.", span=(0, MAX_DRAFTS))
    return_probs: bool = _option(False, "Also output each token's whole distribution. Slow.", scope=ATTACH)
    control_flow: bool = _option(True, "Write the step with no If or Loop, and a dense graph beside it.", scope=ATTACH)
    opset: int = _option(24, "The ONNX opset.", scope=SAMPLER, choices=(18, 24))
    batch_size: int | None = _option(None, "Make the batch axis static.", scope=SAMPLER, span=(1, 4096))
    prefill_length: int | None = _option(
        None, "Make the sequence axis static, and add a graph for decoding.", scope=SAMPLER, span=(1, MAX_CHUNK)
    )
    processors: tuple[Any, ...] = _option(
        (),
        f"A LogitsProcessor to put in the graph, or one of {', '.join(BUILT_IN)}. Repeatable.",
        scope=ATTACH,
        metavar="FILE.py:NAME|NAME",
        repeatable=True,
        flag="--processor",
        stored=False,  # the manifest's `processing` describes them
    )
    pipeline_parallel: int = _option(1, "Split the layers into this many stages.", span=(1, MAX_RANKS))
    tensor_parallel: int = _option(
        1, "Split each layer's heads and columns into this many shards.", span=(1, MAX_RANKS), changes_tokens=True
    )

    @property
    def ranks(self) -> int:
        """The number of ranks. Rank r is shard `r % tensor_parallel` of stage `r // tensor_parallel`."""
        return self.pipeline_parallel * self.tensor_parallel

    @property
    def targets(self) -> tuple[str, ...]:
        """The targets that were asked for, or else the default ones."""
        is_static = self.batch_size or self.prefill_length
        return self.target or ((PORTABLE,) if is_static else (PORTABLE, ONNXRUNTIME))

    @property
    def has_device_target(self) -> bool:
        """Whether one of the targets has a runtime that the export's check does not use."""
        return any(target not in (PORTABLE, ONNXRUNTIME) for target in self.targets)

    @property
    def keeps_integers(self) -> bool:
        """Whether a quantized checkpoint's own integers can go into the bundle."""
        return not (self.dequantize or self.sparsity) and self.opset >= 21

    @property
    def decode_length(self) -> int:
        """The positions that a step samples. With a static sequence axis, this is the decode graph's length."""
        return self.speculative_tokens + 1


class Option(NamedTuple):
    """One field of `Options`, as a caller sees it."""

    name: str
    keyword: str
    default: Any  # the keyword's default, which for `no_NAME` is the opposite of the field's
    declared: Declared

    @classmethod
    def of(cls, declaration: Field[Any]) -> "Option":
        name, declared = declaration.name, declaration.metadata["declared"]
        if declaration.default is True:
            return cls(name, f"no_{name}", False, declared)
        return cls(name, name, declaration.default, declared)

    @property
    def flag(self) -> str:
        return self.declared.flag or f"--{self.keyword.replace('_', '-')}"

    def read(self, value: Any) -> Any:
        """The field's value for this value of the keyword."""
        keyword, declared = self.keyword, self.declared
        if isinstance(self.default, bool):
            return bool(value) == (keyword == self.name)
        if declared.span:
            return check_int(keyword, value, *declared.span)
        if declared.metavar and declared.repeatable:  # the exporter says what each may be
            return tuple(check_list(keyword, value if isinstance(value, list | tuple) else [value], 64))
        if declared.metavar:
            if not isinstance(value, str | os.PathLike):
                raise ParameterError(f"{keyword} must be a name or a path, got {value!r:.60}", field=keyword)
            return os.fspath(value)
        values = check_list(keyword, value, 64) if declared.repeatable and not isinstance(value, str) else [value]
        for each in values:
            check_choice(keyword, each, declared.choices)
        chosen = tuple(choice for choice in declared.choices if choice in values)
        return chosen if declared.repeatable else chosen[0]


OPTIONS = {option.keyword: option for option in map(Option.of, fields(Options))}


def options_for(scope: int) -> dict[str, Option]:
    return {keyword: option for keyword, option in OPTIONS.items() if option.declared.scope <= scope}


def read_options(keywords: Mapping[str, Any], scope: int = MODEL) -> Options:
    """The options that `export`'s keywords give, each checked on its own. None leaves one at its default."""
    known, values = options_for(scope), {}
    for keyword, value in keywords.items():
        if keyword not in known:
            raise TypeError(unknown_name(keyword, known, "export option"))
        if value is not None:
            values[known[keyword].name] = known[keyword].read(value)
    return Options(**values)


def stored(options: Options) -> dict[str, Any]:
    return {option.name: getattr(options, option.name) for option in OPTIONS.values() if option.declared.stored}


def identity(options: Options) -> dict[str, Any]:
    """The options that decide which tokens a bundle draws."""
    return {each.name: getattr(options, each.name) for each in OPTIONS.values() if each.declared.changes_tokens}


def check_combination(options: Options) -> None:
    """Refuse options that contradict each other whatever the target."""

    def refuse(keyword: str, reason: str) -> ParameterError:
        return ParameterError(f"{keyword} {reason}", field=keyword)

    if options.return_probs and not options.control_flow:
        raise refuse("return_probs", "needs a Loop, so it cannot be combined with no_control_flow")
    if options.quantize and options.opset < 21:
        raise refuse("quantize", f"needs opset 24: the DequantizeLinear of opset {options.opset} has no blocks")
    if options.prefill_length and options.speculative_tokens >= options.prefill_length:
        raise refuse("speculative_tokens", f"must be less than prefill_length, {options.prefill_length}")
    is_rounded = options.quantize in ("int8", "int4")
    if options.calibration not in (None, "none") and not (is_rounded or options.sparsity):
        raise refuse("calibration", "applies only with --quantize int8 or int4, or with --sparsity")
    if options.coarse_head and not is_rounded:
        raise refuse("coarse_head", "applies only with --quantize int8 or int4")
    if options.coarse_head and options.tensor_parallel > 1:
        raise refuse("coarse_head", "rotates whole matrices, so it cannot be combined with tensor_parallel")
    if options.ranks > MAX_RANKS:
        raise refuse("tensor_parallel", f"times pipeline_parallel must be at most {MAX_RANKS}, got {options.ranks}")
