"""Drops the oldest messages of a conversation until its prompt leaves room for a reply."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import Any

from qsample.errors import QsampleError
from qsample.params import SamplingParams
from qsample.text.turn import ChatPrompt

Message = dict[str, Any]
REPLY_SHARE = 4  # a reply with no limit of its own is left a quarter of the context


def longest_prompt(context: int, params: SamplingParams) -> int:
    reply_room = min(params.max_tokens or context // REPLY_SHARE, context // 2)
    return context - max(reply_room, params.min_tokens or 1)


def fitting(messages: list[Message], encode: Callable[[list[Message]], ChatPrompt], longest: int) -> ChatPrompt:
    """Encode as much of the conversation as fits in `longest` tokens, or else as little as may be kept.

    Whole turns go first, since many templates must begin with the user. Then go the oldest calls of the last turn,
    with their results. System messages stay, and so do the user's last message and the last calls.
    """
    boundaries = _boundaries(messages)
    turns = [index for index in boundaries if messages[index]["role"] == "user"]
    last_turn = max(turns, default=0)
    replies = [index for index in boundaries if index >= last_turn and messages[index]["role"] == "assistant"]
    cuts = sorted({0, *turns, *replies[1:]})

    @cache
    def from_cut(cut: int) -> ChatPrompt:
        def stays(index: int, role: str) -> bool:
            return index >= cut or role == "system" or (role == "user" and index >= last_turn)

        return encode([message for index, message in enumerate(messages) if stays(index, message["role"])])

    def fits(cut: int) -> bool:
        try:
            return len(from_cut(cut)) <= longest
        except QsampleError as error:
            if error.code != "context_length_exceeded":
                raise
            return False

    return from_cut(0 if fits(0) else cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=fits)])


def _boundaries(messages: list[Message]) -> list[int]:
    """Return the indices of the messages that do not stand between a call and its result."""
    boundaries: list[int] = []
    called_at: dict[str | None, int] = {}
    for index, message in enumerate(messages):
        boundaries.append(index)
        called_at |= {call["id"]: index for call in message.get("tool_calls", ())}
        while boundaries[-1] > called_at.get(message.get("tool_call_id"), index):
            boundaries.pop()
    return boundaries
