"""Real models' launches with no weights and no GPU: an exported program, given other sizes and weights of any type."""

import ml_dtypes
import numpy as np

from qsample.backends.native_cuda import step
from qsample.backends.native_cuda.adapters import Updates
from qsample.backends.native_cuda.launches import Buffer
from qsample.backends.native_cuda.lowering import lower
from qsample.backends.native_cuda.sampler import SamplerLaunches
from qsample.backends.native_cuda.schedule import Model
from qsample.backends.native_cuda.weights import Weights
from qsample.backends.page_layout import PageLayout
from qsample.backends.programs import layouts
from qsample.bundle import Bundle
from qsample.bundle.layout import row_shape
from qsample.bundle.program import read_program

SEGMENTS = 1024
UNREAD = ("input_ids", "start_position", "num_tokens")
# What becomes of each length of a constant's axis, and of attention's settings.
LLAMA_8B = {576: 4096, 960: 6144, 1536: 14336, 3072: 28672, 49152: 128256, 32: 64}
LLAMA_8B |= {"heads": 32, "kv_heads": 8, "size": 128, "key_at": 4096, "value_at": 5120}
TINY_GEMMA = {"intermediate_size": 160, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA_270M = {64: 640, 128: 1024, 192: 1536, 160: 2048, 320: 262144, "gate": 4096, 32: 256, 16: 128}
GEMMA_270M |= {"size": 256, "key_at": 1024, "value_at": 1280}


def resize(program, constants, sizes, weights):
    for name, array in constants.items():
        if not sizes.keys().isdisjoint(array.shape):
            constants[name] = np.broadcast_to(np.float32(0), [sizes.get(length, length) for length in array.shape])
    for operation in program.operations:
        if operation["kind"] == "attention":
            operation |= {name: sizes[name] for name in operation if name in sizes}
        if operation["kind"] not in ("linear", "lookup"):
            continue
        name = program.inputs[operation["weight"]].name
        rows, columns = constants.setdefault(f"floats of {name}", constants[name]).shape
        rows = sizes.get("gate", rows) if "gate" in operation else rows
        if weights == "bfloat16":
            constants[name] = np.broadcast_to(ml_dtypes.bfloat16(0), (rows, columns))
            continue
        bits, block = {"int8": (8, 32), "int4": (4, 64)}[weights]
        constants[name] = np.broadcast_to(np.uint8(0), (rows, columns // block, block * bits // 8))
        scales = f"scales of {rows} by {columns}"  # in the place of a cache, which a program does not read
        if scales not in constants:
            next(each for each in program.inputs if "_cache_" in each.name or each.name in UNREAD).name = scales
            constants[scales] = np.broadcast_to(np.float16(0), (rows, columns // block))
        operation |= {"bits": bits, "scales": [each.name for each in program.inputs].index(scales)}


def launches_of(folder, slots, sizes=None, weights=None, cache_type="float16", rank=0):
    """By bucket, with one that scores. With a `rank`, adapters change every matrix."""
    bundle = Bundle(folder)
    program, constants = read_program(bundle)
    if weights:
        resize(program, constants, sizes or {}, weights)
    vocab = (sizes or {}).get(bundle.manifest.vocab_size, bundle.manifest.vocab_size)
    sampler = SamplerLaunches(Buffer, slots, 1, vocab, program.sampler | {"num_valid": vocab})
    layout = PageLayout(program.operations, len(program.inputs), cache_type)
    state = {
        port.name: (Buffer(), row_shape(port)) for port in layouts(bundle.manifest, bundle.manifest.processing)[0].ports
    }
    tables = [Buffer(12 * SEGMENTS) for _ in layout.groups]
    model = Model(
        program, constants, Weights(lambda *_: Buffer()), Buffer(), Buffer(), state, layout, tables, tables, Buffer()
    )
    if rank:
        updates = {module.operation: Updates(Buffer(), rank) for module in program.modules}
        model = model._replace(updates=updates, adapters=Buffer())
    found = {}
    for bucket in [*step.usual_buckets(slots, 1), step.Bucket.of(256, slots, 1, scores=True)]:
        launches, made = lower(model, bucket, {})
        found[bucket] = launches + sampler.launches(
            bucket.runs, made["logits"].buffer, Buffer() if bucket.scores else None
        )
    return found
