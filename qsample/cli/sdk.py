"""`qsample sdk`, which writes the sources of a host that needs no Python."""

from pathlib import Path

import click

_output = click.option("-o", "--output", type=Path, metavar="DIR", required=True, help="The folder to write to.")


@click.group()
def sdk() -> None:
    """Write a library that runs bundles inside an app, with no Python."""


@sdk.command("c")
@_output
def c(output: Path) -> None:
    """Write a CMake project: one header, a shared and a static library, and qsample-run."""
    from qsample.sdk import c_project, writing

    writing.write_project(output.expanduser(), c_project.files())
    click.echo(output)


@sdk.command("js")
@_output
def js(output: Path) -> None:
    """Write an npm package for Node and browsers, with a chat page as its example."""
    from qsample.sdk import js_package, writing

    writing.write_project(output.expanduser(), js_package.files())
    click.echo(output)
