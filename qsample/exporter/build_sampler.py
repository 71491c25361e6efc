"""The export of the sampler alone."""

from pathlib import Path

from qsample.bundle import Bundle, write_manifest
from qsample.bundle.self_test import write_self_test
from qsample.exporter import self_test
from qsample.exporter.check import check
from qsample.exporter.destination import new_bundle
from qsample.exporter.graphs import write_graphs
from qsample.exporter.modules import make_sampler, sampler_manifest
from qsample.exporter.processors import with_traced_processors
from qsample.exporter.reference import sampler_expectation
from qsample.options import Options


def build_sampler(vocab_size: int, output: Path, options: Options) -> None:
    options = with_traced_processors(options, vocab_size, {})
    sampler = make_sampler(vocab_size, vocab_size, options)
    manifest = sampler_manifest(sampler, options)
    with new_bundle(output) as folder:
        if options.has_device_target:
            write_self_test(folder, self_test.for_sampler(sampler, manifest.max_chunk))
        write_manifest(folder, write_graphs(folder, manifest, None, sampler, sampler.signature))
        check(Bundle(folder), sampler_expectation(vocab_size), options.processors)
