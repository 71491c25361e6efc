"""The declaration of a sampling parameter. Each field of `SamplingParams` has one."""

from dataclasses import dataclass, field, replace
from typing import Any

from qsample.params.kinds import Kind


@dataclass(frozen=True)
class Input:
    """A port of the graph that carries a parameter. Its shape is [B, width]."""

    dtype: str
    doc: str
    name: str = ""  # by default the parameter's
    neutral: float | None = None  # by default the parameter's
    width: int | str = 1  # a size, or the name of a dynamic axis


@dataclass(frozen=True)
class Parameter:
    kind: Kind
    help: str  # the help text of the parameter's flag
    default: Any = None  # None leaves it unset
    neutral: Any = None  # the value that changes nothing, if any does
    also_neutral: tuple[Any, ...] = ()
    inputs: tuple[Input, ...] = ()  # the graph's inputs that carry this parameter alone
    shared_inputs: tuple[str, ...] = ()  # other inputs that the parameter needs
    transformers_name: str | None = None  # transformers' name for the parameter, if that differs
    from_checkpoint: bool = False  # whether a checkpoint or a recipe may give it a default
    with_beams: bool = True  # whether beam search takes any value of the parameter
    beam_value: Any = None  # if not, the one value that it takes. None means the neutral value
    needs_llm: bool = False  # a LogitsSampler cannot honour it
    is_grammar: bool = False
    processor: str | None = None  # the built-in processor that it belongs to. Only a graph with that has its inputs

    def is_neutral(self, value: Any) -> bool:
        return value is None or value == self.neutral or value in self.also_neutral

    def suits_beams(self, value: Any) -> bool:
        if self.with_beams or value is None:
            return True
        return self.is_neutral(value) if self.beam_value is None else value == self.beam_value

    def named_inputs(self, name: str) -> list[Input]:
        """The parameter's inputs, with its `name` and neutral value filled in where they have none."""
        return [
            replace(port, name=port.name or name, neutral=self.neutral if port.neutral is None else port.neutral)
            for port in self.inputs
        ]

    def as_field(self) -> Any:
        return field(default=self.default, metadata={Parameter: self})
