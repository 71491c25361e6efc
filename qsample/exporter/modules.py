"""The sampler module for a bundle's options, and the manifest of it alone. Nothing here imports transformers."""

from dataclasses import replace

from qsample.bundle import Bundle, Manifest
from qsample.exporter.graphs import standard_signature
from qsample.exporter.processors.stored import Stored
from qsample.limits import MAX_POSITION
from qsample.nn import Sampler
from qsample.options import Options
from qsample.processing import WITHOUT_A_CONTEXT
from qsample.signature import MAX_CHUNK


def make_sampler(vocab_size: int, num_valid: int, options: Options, context: int = WITHOUT_A_CONTEXT) -> Sampler:
    return Sampler(
        vocab_size,
        num_valid=num_valid,
        max_top_k=options.max_top_k,
        speculative=options.speculative_tokens > 0,
        return_probs=options.return_probs,
        processors=options.processors,
        context=context,
    )


def remake_sampler(bundle: Bundle) -> Sampler:
    """The sampler that a bundle was exported with."""
    manifest, processing = bundle.manifest, bundle.manifest.processing
    own = [Stored(bundle.ranks[-1])] if processing.own else []
    options = replace(manifest.options, processors=(*processing.built_in, *own))
    return make_sampler(manifest.vocab_size, manifest.num_valid, options, max(processing.remembered, 1))


def sampler_manifest(sampler: Sampler, options: Options) -> Manifest:
    """The manifest of a bundle of the sampler alone, with no graphs yet."""
    signature, chunk = standard_signature(sampler.signature, options), options.prefill_length or MAX_CHUNK
    sizes = sampler.vocab_size, sampler.num_valid, MAX_POSITION, chunk
    return Manifest("sampler", *sizes, options, signature, {}, processing=sampler.processing)
