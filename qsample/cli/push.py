"""`qsample push`: publish a bundle."""

from typing import Any

import click

from qsample.cli import options
from qsample.cli.export_flags import on_demand


@click.command()
@options.model
@click.argument("repo")
@click.option("--private/--public", default=True, help="Who may see the repo.  [default: private]")
@on_demand
def push(model: str, repo: str, private: bool, export_options: dict[str, Any]) -> None:
    """Publish a bundle on the Hugging Face Hub.

    It goes to REPO (OWNER/NAME) with its licence and a model card, and `--model REPO` then runs it. Log in first, with
    `hf auth login` or HF_TOKEN.
    """
    from qsample.store.hub.upload import Repo
    from qsample.store.locate import locate_with_source

    destination = Repo(repo, public=not private)
    click.echo(destination.push(locate_with_source(model, export_options).bundle))
