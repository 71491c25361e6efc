"""A check, on the user's own GPU, that attention sees nothing past a row's live length."""

import numpy as np

from qsample.backends.state import Backend
from qsample.bundle import Manifest
from qsample.errors import QsampleError
from qsample.params import SamplingParams, port_values
from qsample.signature import BATCH, SEQUENCE

TOLERANCE = 0.5  # how far a log-probability may move: four steps of bfloat16, as kernels may change between runs


def refuse_leaks(backend: Backend, manifest: Manifest) -> None:
    """Raise if a short text's log-probabilities depend on what an earlier text left in the slot."""
    if not backend.may_leak:
        return
    options = manifest.options
    rows = range(options.batch_size or 1)
    settings = port_values(SamplingParams(temperature=0, logprobs=0), manifest.vocab_size)

    def run(count: int) -> np.ndarray:
        sizes: dict[int | str, int] = {BATCH: len(rows), SEQUENCE: options.prefill_length or count}
        inputs = {}
        for port in manifest.signature.inputs:
            shape = [axis if isinstance(axis, int) else sizes.get(axis, 1) for axis in port.shape]
            inputs[port.name] = np.full(shape, settings.get(port.name, port.neutral), port.dtype)
        inputs["input_ids"][:] = (manifest.num_valid // 2 + np.arange(sizes[SEQUENCE])) % manifest.num_valid
        inputs["num_tokens"][:] = count
        outputs = backend.bind(rows, inputs)({})
        ids, best = outputs["top_ids"][0, 0], outputs["top_logprobs"][0, 0, : manifest.num_valid]
        logprobs = np.full(manifest.vocab_size, best[-1])  # an upper bound for the tokens that are not listed
        logprobs[ids[: len(best)]] = best
        return logprobs

    counts = range(1, min(2, manifest.max_chunk) + 1)  # decode and prefill have kernels of their own
    clean = [run(count) for count in counts]
    run(manifest.max_chunk)
    used = [run(count) for count in counts]
    for slot in rows:
        backend.clear(slot)
    if not np.allclose(clean, used, rtol=0, atol=TOLERANCE, equal_nan=True):
        raise QsampleError(
            "tensorrt_rtx attends past a row's live length on this GPU, so its tokens would be wrong. "
            "Use another release of it, or `tensorrt`, or export with --target portable."
        )
