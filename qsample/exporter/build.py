"""The stages of a model's export."""

import gc
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
from torch import Tensor

from qsample.bundle import MTP, SPEECH, Bundle, Manifest, write_manifest
from qsample.bundle.self_test import write_self_test
from qsample.exporter import assets, graphs, self_test, source
from qsample.exporter.architecture import is_recurrent
from qsample.exporter.cache_type import Prediction, choose_cache_type, predict, prose_ids
from qsample.exporter.check import check
from qsample.exporter.checkpoints.keeping import Keeper, precision
from qsample.exporter.checkpoints.schemes import open_weights
from qsample.exporter.destination import new_bundle
from qsample.exporter.modules import make_sampler
from qsample.exporter.processors import with_traced_processors
from qsample.exporter.quantize import calibration
from qsample.exporter.quantize.model import Table, quantize
from qsample.exporter.ranks import write_ranks
from qsample.exporter.reference import Expected, expectation
from qsample.exporter.shards import check_shards
from qsample.exporter.speech import check_speech_options
from qsample.exporter.stages import check_stages
from qsample.exporter.targets import check_state, targets_of
from qsample.exporter.targets.native.program.writing import Contexts
from qsample.exporter.text_tables.writing import write_text_tables
from qsample.exporter.trace import trace_decoder, trace_encoder
from qsample.exporter.vision.encoder import convert_tower, forward_with_image
from qsample.exporter.vision.planning import plan_vision
from qsample.nn import SamplingLM
from qsample.nn.lm import context_limit, longest_context
from qsample.nn.mtp import MtpHead
from qsample.nn.speech import Listener, SpeechLM
from qsample.options import NATIVE, Options
from qsample.params import check_int
from qsample.progress import stages
from qsample.signature import Role
from qsample.store.checkpoint import Checkpoint
from qsample.store.sources import remember
from qsample.support import SUPPORT

Stage = Callable[[str], None]


def build_model(checkpoint: Checkpoint, output: Path, options: Options, text: str | None, progress: bool) -> None:
    """Export a checkpoint as a bundle at `output`. `text` is what to calibrate on, if the user brought it."""
    with source.quiet():
        export = _Export(checkpoint, options, text)
        converts = options.quantize or options.sparsity or export.keeper
        count = 4 + bool(converts) + bool(options.calibration and text is None)
        with new_bundle(output) as folder, stages("export", count, progress) as stage:
            written = export.write(folder, stage)
            stage("comparing with the source model")
            gc.collect()  # the model must be gone before its export is loaded
            for place, expected in written.items():
                check(Bundle(place), expected, export.options.processors if place == folder else ())
            if export.prediction is not None:
                choose_cache_type(Bundle(folder), export.prediction)
    remember(checkpoint)


