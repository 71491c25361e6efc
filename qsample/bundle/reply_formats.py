"""How a model writes tool calls and reasoning. A recipe declares these, and a manifest carries those of a user's."""

from dataclasses import dataclass
from typing import Literal

NAME, ID, ARGUMENTS = "$name", "$id", "$arguments"


@dataclass(frozen=True)
class CallSyntax:
    """One way to write tool calls: `before`, then each `call` with `between` between them, then `after`.

    White space in these is optional, and may be longer. It may also stand around JSON's punctuation.
    """

    call: str  # one call's text, with NAME, ARGUMENTS and perhaps an ID
    opening: str  # how the first call begins: once a model has written this, a call must follow
    before: str = ""
    between: str | None = None  # None if a reply has one call at most
    after: str = ""
    # The arguments are {"city": "Oslo"}, or city="Oslo", or <parameter=city>Oslo</parameter>.
    notation: Literal["json", "python", "xml"] = "json"
    quote: str = ""  # if set, the JSON has bare keys, and a string lies unescaped between two of these

    def __post_init__(self) -> None:
        if (self.call.count(NAME), self.call.count(ARGUMENTS)) != (1, 1):
            raise ValueError(f"a tool format's call must hold {NAME} and {ARGUMENTS}, once each")
        if not self.opening.strip() or not self.lead.startswith(self.opening):
            raise ValueError("a tool format's opening must be how its first call begins")
        if self.notation != "json" and (self.quote or not self.call.partition(ARGUMENTS)[2].strip()):
            raise ValueError(
                f"a tool format in the {self.notation} notation needs text after {ARGUMENTS}, and no quote"
            )

    @property
    def head(self) -> str:
        """What every call begins with, whichever tool it is for."""
        return self.call.partition(NAME)[0].partition(ARGUMENTS)[0].partition(ID)[0]

    @property
    def lead(self) -> str:
        """What the first call begins with."""
        return self.before + self.head


@dataclass(frozen=True)
class ToolFormat(CallSyntax):
    """The syntax that a model was taught, with all else that is particular to its use of tools."""

    variants: tuple[CallSyntax, ...] = ()  # other ways in which the model is known to write calls
    at_start: bool = False  # a call can only begin a reply, which is text unless it goes on to name one of the tools
    optional_prefix: str = ""  # a special token that the model may write before the opening
    short_ids: bool = False  # the template takes only ids of nine letters and digits
    may_be_empty: bool = False  # `before` and `after` with nothing between them mean that no call is needed
    # The rest is for a chat template that shows the model no tools.
    template_has: str = ""  # a built-in format is for the templates that hold this text
    prompt: str = ""  # the system message. $tools is a JSON list, $functions a line for each, and $example a call
    result: str = "$name returned: $result"  # one line of the user's message that gives the results
    after_results: str = (
        "\n\nIf this is enough, answer my question in a plain sentence. If not, call the next function."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.at_start and any(each.call.index(NAME) > each.call.index(ARGUMENTS) for each in self.syntaxes):
            raise ValueError(f"a tool format with at_start must have {NAME} before {ARGUMENTS}")
        if self.prompt and "$tools" not in self.prompt and "$functions" not in self.prompt:
            raise ValueError("a tool format's prompt must hold $tools or $functions")
        if "$result" not in self.result:
            raise ValueError("a tool format's result must hold $result")
        if self.may_be_empty and (self.at_start or not (self.before.startswith(self.opening) and self.after.strip())):
            raise ValueError("may_be_empty needs a before that holds the opening, an after, and no at_start")

    @property
    def syntaxes(self) -> tuple[CallSyntax, ...]:
        return (self, *self.variants)


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    # Some models write a reply as several messages, each with a header as `opening` is, and `closing` between them.
    answers: tuple[str, ...] = ()  # the headers of the answer, the usual one first
    preamble: str = ""  # the header of text that comes before a call

    def __post_init__(self) -> None:
        if not (self.opening.strip() and self.closing.strip()):
            raise ValueError("a reasoning format needs an opening and a closing")
        if not all(map(str.strip, self.answers)) or (self.preamble and not self.answers):
            raise ValueError("a reasoning format's answers cannot be empty, and its preamble needs them")
