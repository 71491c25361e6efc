"""Options that several commands share."""

from collections.abc import Callable
from typing import Any

import click

from qsample.backends import NAMES
from qsample.textfile import read_text

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def together(*decorators: Decorator) -> Decorator:
    def apply(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def _biases(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[int, float] | None:
    try:
        return {int(token): float(bias) for token, bias in (pair.split("=") for pair in pairs)} or None
    except ValueError:
        raise click.BadParameter(f"expected ID=BIAS, as in 504=-100, got {' '.join(pairs)!r}") from None


def _or_none(_context: click.Context, _option: click.Parameter, values: tuple[Any, ...]) -> tuple[Any, ...] | None:
    return values or None


def _schema(_context: click.Context, _option: click.Parameter, value: str | None) -> str | None:
    return value if value is None or value.lstrip().startswith("{") else read_text(value)


model = click.option(
    "--model",
    required=True,
    help="A bundle's folder or hub id; or an alias or checkpoint, exported once and cached.",
)
backend = click.option("--backend", type=click.Choice(NAMES), default="auto", show_default=True, help="What runs it.")
threads = click.option("--threads", type=int, help="CPU threads.  [default: one a core]")
speculate = click.option(
    "--speculate", metavar="lookup|mtp|MODEL", help="Draft tokens ahead, by this means. The output stays the same."
)
distribution = together(
    click.option("--temperature", type=float, help="0 is greedy."),
    click.option("--top-k", type=int, help="Keep the k likeliest tokens. 0 is off."),
    click.option("--top-p", type=float, help="Keep the likeliest tokens that hold this much probability."),
    click.option("--min-p", type=float, help="Keep tokens at least this likely, relative to the likeliest."),
    click.option("--repetition-penalty", type=float, help="Above 1 discourages tokens of the prompt and the output."),
    click.option("--presence-penalty", type=float, help="Subtracted once from each token already generated."),
    click.option("--frequency-penalty", type=float, help="Subtracted for each time a token was generated."),
    click.option("--min-tokens", type=int, help="Do not stop before this many tokens."),
    click.option("--ignore-eos", is_flag=True, help="Go on past end-of-sequence tokens."),
    click.option("--stop", multiple=True, callback=_or_none, help="Stop before this text. Repeatable."),
    click.option("--stop-token-ids", type=int, multiple=True, callback=_or_none, help="Stop at this id. Repeatable."),
    click.option("--logit-bias", multiple=True, callback=_biases, metavar="ID=BIAS", help="Repeatable."),
    click.option("--json-schema", metavar="JSON|FILE", callback=_schema, help="Write JSON that fits this schema."),
    click.option("--regex", help="Write text that matches this, whole."),
    click.option("--choices", multiple=True, callback=_or_none, help="Write one of these. Repeatable."),
    click.option("--bad-words", multiple=True, callback=_or_none, help="Never write this word's tokens. Repeatable."),
    click.option("--suppress-tokens", type=int, multiple=True, callback=_or_none, help="Never this id. Repeatable."),
    click.option("--no-repeat-ngram-size", type=int, help="No run of this many tokens may occur twice."),
)
sampling = together(
    click.option("--seed", type=int, help="[default: a fresh one for each request]"),
    click.option("--max-tokens", type=int, help="[default: until the context is full]"),
    distribution,
    click.option("--logprobs", type=int, help="Report log-probabilities, with this many alternatives."),
    click.option("--n", "-n", "n", type=int, default=1, help="Samples for each prompt, with consecutive seeds."),
    click.option("--num-beams", type=int, default=1, help="Above 1, beam search in place of sampling."),
    click.option("--length-penalty", type=float, help="Beams score by their length to this power.  [default: 1]"),
)
