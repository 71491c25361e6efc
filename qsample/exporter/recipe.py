"""Recipes: what a checkpoint's config.json cannot say. A file is a family (`model_types`) or an alias (`hub_id`)."""

import tomllib
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Any

from qsample.errors import QsampleError, first_line
from qsample.params import SamplingParams, check_int, unknown_name, updated
from qsample.signature import MAX_POSITION
from qsample.textfile import read_text

DTYPES = ("float32", "float16", "bfloat16")
DEFAULT_NAMES = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "max_tokens",
    "min_tokens",
)


@dataclass(frozen=True)
class Recipe:
    hub_id: str | None = None
    revision: str | None = None
    model_types: list[str] = field(default_factory=list)
    dtype: str | None = None
    unsafe_dtypes: list[str] = field(default_factory=list)
    max_context: int | None = None
    defaults: dict[str, Any] = field(default_factory=dict)  # sampling defaults, over generation_config.json's

    def over(self, base: "Recipe") -> "Recipe":
        return Recipe(**{f.name: getattr(self, f.name) or getattr(base, f.name) for f in fields(self)})


_KINDS = {"hub_id": str, "revision": str, "model_types": list, "dtype": str, "unsafe_dtypes": list, "defaults": dict}


def read(path: Path) -> Recipe:
    try:
        content = tomllib.loads(read_text(path))
        for key, value in content.items():
            if key == "max_context":
                check_int(key, value, 2, MAX_POSITION // 2)
            elif key not in _KINDS:
                raise ValueError(unknown_name(key, [*_KINDS, "max_context"], "key"))
            elif not isinstance(value, _KINDS[key]):
                raise ValueError(f"{key} must be a {_KINDS[key].__name__}, got {value!r}")
        recipe = Recipe(**content)
        for dtype in filter(None, [recipe.dtype, *recipe.unsafe_dtypes]):
            if dtype not in DTYPES:
                raise ValueError(f"a dtype must be one of {', '.join(DTYPES)}, got {dtype!r}")
        for name in recipe.defaults:
            if name not in DEFAULT_NAMES:
                raise ValueError(unknown_name(name, DEFAULT_NAMES, "key in [defaults]"))
        updated(SamplingParams(), recipe.defaults)
    except ValueError as error:
        raise QsampleError(f"{path}: {first_line(error)}") from error
    return recipe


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
