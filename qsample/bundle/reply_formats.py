"""How a model writes tool calls and reasoning. A recipe declares these, and a manifest carries them."""

from dataclasses import dataclass

NAME, ID, ARGUMENTS = "$name", "$id", "$arguments"


@dataclass(frozen=True)
class ToolFormat:
    """How a model writes tool calls: `before`, then each `call` with `between` between them, then `after`."""

    call: str  # one call's text, with NAME, then ARGUMENTS, and perhaps an ID between the two
    opening: str  # how the first call begins: once a model has written this, a call must follow
    before: str = ""
    between: str | None = None  # None if a reply has one call at most
    after: str = ""
    at_start: bool = False  # the opening counts only as a reply's first text
    optional_prefix: str = ""  # a special token that the model may write before the opening
    quote: str = ""  # if set, arguments are not JSON: keys are bare, and a string lies between two of these
    short_ids: bool = False  # the template takes only ids of nine letters and digits

    def __post_init__(self) -> None:
        if not 0 <= self.call.find(NAME) < self.call.find(ARGUMENTS):
            raise ValueError(f"a tool format's call must hold {NAME}, and then {ARGUMENTS}")
        if not self.opening or not (self.before + self.head).startswith(self.opening):
            raise ValueError("a tool format's opening must be how its first call begins")
        if self.quote and not self.tail:
            raise ValueError(f"a tool format with a quote needs text after {ARGUMENTS}")

    @property
    def head(self) -> str:
        return self.call.partition(NAME)[0]

    @property
    def middle(self) -> str:
        return self.call.partition(NAME)[2].partition(ARGUMENTS)[0]

    @property
    def tail(self) -> str:
        return self.call.partition(ARGUMENTS)[2]


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str

    def __post_init__(self) -> None:
        if not (self.opening and self.closing):
            raise ValueError("a reasoning format needs an opening and a closing")
