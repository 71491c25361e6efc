"""What the JavaScript package takes from Python's declarations, so that each is declared only once."""

import json
from dataclasses import asdict
from functools import partial
from typing import Any

from qsample import limits
from qsample.bundle import FORMAT_VERSION
from qsample.params import BUILT_IN, PARAMETERS, kinds
from qsample.params.declaration import Parameter
from qsample.sdk.writing import Files
from qsample.store import recipe as recipes
from qsample.text.tokenizer import CHARACTERS_PER_TOKEN

# These take only their neutral value in JavaScript, as the grammars do.
_PYTHON_ONLY = ("adapter", "thinking_token_budget", "n", "num_beams", "length_penalty", "prompt_logprobs")
_NOTICE = "// qsample wrote this file from its own declarations.\n"
_UNBOUNDED = 2**63 - 1
# Each kind's check in requests/checks.js, with its limits.
_CHECKS: dict[kinds.Kind, dict[str, Any]] = {
    kinds.BOOLEAN: {"kind": "boolean"},
    kinds.STOP_STRINGS: {"kind": "words", "most": kinds.MAX_STOP_STRINGS, "longest": kinds.MAX_STRING_LENGTH},
    kinds.WORDS: {"kind": "words", "most": kinds.MAX_WORDS, "longest": kinds.MAX_STRING_LENGTH, "takesIds": True},
    kinds.BREAKERS: {
        "kind": "words",
        "most": kinds.MAX_BREAKERS,
        "longest": kinds.MAX_BREAKER_LENGTH,
        "takesIds": True,
    },
    kinds.BIASES: {"kind": "biases", "most": limits.MAX_LIST, "low": -1e6, "high": 1e6},
    kinds.SETTINGS: {
        "kind": "settings",
        "most": kinds.MAX_SETTINGS,
        "low": -kinds.LARGEST_SETTING,
        "high": kinds.LARGEST_SETTING,
    },
}
_TYPES = {
    "integer": "number",
    "number": "number",
    "seed": "number | bigint",
    "boolean": "boolean",
    "ids": "readonly number[]",
    "words": "string | readonly string[]",
    "biases": "Readonly<Record<number, number>> | ReadonlyMap<number, number>",
    "settings": "Readonly<Record<string, number>> | ReadonlyMap<string, number>",
}


def files() -> Files:
    refused = {name: each.neutral for name, each in PARAMETERS.items() if each.is_grammar or name in _PYTHON_ONLY}
    entries = {name: _entry(name, each) for name, each in PARAMETERS.items() if name not in refused}
    rows = "".join(f"  {name}: {_object(entry)},\n" for name, entry in entries.items())
    tables = {
        "FORMAT_VERSION": FORMAT_VERSION,
        "PYTHON_ONLY": refused,
        "BUILT_IN": {processor: names[0] for processor, names in BUILT_IN.items()},
        "LIMITS": {"words_length": kinds.MAX_WORDS_LENGTH, "characters_per_token": CHARACTERS_PER_TOKEN},
        "REASONING_FORMATS": [asdict(form) for each in recipes.built_in().values() for form in each.reasoning_formats],
    }
    script = f"export const PARAMETERS = {{\n{rows}}};\n"
    script += "".join(f"export const {name} = {json.dumps(value, indent=2)};\n" for name, value in tables.items())
    fields = "".join(map(_declaration, entries.items()))
    types = "/** A parameter that is left out takes the checkpoint's default, or else is neutral. */\n"
    types += f"export interface SamplingParams {{\n{fields}}}\n"
    return {"src/tables.js": (_NOTICE + script).encode(), "parameters.d.ts": (_NOTICE + types).encode()}


def _entry(name: str, parameter: Parameter) -> dict[str, Any]:
    inputs = parameter.named_inputs(name)
    needs = [] if parameter.processor else [*(port.name for port in inputs), *parameter.shared_inputs]
    is_input = any(port.name == name and port.width == 1 for port in inputs)
    return _check(name, parameter.kind) | {"neutral": parameter.neutral, "isInput": is_input, "needs": needs}


def _check(name: str, kind: kinds.Kind) -> dict[str, Any]:
    if kind in _CHECKS:
        return _CHECKS[kind]
    assert isinstance(kind.check, partial)
    bounds = kind.check.keywords
    if kind.is_list:
        return {"kind": "ids", "most": bounds["limit"]}
    check = "seed" if name == "seed" else "number" if kind.flag_type is float else "integer"
    return {"kind": check} | {side: bound for side, bound in bounds.items() if bound != _UNBOUNDED}


def _object(entry: dict[str, Any]) -> str:
    def literal(value: Any) -> str:
        return f"{value}n" if isinstance(value, int) and abs(value) > 2**53 else json.dumps(value)

    return f"{{ {', '.join(f'{key}: {literal(value)}' for key, value in entry.items() if value is not None)} }}"


def _declaration(item: tuple[str, dict[str, Any]]) -> str:
    name, entry = item
    of_values = "readonly (string | readonly number[])[]" if entry.get("takesIds") else _TYPES[entry["kind"]]
    return f"  /** {PARAMETERS[name].help} */\n  {name}?: {of_values} | null;\n"
