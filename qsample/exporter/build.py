"""The stages of a model's export."""

from pathlib import Path

from qsample.bundle import Manifest, Options, write_manifest
from qsample.exporter import assets, graphs, source
from qsample.exporter.checkpoint import Checkpoint
from qsample.exporter.destination import new_bundle
from qsample.exporter.modules import make_sampler
from qsample.exporter.trace import trace_decoder
from qsample.nn import SamplingLM
from qsample.progress import stages
from qsample.signature import MAX_CHUNK


def build_model(checkpoint: Checkpoint, output: Path, options: Options, context: int | None, progress: bool) -> None:
    config = source.load_config(checkpoint)
    context = source.context_length(config, context or checkpoint.recipe.max_context)
    tokenizer = assets.load_tokenizer(checkpoint)
    generation = assets.generation(checkpoint, config, tokenizer)
    vocab = config.vocab_size
    num_valid = vocab if tokenizer is None else min(vocab, max(tokenizer.get_vocab().values()) + 1)
    sampler = make_sampler(vocab, num_valid, options)

    with new_bundle(output) as folder, stages("export", 4, progress) as stage:
        stage("loading the checkpoint")
        lm = SamplingLM(source.load_model(checkpoint, options.dtype), sampler, max_context=context)
        stage("tracing the model")
        decoder = trace_decoder(lm)
        stage("rewriting the graph")
        graphs.prepare(decoder)
        stage("writing the bundle")
        files = graphs.write_graphs(folder, decoder, sampler, lm.signature)
        if tokenizer is not None:
            assets.write_tokenizer(tokenizer, folder)
        origin = assets.write_license(checkpoint, folder)
        limits = (vocab, num_valid, context, min(context, MAX_CHUNK))
        write_manifest(folder, Manifest("model", *limits, options, lm.signature, files, origin, generation))
