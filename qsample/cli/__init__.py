"""The command line. Commands import what they need when they run, so that `--help` is instant."""

import io
import os
import sys
import warnings
from typing import Any

import click

from qsample import __version__
from qsample.cli import bench, chat, dataset, env, export, generate, push, sdk, serve, transcribe, triton, verify
from qsample.errors import QsampleError, needing_the_full_install

_NO_HUB_BARS = "HF_HUB_DISABLE_PROGRESS_BARS"  # huggingface_hub and transformers both obey it


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # for what the terminal's encoding lacks
        if not (_NO_HUB_BARS in os.environ or (sys.stderr and sys.stderr.isatty())):
            os.environ[_NO_HUB_BARS] = "1"  # their bars for uploads and for loading weights would draw into a log
            context.call_on_close(lambda: os.environ.pop(_NO_HUB_BARS, None))
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
            try:
                with needing_the_full_install("this command"):
                    return super().invoke(context)
            except QsampleError as error:
                raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="qsample")
def main() -> None:
    """Export a language model and its sampler as one ONNX graph, compile it with TensorRT, and generate from it."""


for command in (
    export.export,
    export.export_sampler,
    export.attach,
    export.compile_,
    push.push,
    verify.verify,
    generate.generate,
    chat.chat,
    transcribe.transcribe,
    serve.serve,
    triton.triton,
    sdk.sdk,
    dataset.dataset,
    bench.bench,
    env.env,
):
    main.add_command(command)
