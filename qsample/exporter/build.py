"""The stages of a model's export."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qsample.bundle import Manifest, Options, write_manifest
from qsample.exporter import assets, graphs, source
from qsample.exporter.check import Expected, check, expectation
from qsample.exporter.checkpoint import Checkpoint
from qsample.exporter.destination import new_bundle
from qsample.exporter.modules import make_sampler
from qsample.exporter.quantize import calibration
from qsample.exporter.quantize.model import quantize
from qsample.exporter.trace import trace_decoder
from qsample.nn import SamplingLM
from qsample.nn.lm import context_limit
from qsample.params import check_int
from qsample.progress import stages
from qsample.signature import MAX_CHUNK


def build_model(
    checkpoint: Checkpoint, output: Path, options: Options, context: int | None, text: str | None, progress: bool
) -> None:
    """`text` is what to calibrate on, if the user brought it."""
    config = source.load_config(checkpoint)
    context = context_limit(config, context or checkpoint.recipe.max_context)
    if options.prefill_length is not None:
        check_int("prefill_length", options.prefill_length, 1, min(context, MAX_CHUNK))
    tokenizer = assets.load_tokenizer(checkpoint)
    generation = assets.generation(checkpoint, config, tokenizer)
    vocab = config.vocab_size
    num_valid = vocab if tokenizer is None else min(vocab, max(tokenizer.get_vocab().values()) + 1)
    sampler = make_sampler(vocab, num_valid, options)
    given = None if text is None else calibration.from_text(text, str(options.calibration), tokenizer, context)

    def convert(folder: Path, stage: Callable[[str], None]) -> tuple[Manifest, Expected]:
        stage("loading the checkpoint")
        model, ids = source.load_model(checkpoint, options.dtype), given
        quantized: dict[int, Any] = {}
        coarse_head = None
        if options.calibration and ids is None:
            stage("sampling calibration text")
            ids = calibration.from_model(model, tokenizer, num_valid, context)
        if options.quantize:
            stage("quantizing")
            quantized, coarse_head = quantize(model, options, ids)
        stage("tracing the model")
        expected = expectation(model, num_valid, context, past_window=not checkpoint.recipe.model_types)
        lm = SamplingLM(model, sampler, max_context=context)
        decoder = graphs.prepare(trace_decoder(lm, options.opset), quantized, coarse_head)
        stage("writing the bundle")
        files = graphs.write_graphs(folder, decoder, sampler, lm.signature, options)
        if tokenizer is not None:
            assets.write_tokenizer(tokenizer, folder)
        origin = assets.write_license(checkpoint, folder)
        limits = (vocab, num_valid, context, options.prefill_length or min(context, MAX_CHUNK))
        signature = graphs.bundle_signature(lm.signature, options)
        return Manifest("model", *limits, options, signature, files, origin, generation), expected

    count = 4 + bool(options.quantize) + bool(options.calibration and given is None)
    with source.quiet(), new_bundle(output) as folder, stages("export", count, progress) as stage:
        manifest, expected = convert(folder, stage)
        stage("comparing with the source model")
        gc.collect()  # the model must be gone before its export is loaded
        check(folder, manifest, expected)
        write_manifest(folder, manifest)
