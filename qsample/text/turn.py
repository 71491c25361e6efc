"""What a chat's reply may hold besides text."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import TYPE_CHECKING

from qsample.bundle.reply_formats import CallSyntax, ReasoningFormat, ToolFormat
from qsample.text.markup import BLANKS, Atoms, Markers, lead_of
from qsample.text.tool_history import GENERIC
from qsample.text.tools import ToolChoice

if TYPE_CHECKING:
    from qsample.images.picture import Picture


@dataclass(frozen=True)
class Turn:
    tools: ToolChoice | None = None
    tool_format: ToolFormat = GENERIC
    reasoning: ReasoningFormat | None = None
    is_reasoning: bool = False  # whether the prompt ends inside the reasoning
    has_reasoned: bool = False  # whether it ends just after the reasoning, as when thinking is turned off
    continues: bool = False  # whether the reply continues a message that the prompt began
    gap: str = BLANKS  # the characters after the reasoning that are no part of the answer
    is_one_text: bool = False  # whether the reasoning stays in the text

    @property
    def has_headers(self) -> bool:
        """Whether the reply is a series of messages, each with a header."""
        return bool(self.reasoning and self.reasoning.answers)

    @property
    def has_bare_calls(self) -> bool:
        """Whether nothing but its own text tells a call from an answer."""
        return self.tool_format.at_start and not self.has_headers

    def after(self, prompt: str, reasoning: ReasoningFormat | None, begun: str = "") -> "Turn":
        """Return the turn with the reasoning that can follow a prompt. `begun` is the message that it continues."""
        prompt = prompt.rstrip()
        if reasoning is None or prompt.endswith(reasoning.answers):
            return self
        is_open = begun.lstrip().startswith(reasoning.opening) and reasoning.closing not in begun
        if is_open or prompt.endswith(reasoning.opening):
            return replace(self, reasoning=reasoning, is_reasoning=True)
        has_reasoned = not reasoning.answers and prompt.endswith(reasoning.closing)
        return self if begun else replace(self, reasoning=reasoning, has_reasoned=has_reasoned)

    def markers(self, special: Mapping[str, int]) -> dict[str, int]:
        """Return the special tokens in this turn's tool and reasoning formats."""
        parts = list(astuple(self.reasoning)) if self.reasoning else []
        if self.tools:
            parts.append(self.tool_format.optional_prefix)
            for each in self.tool_format.syntaxes:
                parts += [each.before, each.call, each.between, each.after, each.quote]
        text = " ".join(" ".join(part) if isinstance(part, tuple) else part or "" for part in parts)
        return {name: token for name, token in special.items() if name in text}

    def interruptions(self, markers: Markers) -> list[tuple[CallSyntax, Atoms]]:
        """Return how each call that may end the reasoning begins. To mention an opening that is text ends nothing."""
        found = []
        for syntax in self.tool_format.syntaxes if self.tools and not self.tool_format.at_start else ():
            opening = markers.exact(syntax.opening.strip())
            lead = lead_of(first_call(syntax, markers))
            found.append((syntax, opening if opening[0] in markers.tokens else lead))
        return found


def first_call(syntax: CallSyntax, markers: Markers) -> Atoms:
    return markers.elastic(syntax.before + syntax.call, syntax.opening)


class ChatPrompt(list[int]):
    """A conversation's token ids, with its images and the `Turn` that says how to constrain and parse its reply."""

    def __init__(
        self,
        ids: list[int],
        turn: Turn | None = None,
        conversation: Sequence[bytes] = (),
        pictures: Sequence["Picture"] = (),
    ) -> None:
        super().__init__(ids)
        self.turn = turn or Turn()
        self.conversation = conversation  # for each message, a digest of it and of all that comes before it
        self.pictures = pictures

    def with_ids(self, ids: list[int]) -> "ChatPrompt":
        """The prompt with other ids, which need no longer be its conversation's."""
        return ChatPrompt(ids, self.turn, pictures=self.pictures)
