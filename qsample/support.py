"""What each target takes. The export's refusals and the manual's support matrix both come from this table."""

from collections.abc import Mapping
from typing import NamedTuple

from qsample.signature import MAX_CHUNK, Role

DTYPES = ("float32", "float16", "bfloat16")
QUANTIZATIONS = ("int8", "int4", "fp8")


class Support(NamedTuple):
    """One target's row of the table."""

    backend: str  # the back end that its graphs are made for
    lacks: Mapping[str, str]  # the export options that it refuses, each with the reason that the user is given
    dtypes: tuple[str, ...] = DTYPES  # the one that suits it best comes first
    quantizations: tuple[str, ...] = QUANTIZATIONS
    opsets: tuple[int, ...] = (24, 18)
    state: tuple[Role, ...] = (Role.CACHE, Role.RECURRENT, Role.FIXED)  # the kinds of state that its models may have
    max_chunk: int = MAX_CHUNK  # the most tokens that one slot may bring to a step
    takes_images: bool = False  # if not, a model's vision tower is left out
    zero_points: bool = True  # whether it takes the zero points and negative scales of a quantized checkpoint


_NO_LOOP = {"return_probs": "has no Loop, which the whole distribution needs"}
_NO_COLLECTIVES = {"tensor_parallel": "has no collectives, so only --pipeline-parallel can split a model"}
_ANY_SHAPE = "captures each shape as it comes"

# Each target also has a folder of its name in exporter/targets.
SUPPORT = {
    "portable": Support("onnxruntime", {}, takes_images=True),
    "onnxruntime": Support("onnxruntime", {}, takes_images=True),
    "tensorrt": Support(
        "tensorrt",
        _NO_LOOP | {"coarse_head": "would hold a coarse head beside the 8-bit one"},
        dtypes=("float16", "bfloat16", "float32"),  # attention is fused in the first two
        opsets=(24,),
        zero_points=False,
    ),
    "cuda": Support(
        "onnxruntime-cuda",
        _NO_LOOP | _NO_COLLECTIVES | {"prefill_length": _ANY_SHAPE, "coarse_head": "has no coarse head"},
        dtypes=("float16", "bfloat16"),  # GroupQueryAttention has no others
        quantizations=("int8", "int4"),
        opsets=(24,),
    ),
    "webgpu": Support(
        "webgpu",
        _NO_LOOP
        | _NO_COLLECTIVES
        | {"batch_size": _ANY_SHAPE, "prefill_length": _ANY_SHAPE, "coarse_head": "cannot replay a coarse head"},
        dtypes=("float16", "float32"),
        quantizations=("int8", "int4"),
        opsets=(24,),
        state=(Role.CACHE, Role.RECURRENT),
        max_chunk=31,  # from 32 on, onnxruntime-ep-webgpu 0.4 takes a kernel that is silently wrong on some drivers
    ),
    "openvino": Support("openvino", _NO_COLLECTIVES),
    "npu": Support(
        "qnn",
        _NO_LOOP | _NO_COLLECTIVES | {"coarse_head": "cannot rescore a coarse head"},
        dtypes=("float16",),
        quantizations=("int8", "int4"),
        opsets=(24,),
        state=(Role.CACHE,),  # a scan needs float32, and onnxruntime-qnn 2.7 silently gets a convolution wrong
        zero_points=False,
    ),
}
