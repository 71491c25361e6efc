"""The flags of the sampling parameters."""

import re
from typing import Any

import click

from qsample.cli.options import Decorator, together
from qsample.params import PARAMETERS, SPEECH_NAMES
from qsample.textfile import read_text


def _biases(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[int, float] | None:
    try:
        return {int(token): float(bias) for token, bias in (pair.split("=") for pair in pairs)} or None
    except ValueError:
        raise click.BadParameter(f"expected ID=BIAS, as in 504=-100, got {' '.join(pairs)!r}") from None


def _settings(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, float] | None:
    try:
        return {name.strip(): float(value) for name, value in (pair.split("=") for pair in pairs)} or None
    except ValueError:
        raise click.BadParameter(f"expected NAME=NUMBER, as in echo_penalty=2, got {' '.join(pairs)!r}") from None


def _breakers(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...] | None:
    return () if values == ("",) else values or None


def _or_none(_context: click.Context, _option: click.Parameter, values: tuple[Any, ...]) -> tuple[Any, ...] | None:
    return values or None


def _schema(_context: click.Context, _option: click.Parameter, value: str | None) -> str | None:
    return value if value is None or value.lstrip().startswith("{") else read_text(value)


def _grammar(_context: click.Context, _option: click.Parameter, value: str | None) -> str | None:
    return value if value is None or re.search(r"::=|:\s|\bstart\s*:", value) else read_text(value)


# Extra click settings for the parameters that are written differently on the command line.
_SPELLINGS: dict[str, dict[str, Any]] = {
    "logit_bias": {"metavar": "ID=BIAS", "callback": _biases},
    "extra": {"metavar": "NAME=NUMBER", "callback": _settings},
    "dry_sequence_breakers": {"callback": _breakers},
    "json_schema": {"metavar": "JSON|FILE", "callback": _schema},
    "grammar": {"metavar": "TEXT|FILE", "callback": _grammar},
}
_BEYOND_ONE_TEXT = ("logprobs", "prompt_logprobs", "n", "num_beams", "length_penalty")
# `dataset` draws one sample for each seed, and has flags of its own for the seed and the length.
_NOT_OF_THE_DISTRIBUTION = ("seed", "max_tokens", *_BEYOND_ONE_TEXT)


def _flag(name: str) -> Decorator:
    parameter = PARAMETERS[name]
    settings: dict[str, Any] = {"help": parameter.help}
    if parameter.kind.flag_type is bool:
        settings["is_flag"] = True
    else:
        settings["type"] = parameter.kind.flag_type
    if parameter.default is not None:
        settings["default"] = parameter.default
    if parameter.kind.is_list:
        settings |= {"multiple": True, "callback": _or_none, "help": f"{parameter.help} Repeatable."}
    settings |= _SPELLINGS.get(name, {})
    short = [f"-{name}"] if len(name) == 1 else []
    flag = name.replace("_", "-")
    return click.option(f"--{flag}/--no-{flag}" if parameter.default is True else f"--{flag}", *short, name, **settings)


FLAGS = [name for name in PARAMETERS if name != "adapter"]  # that one also loads, so adapters.py has it
distribution = together(*(_flag(name) for name in FLAGS if name not in _NOT_OF_THE_DISTRIBUTION))
of_one_text = together(*(_flag(name) for name in FLAGS if name not in _BEYOND_ONE_TEXT))
of_speech = together(*map(_flag, SPEECH_NAMES))
every_parameter = together(*map(_flag, FLAGS))
