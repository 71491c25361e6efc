"""`qsample push`: publish a bundle."""

import click

from qsample.cli import options


@click.command()
@options.model
@click.argument("repo")
@click.option("--private", is_flag=True, help="Create the repo as private.")
def push(model: str, repo: str, private: bool) -> None:
    """Publish a bundle on the Hugging Face Hub.

    It goes to REPO (OWNER/NAME) with its licence and a model card, and `--model REPO` then runs it. Log in first, with
    `hf auth login` or HF_TOKEN.
    """
    from qsample.hub.upload import Repo
    from qsample.runtime.locate import locate

    destination = Repo(repo, private=private)
    click.echo(destination.push(locate(model)))
