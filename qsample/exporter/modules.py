"""The sampler module for a bundle's options, and a bundle of it alone. Nothing here imports transformers."""

from dataclasses import replace
from pathlib import Path

from qsample.bundle import Manifest, Options, write_manifest
from qsample.exporter.destination import new_bundle
from qsample.exporter.graphs import bundle_signature, write_graphs
from qsample.nn import Sampler
from qsample.signature import MAX_CHUNK, MAX_POSITION


def make_sampler(vocab_size: int, num_valid: int, options: Options) -> Sampler:
    return Sampler(
        vocab_size,
        num_valid=num_valid,
        max_top_k=options.max_top_k,
        speculative=options.speculative_tokens > 0,
        return_probs=options.return_probs,
        control_flow=options.control_flow,
    )


def sampler_manifest(vocab_size: int, options: Options) -> Manifest:
    signature = bundle_signature(make_sampler(vocab_size, vocab_size, options).signature, options)
    chunk = options.prefill_length or MAX_CHUNK
    return Manifest("sampler", vocab_size, vocab_size, MAX_POSITION, chunk, options, signature, {})


def build_sampler(vocab_size: int, output: Path, options: Options) -> None:
    sampler = make_sampler(vocab_size, vocab_size, options)
    with new_bundle(output) as folder:
        graphs = write_graphs(folder, None, sampler, sampler.signature, options)
        write_manifest(folder, replace(sampler_manifest(vocab_size, options), graphs=graphs))
