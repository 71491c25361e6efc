"""Open the native-cuda back end, and the first time hold it to the CPU's kernels for a few steps, bit for bit.

The CPU goes first. So its kernels have checked the program before the GPU reads it, and its memory is free again by
then, which matters where the two share it.
"""

import gc
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from qsample import __version__, user_cache
from qsample.backends import NATIVE_CUDA, Setup
from qsample.backends.cuda.driver import Driver
from qsample.backends.native_cuda import requirements
from qsample.backends.native_cuda.compiler import keep
from qsample.backends.pages import PoolIsDry
from qsample.bundle import Bundle, Manifest
from qsample.errors import QsampleError
from qsample.options import NATIVE
from qsample.params import SamplingParams
from qsample.runtime.batch import Batch
from qsample.runtime.request import Request
from qsample.signature import IMAGE_REMAINING

# The tokens that the first two slots bring to each step. They reach each kind of kernel, and a second segment.
STEPS = ((5, 0), (1, 0), (0, 3), (1, 1), (124, 1), (1, 0))
TILE = 4  # tokens, for a model that takes images
SETTINGS = (
    SamplingParams(temperature=2.0, top_p=0.9, frequency_penalty=0.5, logprobs=1),
    SamplingParams(temperature=0.8, top_k=50, top_p=0.95, repetition_penalty=1.1, logprobs=1),
)
# The slots then begin again, with the built-in processors. They do so until each adapter has had a turn.
LATER_STEPS = ((4, 2), (1, 1))
LATER_SETTINGS = (
    replace(SETTINGS[0], repeat_last_n=3, dry_multiplier=1.5, dry_allowed_length=0, top_n_sigma=2.0, typical_p=0.9),
    replace(SETTINGS[1], xtc_probability=1.0, xtc_threshold=0.01),
)
COMPARED = ("tokens", "status", "token_logprobs", "top_ids", "top_logprobs")


def open_checked(bundle: Bundle, setup: Setup) -> Batch:
    requirements.check_bundle(bundle)
    driver, manifest = Driver(), bundle.manifest
    machine = driver.gpu(), driver("cuDriverGetVersion"), requirements.compiler_for(driver).identity
    # The kernels depend on the adapters' shapes, and not on their values.
    updates = sorted(
        {(at, lora.a.shape, lora.a.dtype.name) for own in setup.adapters.values() for at, lora in own.items()}
    )
    passed = user_cache.entry("cuda-check", (__version__, machine, manifest, setup.slots, setup.cache[:2], updates))
    if passed.exists():
        return Batch(NATIVE_CUDA, bundle, setup)

    on_cpu = setup._replace(slots=min(2, setup.slots), logits=False, cache=setup.cache._replace(kv_cache_memory=None))
    expected = list(_outputs(Batch(NATIVE, bundle, on_cpu), manifest, on_cpu.slots))
    gc.collect()
    batch = Batch(NATIVE_CUDA, bundle, setup)
    with suppress(PoolIsDry):  # a very small cache takes only the first steps
        for number, (found, wanted) in enumerate(zip(_outputs(batch, manifest, on_cpu.slots), expected, strict=True)):
            if differing := [name for name in COMPARED if found[name] != wanted[name]]:
                raise QsampleError(
                    f"{driver.gpu()} does not give the CPU's bits: {differing[0]} differ in step {number + 1} of the "
                    "check. Use --backend native, and please report this with the output of `qsample env`.",
                    field="backend",
                    code="gpu_mismatch",
                )
    for slot in range(on_cpu.slots):
        batch.restart(slot)
    keep(passed, b"")
    return batch


def _outputs(batch: Batch, manifest: Manifest, slots: int) -> Iterator[dict[str, bytes]]:
    yield from _round(batch, manifest, SETTINGS[:slots], STEPS)
    adapters: Sequence[str | None] = [*batch.adapters] or [None]
    for first in range(0, len(adapters), slots):
        for slot in range(slots):
            batch.restart(slot)
        names = [*adapters[first:], None]
        later = [replace(own, adapter=name) for own, name in zip(LATER_SETTINGS[:slots], names, strict=False)]
        yield from _round(batch, manifest, later, LATER_STEPS)


def _round(
    batch: Batch, manifest: Manifest, settings: Sequence[SamplingParams], steps: Sequence[tuple[int, int]]
) -> Iterator[dict[str, bytes]]:
    slots = len(settings)
    random, room = np.random.default_rng(0), [batch.max_context] * slots
    widths, logits = manifest.signature.token_widths, (slots, 1, manifest.vocab_size)
    for slot in range(slots):
        batch.admit(slot, Request([], 1, settings[slot], slot, frozenset(), 0))
    for wanted in steps:
        counts = [min(count, left, manifest.max_chunk) for count, left in zip(wanted, room, strict=False)]
        if any(counts):
            room = [left - count for left, count in zip(room, counts, strict=True)]
            chunks = [random.integers(manifest.num_valid, size=count).tolist() for count in counts]
            moving = {"logits": random.standard_normal(logits, np.float32)} if manifest.kind == "sampler" else {}
            by_token = {}
            for row, count in enumerate(counts):
                by_token[row] = {
                    name: random.standard_normal((count, size), np.float32) for name, size in widths.items()
                }
                if IMAGE_REMAINING in widths:  # its last few tokens are a tile
                    by_token[row][IMAGE_REMAINING][:, 0] = [left * (left <= TILE) for left in range(count, 0, -1)]
            outputs = batch.run(range(slots), chunks, moving, by_token=by_token)
            yield {name: outputs[name].tobytes() for name in COMPARED}
