"""The command `qsample serve`, which puts a model behind OpenAI's HTTP API."""

import warnings
from typing import Any

import click

from qsample.cli import adapters, options
from qsample.cli.export_flags import on_demand
from qsample.errors import QsampleError
from qsample.server.limits import MAX_MEDIA_BYTES, Limits


@click.command()
@options.model
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks a free one.")
@click.option("--api-key", envvar="QSAMPLE_API_KEY", show_envvar=True, help="Ask callers for this bearer token.")
@click.option("--served-name", help="What requests call the model.  [default: --model, as typed]")
@click.option("--slots", type=int, help="Requests to run at once.  [default: 8]")
@options.chat_template
@options.engine
@adapters.option("A LoRA adapter's folder or hub id, which requests ask for as the model NAME. Repeatable.")
@options.share_prefixes
@click.option("--no-prefix-cache", is_flag=True, help="Reuse no prompt at all.")
@click.option(
    "--max-queue",
    type=click.IntRange(0),
    default=Limits.max_queue,
    show_default=True,
    help="Choices that may wait for a slot. More get a 429.",
)
@click.option(
    "--max-body-bytes",
    type=click.IntRange(1),
    help=f"A larger request gets a 413.  [default: {Limits.max_body_bytes}, or {MAX_MEDIA_BYTES} for audio or images]",
)
@on_demand
def serve(
    model: str,
    host: str,
    port: int,
    api_key: str | None,
    served_name: str | None,
    share_prefixes: bool,
    no_prefix_cache: bool,
    max_queue: int,
    max_body_bytes: int | None,
    **settings: Any,
) -> None:
    """Serve a model with OpenAI's API. SIGTERM or Ctrl-C lets running requests finish."""
    if share_prefixes and no_prefix_cache:
        raise click.UsageError("give at most one of --share-prefixes and --no-prefix-cache")
    if (name := served_name or model) in settings["adapters"]:
        raise click.UsageError(f"the model itself is called {name!r}, so an adapter needs another name")
    if api_key is not None and not (api_key and all("!" <= character <= "~" for character in api_key)):
        raise QsampleError("the API key must be one or more printable ASCII characters, with no spaces")
    try:
        from qsample.server import listener
        from qsample.server.app import make_app
    except ModuleNotFoundError as error:
        raise QsampleError(f"serving needs {error.name}: install the extra `serve`") from error
    from qsample.bundle import SPEECH
    from qsample.runtime.runner import TEXT, Runner

    with listener.listen(host, port) as socket:  # first, so that a busy port shows before a long export
        loopback = listener.is_loopback(socket)
        if not loopback and api_key is None:
            warnings.warn(f"anyone who can reach {host} can use this server; set QSAMPLE_API_KEY", stacklevel=1)
        runner = Runner(model, prefix_cache=not no_prefix_cache, kinds=(*TEXT, SPEECH), **settings)
        usual = MAX_MEDIA_BYTES if runner.manifest.speech or runner.manifest.vision else Limits.max_body_bytes
        app = make_app(runner, name, Limits(max_queue, max_body_bytes or usual, share_prefixes), api_key, loopback)
        listener.run(app, socket, ready=lambda: click.echo(f"Serving {name} at {listener.url(socket)}/v1"))
