"""The sampler module for a bundle's options, and a bundle of it alone. Nothing here imports transformers."""

from dataclasses import replace
from pathlib import Path

from qsample.bundle import Manifest, Options, write_manifest
from qsample.exporter.destination import new_bundle
from qsample.exporter.graphs import write_graphs
from qsample.nn import Sampler
from qsample.signature import MAX_CHUNK, MAX_POSITION


def make_sampler(vocab_size: int, num_valid: int, options: Options) -> Sampler:
    return Sampler(vocab_size, num_valid=num_valid, max_top_k=options.max_top_k, return_probs=options.return_probs)


def sampler_manifest(vocab_size: int, options: Options) -> Manifest:
    signature = make_sampler(vocab_size, vocab_size, options).signature
    return Manifest("sampler", vocab_size, vocab_size, MAX_POSITION, MAX_CHUNK, options, signature, {})


def build_sampler(vocab_size: int, output: Path, options: Options) -> None:
    manifest = sampler_manifest(vocab_size, options)
    with new_bundle(output) as folder:
        graphs = write_graphs(folder, None, make_sampler(vocab_size, vocab_size, options), manifest.signature)
        write_manifest(folder, replace(manifest, graphs=graphs))
