"""The sampling parameters and the limits as tables for the C library, so that each is declared only once."""

from functools import partial

from qsample import kernels, limits
from qsample.params import BUILT_IN_PORTS, PARAMETERS, VOCAB_AXIS, kinds
from qsample.params.declaration import Input, Parameter
from qsample.sdk.writing import Files
from qsample.signature import MAX_CHUNK
from qsample.text.tokenizer import CHARACTERS_PER_TOKEN

# These take only their neutral value in C, as the grammars do.
ONLY_IN_PYTHON = ("adapter", "n", "num_beams", "length_penalty", "prompt_logprobs")
_NOTICE = "/* qsample wrote this file from its own declarations. */\n#pragma once\n\n"
_KINDS = {
    kinds.BOOLEAN: "A_BOOLEAN",
    kinds.STOP_STRINGS: "STOP_STRINGS",
    kinds.WORDS: "WORDS",
    kinds.BREAKERS: "BREAKERS",
    kinds.BIASES: "BIASES",
    kinds.SETTINGS: "SETTINGS",
}
_ROW_TYPES = {"float32": "FLOAT_ROWS", "int32": "INT_ROWS", "bool": "BOOL_ROWS"}
_LIMITS = {
    "MAX_VOCAB": limits.MAX_VOCAB,
    "MAX_POSITION": limits.MAX_POSITION,
    "MAX_CHUNK": MAX_CHUNK,
    "TOP_LOGPROBS": limits.TOP_LOGPROBS,
    "CHARACTERS_PER_TOKEN": CHARACTERS_PER_TOKEN,
    "MAX_LIST": limits.MAX_LIST,
    "MAX_REPEAT": limits.MAX_REPEAT,
    "MAX_CHARACTERS": limits.MAX_CHARACTERS,
    **{name: value for name, value in vars(kinds).items() if name.startswith("MAX_") and not hasattr(limits, name)},
}


def files() -> Files:
    parameters = [_parameter(name, each) for name, each in PARAMETERS.items()]
    inputs = [_column(port) for ports in BUILT_IN_PORTS.values() for port in ports.values()]
    constants = "".join(f"enum {{ {name} = {value} }};\n" for name, value in _LIMITS.items())
    texts = {
        "limits.h": f'{constants}#define KERNELS_VERSION "{kernels.VERSION}"\n',
        "parameters.h": _table("engine/parameters.h", "Parameter PARAMETERS", parameters),
        "built_in_inputs.h": _table("backends/rows.h", "Column BUILT_IN_INPUTS", inputs),
    }
    return {f"src/generated/{name}": (_NOTICE + text).encode() for name, text in texts.items()}


def _table(header: str, declared: str, entries: list[str]) -> str:
    rows = "".join(f"    {entry},\n" for entry in entries)
    return f'#include <math.h>\n\n#include "{header}"\n\nstatic const {declared}[] = {{\n{rows}}};\n'


def _parameter(name: str, parameter: Parameter) -> str:
    kind, check = parameter.kind, parameter.kind.check
    bounds = check.keywords if isinstance(check, partial) else {}
    if parameter.is_grammar or name in ONLY_IN_PYTHON:
        of_c = "ONLY_IN_PYTHON"
    elif kind in _KINDS:
        of_c = _KINDS[kind]
    else:
        of_c = "A_NUMBER" if kind.flag_type is float else "TOKEN_IDS" if kind.is_list else "AN_INTEGER"
    least, most = float(bounds.get("low", 0)), float(bounds.get("high", bounds.get("limit", 0)))
    neutral = float(parameter.neutral) if isinstance(parameter.neutral, int | float) else "NAN"
    processor = f'"{parameter.processor}"' if parameter.processor else "NULL"
    return f'{{"{name}", {of_c}, {least}, {most}, {neutral}, {int(parameter.default is None)}, {processor}}}'


def _column(port: Input) -> str:
    """A width of 0 stands for the vocabulary's."""
    return f'{{"{port.name}", {_ROW_TYPES[port.dtype]}, {port.neutral}, {int(port.width != VOCAB_AXIS)}, 0, NULL}}'
