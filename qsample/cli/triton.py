"""The command `qsample triton`, which writes a model into a Triton model repository."""

from pathlib import Path
from typing import Any

import click

from qsample.backends import WITH_PROGRAMS, check_settings
from qsample.backends.caching import Caching
from qsample.cli import options
from qsample.cli.export_flags import on_demand


@click.command()
@options.model
@click.option("-o", "--output", type=Path, metavar="REPO", required=True, help="The model repository to write into.")
@click.option("--name", default="qsample", show_default=True, help="What requests call the model.")
@click.option("--slots", type=int, help="Requests to run at once.  [default: 8]")
@options.engine
@options.share_prefixes
@on_demand
def triton(model: str, output: Path, name: str, export_options: dict[str, Any], **settings: Any) -> None:
    """Write a model for Triton Inference Server's Python back end, with its bundle inside."""
    from qsample.runtime.preparation import Preparation
    from qsample.runtime.runner import DEFAULT_SLOTS, TEXT, located_for
    from qsample.store.locate import locate
    from qsample.triton.repository import BUNDLE, DRAFT, check_place, write_model

    backend, slots, speculate = settings["backend"], settings["slots"], settings["speculate"]
    device = None if backend == "openvino" else settings["device"]  # Triton may run on another machine
    check_settings(backend, DEFAULT_SLOTS if slots is None else slots, settings["threads"], device)
    settings["max_context"] = export_options.get("max_context")
    cache = Caching(*(settings[name] for name in Caching._fields)).check()
    folder = check_place(output.expanduser(), name)
    bundles = {BUNDLE: located_for(model, backend, export_options, speculate is not None).bundle.of_kind(*TEXT)}
    cache.fitted(bundles[BUNDLE].manifest, is_paged=backend in ("auto", *WITH_PROGRAMS))
    Preparation(bundles[BUNDLE]).needs_tokenizer("model")
    if speculate not in (None, "lookup", "mtp"):
        bundles[DRAFT], settings["speculate"] = locate(speculate).of_kind("model"), DRAFT
    settings["share_prefixes"] = "true" if settings["share_prefixes"] else None
    write_model(folder, bundles, settings)
    click.echo(folder)
