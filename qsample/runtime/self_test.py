"""Run a bundle's self-test, in the first slot of a batch that holds no request."""

import gc
import warnings

import numpy as np

from qsample.backends import NATIVE_CUDA, Arrays, Setup, resolve
from qsample.backends.native_cuda.requirements import ON_THE_CPU
from qsample.bundle import Bundle, Manifest
from qsample.bundle.folder import DAMAGED
from qsample.bundle.self_test import SELF_TEST, Case, read_self_test
from qsample.errors import QsampleError, first_line
from qsample.options import NATIVE
from qsample.runtime.batch import Batch
from qsample.runtime.gpu_check import open_checked


def open_batch(backend: str, bundle: Bundle, setup: Setup) -> Batch:
    """Open a batch, and refuse a back end that fails the self-test. The export has run it on those for the CPU."""
    batch = _open(backend, bundle, setup)
    if bundle.manifest.options.has_device_target and not passes_self_test(batch, bundle):
        raise QsampleError(
            f"this runtime or device samples wrongly: it does not give the tokens of {bundle.path / SELF_TEST}. "
            "Use another --backend, or another version of the runtime or its driver.",
            field="backend",
        )
    return batch


def _open(backend: str, bundle: Bundle, setup: Setup) -> Batch:
    if resolve(backend, bundle, setup.slots) != NATIVE_CUDA:
        return Batch(backend, bundle, setup)
    try:
        return open_checked(bundle, setup)
    except QsampleError as reason:
        if backend != "auto" or reason.code == DAMAGED:
            raise
        warnings.warn(f"{ON_THE_CPU}: {reason}", stacklevel=2)
    gc.collect()  # which gives the GPU's memory back
    return Batch(NATIVE, bundle, setup)


def passes_self_test(batch: Batch, bundle: Bundle) -> bool:
    """Whether the batch's back end gives the tokens of the self-test. A bundle that has none passes."""
    test = read_self_test(bundle)
    if test is None:
        return True
    matches = 0
    for case in test.steps:
        try:
            chunk, moving = _load(batch, case, bundle.manifest)
        except (LookupError, ValueError, OverflowError) as error:
            raise bundle.damaged(f"{SELF_TEST} does not fit the graph: {first_line(error)}") from error
        matches += int(batch.run(range(1), [chunk], moving)["tokens"][0, 0]) == case.token
    _neutralise(batch)
    return matches >= test.min_matches


def _load(batch: Batch, case: Case, manifest: Manifest) -> tuple[list[int], Arrays]:
    """Put the case's parameters in the slot. Returns its tokens, and its logits if it has any."""
    _neutralise(batch)
    for name in case.inputs.keys() - {"input_ids"}:
        batch.arrays[name][0] = case.inputs[name]
    chunk, start = np.array(case.inputs["input_ids"], np.int32).tolist(), batch.arrays["start_position"][0, 0]
    if not (0 < len(chunk) <= manifest.max_chunk and 0 <= start <= manifest.max_context - len(chunk)):
        raise ValueError("a step lies outside the context")
    if (case.logits is None) == (manifest.kind == "sampler"):
        raise ValueError("only the sampler alone takes logits, and it needs them")
    if case.logits is None:
        return chunk, {}
    logits = np.full((1, 1, manifest.vocab_size), case.logits.rest, np.float32)
    logits[0, 0, list(case.logits.ids)] = case.logits.values
    return chunk, {"logits": logits}


def _neutralise(batch: Batch) -> None:
    for name, port in batch.ports.items():
        batch.arrays[name][0] = port.neutral
