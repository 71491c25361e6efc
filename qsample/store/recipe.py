"""Recipes: what a checkpoint's config.json cannot say. A file is a family (`model_types`) or an alias (`hub_id`)."""

import tomllib
from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from qsample.bundle.reply_formats import CallSyntax, ReasoningFormat, ToolFormat
from qsample.errors import QsampleError, first_line
from qsample.options import OPTIONS
from qsample.params import DEFAULT_NAMES, SamplingParams, check_choice, unknown_name, updated
from qsample.params.merging import RULES
from qsample.support import DTYPES
from qsample.textfile import read_text


@dataclass(frozen=True)
class Recipe:
    hub_id: str | None = None
    revision: str | None = None
    model_types: list[str] = field(default_factory=list)
    dtype: str | None = None
    unsafe_dtypes: list[str] = field(default_factory=list)
    max_context: int | None = None
    defaults: dict[str, Any] = field(default_factory=dict)  # sampling defaults, over generation_config.json's
    ignored_settings: list[str] = field(default_factory=list)  # generation settings, by transformers' names
    tool_formats: tuple[ToolFormat, ...] = ()
    reasoning_formats: tuple[ReasoningFormat, ...] = ()
    stated: frozenset[str] = field(default=frozenset(), repr=False, compare=False)  # the keys in the recipe's file

    def over(self, base: "Recipe") -> "Recipe":
        """`base`, overridden by every key that this recipe states, even one whose value is empty."""
        own = {f.name: value for f in fields(self) if (value := getattr(self, f.name)) or f.name in self.stated}
        return replace(replace(base, **own), stated=self.stated | base.stated)


def read(path: Path) -> Recipe:
    try:
        content = tomllib.loads(read_text(path))
        _check_keys(content, _keys(Recipe) - {"stated"}, "key")
        _check_keys(content.get("defaults"), (*DEFAULT_NAMES, *RULES), "key in [defaults]")
        _check_keys(content.get("tool_formats"), _keys(ToolFormat), "key in [[tool_formats]]")
        for form in _tables(content.get("tool_formats")):
            _check_keys(form.get("variants"), _keys(CallSyntax), "key in [[tool_formats.variants]]")
        _check_keys(content.get("reasoning_formats"), _keys(ReasoningFormat), "key in [[reasoning_formats]]")
        recipe = msgspec.convert(content | {"stated": list(content)}, Recipe)
        if recipe.max_context is not None:
            OPTIONS["max_context"].read(recipe.max_context)
        for dtype in filter(None, [recipe.dtype, *recipe.unsafe_dtypes]):
            check_choice("a dtype", dtype, DTYPES)
        updated(SamplingParams(), recipe.defaults)
    except ValueError as error:
        raise QsampleError(f"{path}: {first_line(error)}") from error
    return recipe


def _check_keys(tables: Any, known: Collection[str], what: str) -> None:
    """Refuse an unknown key in a table or an array of tables, and suggest the nearest known one."""
    for table in _tables(tables):
        if unknown := table.keys() - known:
            raise ValueError(unknown_name(min(unknown), known, what))


def _tables(given: Any) -> list[dict[str, Any]]:
    return [each for each in (given if isinstance(given, list) else [given]) if isinstance(each, dict)]


def _keys(kind: Any) -> set[str]:
    return {each.name for each in fields(kind)}


@cache
def built_in() -> dict[str, Recipe]:
    package = Path(__file__).parents[1]
    # A wheel holds export/ as qsample/recipes; a checkout has it beside the package.
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "export"
    return {path.stem: read(path) for path in sorted(folder.glob("*.toml"))}


def aliases() -> dict[str, Recipe]:
    return {name: _for_export(recipe) for name, recipe in built_in().items() if recipe.hub_id}


def for_family(model_type: str) -> Recipe:
    return _for_export(next((each for each in built_in().values() if model_type in each.model_types), Recipe()))


def _for_export(recipe: Recipe) -> Recipe:
    """A built-in recipe without its formats. Those are offered to every model when it runs, so no bundle keeps them."""
    return replace(recipe, tool_formats=(), reasoning_formats=())
