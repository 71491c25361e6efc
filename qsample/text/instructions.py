"""Join a conversation's system and developer messages, as far as its chat template needs that to show them all."""

from itertools import takewhile

from qsample.text.conventions import SystemSupport
from qsample.text.messages import Message, text_of

_ROLES = ("system", "developer")


def has_several(messages: list[Message]) -> bool:
    """Whether there are instructions besides a system message at the start, which is all that some templates take."""
    return messages[0]["role"] == "developer" or any(message["role"] in _ROLES for message in messages[1:])


def for_system_support(messages: list[Message], support: SystemSupport) -> list[Message]:
    if not support.first:
        return messages
    leading = len(list(takewhile(lambda message: message["role"] in _ROLES, messages)))
    if not (support.developer and support.several and support.later):
        messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
    moved = [at for at, each in enumerate(messages) if each["role"] in _ROLES and at >= leading and not support.later]
    if not moved and (support.several or leading < 2):
        return messages
    joined = [*range(leading), *moved]
    first = {"role": "system", "content": "\n\n".join(text_of(messages[at]) for at in joined)}
    return [first, *(each for at, each in enumerate(messages) if at >= leading and at not in moved)]
