"""What a chat's reply may hold besides text."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass

from qsample.bundle.reply_formats import ReasoningFormat, ToolFormat
from qsample.text.tool_history import GENERIC
from qsample.text.tools import ToolChoice


@dataclass(frozen=True)
class Turn:
    tools: ToolChoice | None = None
    tool_format: ToolFormat = GENERIC
    reasoning: ReasoningFormat | None = None
    is_reasoning: bool = False  # whether the prompt ends inside the reasoning
    continues: bool = False  # whether the reply continues a message that the prompt began

    def markers(self, special: Mapping[str, int]) -> dict[str, int]:
        """Return the special tokens in this turn's tool and reasoning formats. The generic format has none."""
        own = self.tool_format if self.tools and self.tool_format is not GENERIC else None
        text = " ".join(str(field) for form in (own, self.reasoning) if form for field in astuple(form))
        return {name: token for name, token in special.items() if name in text}


class ChatPrompt(list[int]):
    """A conversation's token ids, with the `Turn` that says how to constrain and parse its reply."""

    def __init__(self, ids: list[int], turn: Turn | None = None, conversation: Sequence[bytes] = ()) -> None:
        super().__init__(ids)
        self.turn = turn or Turn()
        self.conversation = conversation  # for each message, a digest of it and of all that comes before it
