"""Who made a request. Callers take turns at free slots, and cannot learn each other's prompts from the prefix cache."""

from collections.abc import Hashable
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Caller:
    """One call of the library, or one request to a server, with all its prompts and samples.

    Callers with equal scopes reuse any prefix of each other's. The library's calls all have the scope None.
    An anonymous caller has a scope of its own, and reuses only whole prompts of other anonymous callers.
    """

    scope: Hashable = None
    is_anonymous: bool = False


def remote_caller(cache_salt: str | None, prompt_cache_key: str | None, share_prefixes: bool) -> Caller:
    """The caller of one request to a server. `share_prefixes` means that its callers trust each other."""
    if cache_salt:
        return Caller(("cache_salt", cache_salt))
    if share_prefixes:
        return Caller()
    if prompt_cache_key:
        return Caller(("prompt_cache_key", prompt_cache_key))
    return Caller(object(), is_anonymous=True)
