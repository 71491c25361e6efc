"""The command `qsample transcribe`, which turns recordings into text or subtitles."""

import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import click

from qsample.cli import options
from qsample.cli.export_flags import on_demand
from qsample.cli.sampling import of_speech
from qsample.errors import QsampleError
from qsample.params import SPEECH_NAMES, SamplingParams
from qsample.staging import staged_file

SUFFIXES = {"text": ".txt", "json": ".json", "srt": ".srt", "vtt": ".vtt"}


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@options.model
@click.option("--language", help="The spoken language's code, such as en or de.  [default: detected]")
@click.option(
    "--task", type=click.Choice(("transcribe", "translate")), default="transcribe", help="Translation is into English."
)
@click.option("--prompt", help="Text that seems to come before, such as names and their spelling.")
@click.option("--track", type=click.IntRange(1), help="The audio track to read if a file has several, from 1.")
@click.option("--timestamps/--no-timestamps", default=True, help="Without them, a segment is a window of 30 seconds.")
@click.option("--format", "form", type=click.Choice(tuple(SUFFIXES)), default="text", show_default=True)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path, file_okay=False),
    metavar="DIR",
    help="Write a file for each recording here.",
)
@click.option("--overwrite", is_flag=True, help="Replace files that are already in DIR.")
@click.option("--slots", type=int, help="Files to run at once.  [default: 8]")
@options.runtime
@of_speech
@on_demand
def transcribe(
    files: tuple[str, ...],
    model: str,
    language: str | None,
    task: str,
    prompt: str | None,
    track: int | None,
    timestamps: bool,
    form: str,
    output: Path | None,
    overwrite: bool,
    **flags: Any,
) -> None:
    """Turn speech into text. If a file fails, the others still finish and the exit status is 1."""
    params = SamplingParams(**{name: flags.pop(name) for name in SPEECH_NAMES})
    if output is None and form in ("srt", "vtt") and len(files) > 1:
        raise click.UsageError(
            f"each file's subtitles need a file of their own: give --output DIR with --format {form}"
        )
    targets = [None] * len(files) if output is None else _targets(files, output, SUFFIXES[form], overwrite)

    from tqdm import tqdm

    from qsample.audio.transcript import FORMATS, Transcript
    from qsample.bundle import SPEECH
    from qsample.runtime.dictation import Settings
    from qsample.runtime.runner import Runner
    from qsample.runtime.transcriber import transcribe_each

    runner = Runner(model, kinds=(SPEECH,), **flags)
    settings, failures = Settings(params, language, task, timestamps, prompt, track), 0
    for index, transcript in enumerate(transcribe_each(runner, files, settings, progress=sys.stderr.isatty())):
        if (target := targets[index]) is not None and not overwrite and os.path.lexists(target):
            transcript = Transcript(error=f"{target} was made in the meantime, and is kept")
        failures += transcript.error is not None
        with tqdm.external_write_mode():
            if transcript.error is not None:
                click.echo(f"Error: {transcript.error}", err=True)
            if target is None and (transcript.error is None or form in ("text", "json")):
                click.echo(FORMATS[form](transcript), nl=False)
            elif target is not None and transcript.error is None:
                with staged_file(target) as partial:
                    partial.write_bytes(FORMATS[form](transcript).encode())
                click.echo(target)
    raise SystemExit(1 if failures else 0)


def _targets(files: tuple[str, ...], folder: Path, suffix: str, overwrite: bool) -> list[Path]:
    """Return each recording's output file, after checking that all of them can be written."""
    targets = [folder / (Path(file).stem + suffix) for file in files]
    sources = {Path(file).resolve() for file in files}
    names = Counter(target.name.casefold() for target in targets)  # many disks ignore case
    for target in targets:
        if (count := names[target.name.casefold()]) > 1:
            raise QsampleError(f"{count} of the files would be written to {target}. Rename them, or give them apart.")
        if target.resolve() in sources:
            raise QsampleError(f"{target} would be written over one of the files. Give another --output.")
        if os.path.lexists(target) and not overwrite:
            raise QsampleError(f"{target} exists. Give --overwrite to replace it, or another --output.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise QsampleError(f"cannot write to {folder}: {error.strerror}") from error
    return targets
