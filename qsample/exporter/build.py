"""The stages of a model's export."""

import gc
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from qsample.bundle import MTP, Manifest, Options, write_manifest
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
from qsample.nn.mtp import MtpHead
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
    given = None if text is None else calibration.from_text(text, str(options.calibration), tokenizer, context)
    limits = (vocab, num_valid, context, options.prefill_length or min(context, MAX_CHUNK))
    check_int("speculative_tokens", options.speculative_tokens, 0, limits[-1] - 1)

    def convert(
        model: Any, folder: Path, options: Options, ids: Any, hidden_states: bool, stage: Callable[[str], None]
    ) -> tuple[Manifest, Expected]:
        quantized: dict[int, Any] = {}
        coarse_head = None
        if options.quantize:
            stage("quantizing")
            quantized, coarse_head = quantize(model, options, ids)
        stage("tracing the model")
        expected = expectation(model, num_valid, context, past_window=not checkpoint.recipe.model_types)
        lm = SamplingLM(
            model, make_sampler(vocab, num_valid, options), max_context=context, hidden_states=hidden_states
        )
        decoder = graphs.prepare(trace_decoder(lm, options.opset), quantized, coarse_head)
        stage("writing the bundle")
        files = graphs.write_graphs(folder, decoder, lm.sampler, lm.signature, options)
        origin = assets.write_license(checkpoint, folder)
        signature = graphs.bundle_signature(lm.signature, options)
        kind = MTP if isinstance(model, MtpHead) else "model"
        return Manifest(kind, *limits, options, signature, files, origin, generation), expected

    def write(folder: Path, stage: Callable[[str], None]) -> dict[Path, tuple[Manifest, Expected]]:
        stage("loading the checkpoint")
        model, ids = source.load_model(checkpoint, options.dtype), given
        head = source.load_mtp(model) if options.speculative_tokens else None
        if options.calibration and ids is None:
            stage("sampling calibration text")
            ids = calibration.from_model(model, tokenizer, num_valid, context)
        if tokenizer is not None:
            assets.write_tokenizer(tokenizer, folder)
        written = {folder: convert(model, folder, options, ids, head is not None, stage)}
        if head is not None:
            (folder / MTP).mkdir()
            own = replace(options, speculative_tokens=0, return_probs=False, calibration=None)
            written[folder / MTP] = convert(head, folder / MTP, own, None, True, lambda _: None)
        return written

    count = 4 + bool(options.quantize) + bool(options.calibration and given is None)
    with source.quiet(), new_bundle(output) as folder, stages("export", count, progress) as stage:
        written = write(folder, stage)
        stage("comparing with the source model")
        gc.collect()  # the model must be gone before its export is loaded
        for place, (manifest, expected) in written.items():
            check(place, manifest, expected)
            write_manifest(place, manifest)
