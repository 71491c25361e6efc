"""The choices about a model's cache that are made when it opens, and what each kind of back end can do with them."""

from typing import TYPE_CHECKING, NamedTuple

from qsample.errors import ParameterError
from qsample.options import CACHE_TYPES, OPTIONS
from qsample.params import check_choice, check_int

if TYPE_CHECKING:
    from qsample.bundle import Manifest

MAX_MEBIBYTES = 1 << 30


class Caching(NamedTuple):
    """None leaves a choice to the bundle, or to the machine."""

    max_context: int | None = None
    kv_cache: str | None = None
    kv_cache_memory: float | None = None  # in MiB

    def check(self) -> "Caching":
        if self.max_context is not None:
            OPTIONS["max_context"].read(self.max_context)
        if self.kv_cache is not None:
            check_choice("kv_cache", self.kv_cache, CACHE_TYPES)
        if self.kv_cache_memory is not None:
            check_int("kv_cache_memory", self.kv_cache_memory, 1, MAX_MEBIBYTES)
        return self

    def fitted(self, manifest: "Manifest", is_paged: bool) -> "Caching":
        """These choices with the bundle's defaults filled in. Only a program's cache has a type to choose."""
        program = manifest.program if is_paged else None
        longest = program.longest_context if program else manifest.max_context
        if (self.max_context or 0) > longest:
            advice = "Export it again with that --max-context."
            why = "That is the most that its program can run." if program and program.is_unbounded else advice
            message = f"max_context must be at most {longest} for this bundle, got {self.max_context}. {why}"
            raise ParameterError(message, field="max_context")
        if not program:
            return self._replace(max_context=self.max_context or longest)
        return self._replace(
            max_context=self.max_context or program.context, kv_cache=self.kv_cache or program.kv_cache
        )

    def check_unpaged(self, cache_types: set[str]) -> None:
        """Refuse what a back end cannot do whose caches are a row for each slot, of these types."""
        asked = {"kv_cache": self.kv_cache not in (None, *cache_types), "kv_cache_memory": self.kv_cache_memory}
        for name in (name for name, is_asked in asked.items() if is_asked):
            message = f"{name} needs the native back end, and a bundle that has a program for it"
            raise ParameterError(f"{message}. A text model's default export has one.", field=name)
