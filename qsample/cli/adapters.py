"""The option `--adapter`, which loads LoRA adapters, and for `generate` and `chat` also chooses one."""

import os
from collections.abc import Sequence
from dataclasses import replace

import click

from qsample.cli.options import Decorator
from qsample.params import SamplingParams


def _by_name(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    """An adapter that is given no name is called by its path."""
    found: dict[str, str] = {}
    for value in values:
        name, path = value.split("=", 1) if "=" in value and not os.path.isdir(value) else (value, value)
        if not (name and path):
            raise click.BadParameter(f"expected NAME=PATH, as in sql=./sql-lora, got {value!r}")
        if name in found:
            raise click.BadParameter(f"two adapters are called {name!r}")
        found[name] = path
    return found


def option(help: str) -> Decorator:
    return click.option("--adapter", "adapters", metavar="[NAME=]PATH", multiple=True, callback=_by_name, help=help)


def choose(params: Sequence[SamplingParams], adapters: dict[str, str]) -> list[SamplingParams]:
    """If no prompt names an adapter, they all take the one that was given."""
    if not adapters or any(own.adapter for own in params):
        return list(params)
    if len(adapters) > 1:
        raise click.UsageError("give one --adapter, unless the prompts of an --input choose by a column named adapter")
    return [replace(own, adapter=next(iter(adapters))) for own in params]
