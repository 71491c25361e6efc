"""The sampler module for a bundle's options, and the manifest of it alone. Nothing here imports transformers."""

from qsample.bundle import Manifest
from qsample.exporter.graphs import standard_signature
from qsample.limits import MAX_POSITION
from qsample.nn import Sampler
from qsample.options import Options
from qsample.signature import MAX_CHUNK


def make_sampler(vocab_size: int, num_valid: int, options: Options) -> Sampler:
    return Sampler(
        vocab_size,
        num_valid=num_valid,
        max_top_k=options.max_top_k,
        speculative=options.speculative_tokens > 0,
        return_probs=options.return_probs,
    )


def sampler_manifest(sampler: Sampler, options: Options) -> Manifest:
    """The manifest of a bundle of the sampler alone, with no graphs yet."""
    signature, chunk = standard_signature(sampler.signature, options), options.prefill_length or MAX_CHUNK
    return Manifest("sampler", sampler.vocab_size, sampler.num_valid, MAX_POSITION, chunk, options, signature, {})
