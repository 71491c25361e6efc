"""What an anonymous caller may reuse of another's cache: only what it has shown that it knows in full.

Reuse shows in a count and in the time to the first token. If any shared beginning were reused, a caller could guess
another's prompt a token at a time. So a prompt is reused whole or not at all, and so is the output after it.
"""

from array import array
from collections.abc import Iterator, Sequence
from hmac import compare_digest

from qsample.runtime.request import Request


class WholePrompts:
    def __init__(self) -> None:
        self._held: dict[int, tuple[Request, bytes]] = {}  # by slot: an anonymous request, and its prompt

    def hold(self, slot: int, request: Request | None) -> None:
        self._held.pop(slot, None)
        if request is not None and request.caller.is_anonymous:
            self._held[slot] = request, _packed(request.tokens[: request.prompt_length])

    def known_to(self, request: Request) -> Iterator[tuple[int, int]]:
        """Each slot whose whole prompt or conversation is in `request`, and how many of its tokens may be reused."""
        if not request.caller.is_anonymous:
            return
        tokens = memoryview(_packed(request.tokens))

        def begins_with(start: bytes) -> bool:
            return compare_digest(tokens[: len(start)], start)

        for slot, (holder, prompt) in self._held.items():
            if holder.images.first_difference(request.images, holder.prompt_length) < holder.prompt_length:
                continue
            if begins_with(prompt):
                has_output = holder.finish_reason and begins_with(_packed(holder.tokens[: holder.fed]))
                yield slot, holder.fed if has_output else holder.prompt_length
            elif holder.conversation and holder.conversation[-1] in request.conversation:
                yield slot, holder.prompt_length  # a template may write the same messages differently in the next turn


def _packed(tokens: Sequence[int]) -> bytes:
    return array("i", tokens).tobytes()