class _Export:
    def __init__(self, checkpoint: Checkpoint, options: Options, text: str | None) -> None:
        """Refuse whatever can be refused without loading the weights."""
        config = source.load_config(checkpoint)
        self.checkpoint, self.stored = checkpoint, open_weights(checkpoint)
        self.keeper = None
        if self.stored and checkpoint.is_quantized:
            self.keeper = Keeper(self.stored, options, checkpoint.adapter is not None)
        asked = options.max_context or checkpoint.recipe.max_context
        self.context = context_limit(config, asked)
        longest = longest_context(config, self.context)
        has_program = not (checkpoint.is_speech or options.batch_size or options.prefill_length)
        self.contexts = Contexts(asked or longest, longest) if has_program else None
        if checkpoint.is_speech:
            check_speech_options(options)
            check_state(options, Role.FIXED, "a speech model")
        else:
            check_stages(config, options.pipeline_parallel)
            check_shards(config, options.tensor_parallel)
        if is_recurrent(config):
            check_state(options, Role.RECURRENT, "a model with recurrent layers")
        if options.speculative_tokens and is_recurrent(config):
            message = "this model's recurrent state cannot take a draft back, so it is exported without speculation"
            warnings.warn(message, stacklevel=2)
            options = replace(options, speculative_tokens=0)
        self.options = replace(options, max_context=self.context)
        self.chunk = min(self.context, *(SUPPORT[name].max_chunk for name in options.targets))
        if options.prefill_length is not None:
            self.chunk = check_int("prefill_length", options.prefill_length, 1, self.chunk)
        check_int("speculative_tokens", options.speculative_tokens, 0, self.chunk - 1)

        self.tokenizer = source.load_tokenizer(checkpoint)
        self.plan = plan_vision(checkpoint, options, self.tokenizer, self.context)
        self.generation = assets.generation(checkpoint, config, self.tokenizer)
        self.vocab = self.num_valid = config.vocab_size
        if self.tokenizer is not None and not checkpoint.is_speech:  # whose timestamps need no spelling
            known = max(self.tokenizer.get_vocab().values()) + 1
            self.num_valid = min(self.vocab, known)
            if known > self.vocab:
                message = f"the tokenizer has {known} tokens and the model {self.vocab} embeddings"
                warnings.warn(f"{message}: a prompt with any of the others is refused", stacklevel=2)
        self.options = with_traced_processors(self.options, self.vocab, self.generation.defaults)
        self.prediction: Prediction | None = None  # the source's, if the type of the cache is to be chosen by it
        self.calibration = None
        if text is not None:
            self.calibration = calibration.from_text(text, str(options.calibration), self.tokenizer, self.context)

    def write(self, folder: Path, stage: Stage) -> dict[Path, Expected]:
        """Write the model's bundle and any MTP head's. Returns each one's folder, with what it should compute."""
        options, ids = self.options, self.calibration
        stage("loading the checkpoint")
        whole = source.load_whole(self.checkpoint, str(options.dtype), self.stored)
        model, whole = source.decoder_of(whole, self.checkpoint), whole if self.plan else None
        head = source.load_mtp(model, self.stored is not None) if options.speculative_tokens else None
        if options.calibration and ids is None:
            stage("sampling calibration text")
            ids = calibration.from_model(model, self.tokenizer, self.num_valid, self.context)
        if self.tokenizer is not None:
            assets.write_tokenizer(self.tokenizer, folder)
        written = {folder: self._convert(model, folder, options, ids, stage, whole, hidden_states=head is not None)}
        if head is not None:
            (folder / MTP).mkdir()
            own = replace(options, speculative_tokens=0, return_probs=False, calibration=None, processors=())
            own = replace(own, pipeline_parallel=1, tensor_parallel=1)
            written[folder / MTP] = self._convert(
                head, folder / MTP, own, None, lambda _: None, None, hidden_states=True
            )
        return written

    def _convert(
        self,
        model: Any,
        folder: Path,
        options: Options,
        ids: Tensor | None,
        stage: Stage,
        whole: Any,
        *,
        hidden_states: bool,
    ) -> Expected:
        """`whole` is the model with its vision tower, if that is exported too."""
        quantized: Table = {}
        if options.quantize or options.sparsity or self.keeper:
            stage("quantizing" if options.quantize else "pruning" if options.sparsity else "converting the weights")
            quantized = quantize(model, options, ids, self.keeper.keep if self.keeper else None)
        weights = self.keeper.report(quantized) if self.keeper else None
        if weights:  # from here on, the option says what the bundle holds
            options = replace(options, quantize=precision(list(quantized.values())))

        stage("tracing the model")
        text = prose_ids(self.tokenizer, self.num_valid) if options.quantize else []
        expect = partial(expectation, model, self.num_valid, self.context, not self.checkpoint.recipe.model_types)
        if self.plan is None or whole is None:
            vision, tower, expected = None, None, expect(text=text)
        else:
            vision, (tower, image) = self.plan.vision, convert_tower(whole, self.plan, self.options)
            expected = expect(text=text, forward=partial(forward_with_image, whole, image))._replace(image=image)
        if options.quantize and self.contexts and NATIVE in targets_of(options) and not isinstance(model, MtpHead):
            self.prediction = predict(model, text, self.num_valid, self.context)
        sampler = make_sampler(self.vocab, self.num_valid, options, self.context)
        speech = model.speech if isinstance(model, Listener) else None
        if not isinstance(model, MtpHead) and (speech is None or options.has_device_target):
            with model.hearing_nothing() if speech else nullcontext():
                write_self_test(folder, self_test.for_model(model, sampler, self.context, self.chunk, text))
        if speech is None:
            lm = SamplingLM(model, sampler, max_context=self.context, hidden_states=hidden_states, vision=vision)
        else:
            lm = SpeechLM(model, sampler, max_context=self.context)
        manifest = Manifest(
            kind=MTP if isinstance(model, MtpHead) else SPEECH if speech else "model",
            vocab_size=self.vocab,
            num_valid=self.num_valid,
            max_context=self.context,
            max_chunk=self.chunk,
            options=options,
            signature=graphs.standard_signature(lm.signature, options),
            graphs={},
            source=assets.write_license(self.checkpoint, folder),
            generation=self.generation,
            speech=speech,
            vision=vision,
            weights=weights,
            processing=sampler.processing,
        )
        if options.ranks > 1:
            stage("writing the ranks")
            manifest = write_ranks(folder, manifest, model, sampler, quantized)
        else:
            decoder, encoder = _traced(lm, quantized, options.opset)
            encoder = encoder if tower is None else tower
            stage("writing the bundle")
            manifest = graphs.write_graphs(folder, manifest, decoder, sampler, lm.signature, encoder, self.contexts)
        if speech is None:
            write_text_tables(folder, manifest)
        write_manifest(folder, manifest)
        return expected


def _traced(lm: SamplingLM, quantized: Table, opset: int) -> tuple[ir.Model, ir.Model | None]:
    """Trace the decoder, and the encoder if there is one, and apply the passes that all targets share."""
    if not isinstance(lm, SpeechLM):
        return graphs.prepare(trace_decoder(lm, opset), quantized), None
    of_encoder = {origin: each for origin, each in quantized.items() if lm.decoder.model.is_encoders(origin.parameter)}
    of_decoder = {origin: each for origin, each in quantized.items() if origin not in of_encoder}
    decoder = graphs.prepare(trace_decoder(lm, opset), of_decoder)
    return decoder, graphs.prepare_encoder(trace_encoder(lm, opset), of_encoder)
