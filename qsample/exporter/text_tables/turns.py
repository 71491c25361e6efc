"""A chat template as a table of turns: for each place that a message can have, the text that leads up to its content.

A conversation's prompt is the row of each message but a leading system message, and then a closing row. A row is a
list of parts. Each is a string, {"date": a field of strftime}, or {"content": "own" or "system", "left":, "right":},
where the last two say what is stripped from that side.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from qsample.exporter.text_tables.packing import Json

ROLES = {"s": "system", "u": "user", "a": "assistant"}
STRIPPED = {"nothing": "", "newlines": "\n", "spaces": None}  # as the argument of `str.strip`

Row = list[str | Json]


class Conversation(NamedTuple):
    roles: str  # a letter for each message
    contents: tuple[str, ...]

    def messages(self) -> list[Json]:
        return [{"role": ROLES[role], "content": text} for role, text in zip(self.roles, self.contents, strict=True)]


def places(roles: str) -> Iterator[str]:
    """The keys of a conversation's rows. Each has five characters:

    `s` if the conversation begins with a system message; the previous role, or `^`; the role, or `$` for the closing
    row; `u` if the user has spoken; and `u` if the user speaks again, or else `+` if anyone does. `-` means no.
    """
    system, turns = "s" if roles.startswith("s") else "-", roles.removeprefix("s")
    for at, (previous, role) in enumerate(zip("^" + turns, turns + "$", strict=True)):
        earlier, later = turns[:at], turns[at + 1 :]
        yield system + previous + role + ("u" if "u" in earlier else "-") + ("u" if "u" in later else "-+"[bool(later)])


def stripped(text: str, left: str, right: str) -> str:
    return text.lstrip(STRIPPED[left]).rstrip(STRIPPED[right])


@dataclass
class Turns:
    rows: dict[str, Row] = field(default_factory=dict)
    # For each role, the contents that the template treats specially. "" stands for those that are all white space.
    refused: dict[str, list[str]] = field(default_factory=lambda: {role: [] for role in ROLES})

    def covers(self, roles: str) -> bool:
        return all(place in self.rows for place in places(roles))

    def takes(self, conversation: Conversation) -> bool:
        return self.covers(conversation.roles) and not any(
            each.encode().lower() in text.encode().lower() if each else not text.strip()
            for role, text in zip(*conversation, strict=True)
            for each in self.refused[role]
        )

    def render(self, conversation: Conversation, now: datetime) -> str:
        roles, contents = conversation
        own: Sequence[str] = (*contents[roles.startswith("s") :], "")
        text = []
        for place, content in zip(places(roles), own, strict=True):
            for part in self.rows[place]:
                if isinstance(part, str):
                    text.append(part)
                elif "date" in part:
                    text.append(now.strftime(f"%{part['date']}"))
                else:
                    whole = content if part["content"] == "own" else contents[0]
                    text.append(stripped(whole, part["left"], part["right"]))
        return "".join(text)
