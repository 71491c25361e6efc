"""`export`, `attach` and `export_sampler`. What can be checked without torch, which loads slowly, is checked first."""

import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from qsample.errors import ParameterError, QsampleError, needing_the_full_install
from qsample.exporter.destination import check_destination
from qsample.limits import MAX_VOCAB
from qsample.options import ATTACH, MAX_CONTEXT, SAMPLER, Options, check_combination, read_options
from qsample.params import check_int
from qsample.store import checkpoint as checkpoints
from qsample.store import recipe as recipes
from qsample.store.gguf.names import stem
from qsample.text.messages import read_messages, text_of
from qsample.text.prompts import Prompt, read_prompts
from qsample.text.prompts.records import NO_COLUMN
from qsample.textfile import read_text

if TYPE_CHECKING:
    from torch.nn import Module

StrPath = str | os.PathLike[str]


def export(
    model: "StrPath | Module",
    output: StrPath | None = None,
    *,
    tokenizer: Any = None,
    progress: bool = False,
    **keywords: Any,
) -> Path:
    """Export an alias, hub id, checkpoint folder or GGUF file as a bundle, by default to `./<name>-qsample`.

    `model` may also be a transformers model in memory, which is left as it was. It needs `output`, and a `tokenizer`
    if the bundle is to take text. The keywords are the options of `qsample export`, as in `quantize="int8"` or
    `target=["onnxruntime"]`.
    """
    options = read_options(keywords)
    check_combination(options)
    calibration, text = _calibration(options)
    if isinstance(model, str | os.PathLike):
        if tokenizer is not None:
            raise ParameterError("tokenizer is for a model in memory: a checkpoint brings its own", field="tokenizer")
        path = Path(model) if os.path.isfile(model) else Path(model).resolve()  # a file may be a link into a cache
        output = f"{stem(path.name)}-qsample" if output is None else output
    elif output is None:
        raise ParameterError("a model in memory needs output, the folder to write its bundle to", field="output")
    elif options.revision is not None:
        raise ParameterError("revision is for a hub model, and not for one in memory", field="revision")
    elif options.base is not None:
        raise ParameterError("base is for an adapter's files, and not for a model in memory", field="base")
    folder = Path(output).expanduser()
    check_destination(folder)
    recipe = None if options.recipe is None else recipes.read(Path(options.recipe))
    with needing_the_full_install("exporting"):
        from qsample.exporter import targets

    options = targets.fit_options(options)
    with ExitStack() as cleanup:
        if isinstance(model, str | os.PathLike):
            checkpoint = checkpoints.find(model, revision=options.revision, recipe=recipe, base=options.base)
            options = checkpoint.with_default_targets(options)
        else:
            with needing_the_full_install("exporting"):
                from qsample.exporter.in_memory import saved

            checkpoint = saved(model, tokenizer, cleanup.enter_context(_scratch(folder, model)), recipe)
        if checkpoint.is_speech and options.calibration is None:  # it cannot sample text to calibrate on
            calibration = None
        options = replace(options, dtype=options.dtype or checkpoint.recipe.dtype, calibration=calibration)
        dtype = targets.choose_dtype(options, checkpoint.recipe.unsafe_dtypes, checkpoint.model_type)
        with needing_the_full_install("exporting"):
            from qsample.exporter.build import build_model

        build_model(checkpoint, folder, replace(options, dtype=dtype), text, progress)
    return folder


