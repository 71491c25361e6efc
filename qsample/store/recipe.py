"""Recipes: what a checkpoint's config.json cannot say. A file is a family (`model_types`) or an alias (`hub_id`)."""

import tomllib
from dataclasses import dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from qsample.bundle.manifest import parse
from qsample.bundle.reply_formats import ReasoningFormat, ToolFormat
from qsample.errors import QsampleError, first_line
from qsample.options import OPTIONS
from qsample.params import DEFAULT_NAMES, SamplingParams, unknown_name, updated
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
    ignored_settings: list[str] = field(default_factory=list)  # of the checkpoint's, by transformers' names
    tool_formats: tuple[ToolFormat, ...] = ()
    reasoning_formats: tuple[ReasoningFormat, ...] = ()
    stated: frozenset[str] = field(default=frozenset(), repr=False, compare=False)  # the keys of its file

    def over(self, base: "Recipe") -> "Recipe":
        """What it states counts, even if that is empty."""
        own: dict[str, Any] = {
            f.name: value for f in fields(self) if (value := getattr(self, f.name)) or f.name in self.stated
        }
        own["stated"] = self.stated | base.stated
        return replace(base, **own)


_KINDS = {"hub_id": str, "revision": str, "model_types": list, "dtype": str, "unsafe_dtypes": list, "defaults": dict}
_KINDS |= {"ignored_settings": list}
_FORMATS = {"tool_formats": ToolFormat, "reasoning_formats": ReasoningFormat}


def read(path: Path) -> Recipe:
    try:
        content = tomllib.loads(read_text(path))
        for key, value in content.items():
            if key == "max_context":
                OPTIONS[key].read(value)
            elif key in _FORMATS:
                content[key] = tuple(_format(_FORMATS[key], table, key) for table in parse(list, value, key))
            elif key not in _KINDS:
                raise ValueError(unknown_name(key, [*_KINDS, *_FORMATS, "max_context"], "key"))
            elif not isinstance(value, _KINDS[key]):
                raise ValueError(f"{key} must be a {_KINDS[key].__name__}, got {value!r}")
        recipe = Recipe(**content, stated=frozenset(content))
        for dtype in filter(None, [recipe.dtype, *recipe.unsafe_dtypes]):
            if dtype not in DTYPES:
                raise ValueError(f"a dtype must be one of {', '.join(DTYPES)}, got {dtype!r}")
        for name in recipe.defaults:
            if name not in (known := (*DEFAULT_NAMES, *RULES)):
                raise ValueError(unknown_name(name, known, "key in [defaults]"))
        updated(SamplingParams(), recipe.defaults)
    except ValueError as error:
        raise QsampleError(f"{path}: {first_line(error)}") from error
    return recipe


def _format(kind: type, table: Any, where: str) -> Any:
    known = [each.name for each in fields(kind)]
    for key in parse(dict, table, where).keys() - known:
        raise ValueError(unknown_name(key, known, f"key in [[{where}]]"))
    return parse(kind, table, where)


@cache
def built_in() -> dict[str, Recipe]:
    package = Path(__file__).parents[1]
    # A wheel holds export/ as qsample/recipes; a checkout has it beside the package.
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "export"
    return {path.stem: read(path) for path in sorted(folder.glob("*.toml"))}


def aliases() -> dict[str, Recipe]:
    return {name: recipe for name, recipe in built_in().items() if recipe.hub_id}


def for_family(model_type: str) -> Recipe:
    return next((recipe for recipe in built_in().values() if model_type in recipe.model_types), Recipe())
