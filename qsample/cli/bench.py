"""`qsample bench`."""

import os
from statistics import median

import click

SUITES = ("sampler", "decode", "context")


@click.command()
@click.option("--model", default="smollm2", show_default=True, help="An alias, hub id or checkpoint folder.")
@click.option("--suite", "suites", type=click.Choice(SUITES), multiple=True, help="Repeatable.  [default: all]")
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True, help="Interleaved rounds.")
@click.option("--threads", type=click.IntRange(1), default=os.cpu_count(), help="For every contender.")
def bench(model: str, suites: tuple[str, ...], rounds: int, threads: int) -> None:
    """Time qsample against the peers that are installed."""
    from qsample.bench.suites import Bench

    for suite in suites or SUITES:
        for result in getattr(Bench(model, threads, rounds), suite)():
            figures = ", ".join(f"{name} {value:.3g}" for name, value in result.medians.items())
            line = f"{result.work}: {figures} {result.unit}"
            if peer := result.best_peer:
                ratios = result.ratios(peer)
                line += f"; {median(ratios):.2f}x {peer} ({min(ratios):.2f} to {max(ratios):.2f})"
            click.echo(line)