def attach(
    decoder: "StrPath | Module",
    output: StrPath,
    *,
    max_context: int | None = None,
    tokenizer: Any = None,
    args: tuple[Any, ...] | None = None,
    dynamic_shapes: Any = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    logits: str | None = None,
    vocab_size: int | None = None,
    **keywords: Any,
) -> Path:
    """Append the sampler to a decoder, and write the two as one ONNX graph in a bundle.

    `decoder` is the path of an ONNX model, or a torch module from token ids to logits, which needs `max_context`.
    `args`, `dynamic_shapes`, `input_names` and `output_names` describe a module with further inputs, as they do for
    `torch.onnx.export`. `logits`, `vocab_size` and the keywords are the options of `qsample attach`.
    """
    options = read_options(keywords, ATTACH)
    check_combination(options)
    max_context = None if max_context is None else check_int("max_context", max_context, 3, MAX_CONTEXT)
    vocab_size = None if vocab_size is None else check_int("vocab_size", vocab_size, 2, MAX_VOCAB)
    folder, example = Path(output).expanduser(), (args, dynamic_shapes, input_names, output_names)
    check_destination(folder)
    with needing_the_full_install("attaching"):
        from qsample.exporter.attach import attach as append_sampler
        from qsample.exporter.foreign import Foreign, find_foreign

        if tokenizer is not None:
            from qsample.exporter.source import own_tokenizer

            tokenizer = own_tokenizer(tokenizer)

    with ExitStack() as cleanup:
        if isinstance(decoder, str | os.PathLike):
            if any(each is not None for each in example):
                raise ParameterError("args, dynamic_shapes, input_names and output_names are for a torch decoder")
            foreign = find_foreign(Path(decoder).expanduser())
        else:
            from qsample.exporter.own_decoder import Example, write_decoder

            scratch, name = cleanup.enter_context(_scratch(folder, decoder)), f"{type(decoder).__name__} in memory"
            beside = checkpoints.Checkpoint(name, None, scratch, "", recipes.Recipe(), in_memory=True)
            foreign = Foreign(scratch / "graph", beside)
            write_decoder(decoder, foreign.graph, Example(*example), max_context)
        foreign = replace(foreign, own_tokenizer=tokenizer, max_context=max_context)
        append_sampler(foreign, folder, logits, vocab_size, options)
    return folder


def export_sampler(vocab_size: int, output: StrPath, **keywords: Any) -> Path:
    """Export the sampler alone: logits in, tokens out. The keywords are the options of `qsample export-sampler`."""
    vocab_size = check_int("vocab_size", vocab_size, 2, MAX_VOCAB)
    options = replace(read_options(keywords, SAMPLER), dtype="float32")
    check_combination(options)
    folder = Path(output).expanduser()
    check_destination(folder)
    with needing_the_full_install("exporting"):
        from qsample.exporter import targets
        from qsample.exporter.build_sampler import build_sampler

    options = targets.fit_options(options)
    build_sampler(vocab_size, folder, options)
    return folder


@contextmanager
def _scratch(output: Path, model: object) -> Iterator[Path]:
    """A temporary folder for a model's weights. It lies beside `output`, since the system's own may be small."""
    output = output.resolve()
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        scratch = TemporaryDirectory(".source", f".{output.name}.", output.parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise QsampleError(f"cannot write {output}: {error.strerror or error}") from error
    with scratch as folder:
        try:
            yield Path(folder)
        except QsampleError as error:  # its files are gone by the time that anyone reads of them
            name = type(model).__name__
            error.args = (str(error).replace(folder + os.sep, f"{name}'s ").replace(folder, name),)
            raise


def _calibration(options: Options) -> tuple[str | None, str | None]:
    """The calibration's name for the manifest, and its text if it comes from a file."""
    given = options.calibration
    if given is None:
        given = "self" if options.quantize == "int4" or options.coarse_head else "none"
    if given in ("none", "self"):
        return None if given == "none" else given, None
    return Path(given).name, _calibration_text(given)


def _calibration_text(path: str) -> str:
    try:
        found = read_prompts(path)
    except QsampleError as error:
        if error.code != NO_COLUMN:
            raise
        warnings.warn(f"{path} has no column named prompt, messages or text: calibrating on it whole", stacklevel=3)
        return read_text(path)
    if found.text is not None:
        return found.text
    print(found, file=sys.stderr)
    return "\n\n".join(map(_as_text, found.prompts))


def _as_text(prompt: Prompt) -> str:
    try:
        return prompt.value if isinstance(prompt.value, str) else "\n".join(map(text_of, read_messages(prompt.value)))
    except QsampleError as error:
        raise error.at(f"{prompt.where}: calibration needs text or messages") from None
