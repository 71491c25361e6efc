"""The flags of the export's options."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from qsample.cli.options import Decorator, together
from qsample.options import MODEL, Option, options_for


def export_flags(scope: int = MODEL, prefix: str = "") -> Decorator:
    """Add the export flags to a command, which gets those that were typed as the dictionary `export_options`."""
    options = options_for(scope)

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(command)
        def gathering(**arguments: Any) -> Any:
            source = click.get_current_context().get_parameter_source
            values = {keyword: arguments.pop(keyword) for keyword in options}
            typed = {
                name: value for name, value in values.items() if source(name) == click.core.ParameterSource.COMMANDLINE
            }
            return command(export_options=typed, **arguments)

        return together(*(_flag(option, prefix) for option in options.values()))(gathering)

    return decorate


def _flag(option: Option, prefix: str) -> Decorator:
    declared, name = option.declared, option.flag
    prefix = "" if option.name == "max_context" else prefix  # it also applies to a bundle
    if isinstance(option.default, bool):
        return click.option(name, is_flag=True, help=prefix + declared.help)
    return click.option(
        name,
        option.keyword,
        type=click.Choice(declared.choices) if declared.choices else int if declared.span else str,
        metavar=declared.metavar,
        multiple=declared.repeatable,
        default=option.default,
        show_default=bool(option.default),
        help=prefix + declared.help,
    )


# The export flags of a command whose --model is exported on first use.
on_demand = export_flags(prefix="[export] ")
