"""From what `--processor` names to a checked graph, which each target then puts between the model and the sampler."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qsample.exporter.processors.checking import check_graph, check_module
from qsample.exporter.processors.loading import load
from qsample.exporter.processors.tracing import Traced, trace_chain
from qsample.nn.processor import Chain, combined
from qsample.options import Options
from qsample.params import SamplingParams, in_use


def with_traced_processors(options: Options, vocab: int, defaults: Mapping[str, Any]) -> Options:
    """Leave as `options.processors` the names of the built-in ones, and then any of the user's as one `Traced`.

    A built-in one that the checkpoint's `defaults` switch on is added, for any temperature that a request may give.
    """
    needed = in_use(SamplingParams(**{**defaults, "temperature": 1, "repetition_penalty": 2}))
    processing, chain = combined([*map(load, options.processors), *needed])
    if not isinstance(chain, Chain):
        return replace(options, processors=processing.built_in)
    findings = check_module(chain, vocab)
    traced = Traced(chain, processing, trace_chain(chain, vocab, options.opset), findings)
    check_graph(traced, vocab)
    return replace(options, processors=(*processing.built_in, traced))
