"""ONNX Runtime's CUDA provider: its fused operators in half precision, in a step that it can capture."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass
from torch import Tensor

from qsample.exporter.editing import Builder, capacity
from qsample.exporter.passes import Pass
from qsample.exporter.passes.attention.grouped import group_attention, live_lengths
from qsample.exporter.passes.attention.plain import spell_out_attention
from qsample.exporter.passes.attention.unmasked import attend_all_by_heads
from qsample.exporter.passes.layers import norms, rotary
from qsample.exporter.passes.operators.finite_top_k import guard_top_k
from qsample.exporter.passes.weights.linears import lower_to_fused_matmul
from qsample.exporter.passes.weights.nbits import lower_to_gpu_nbits
from qsample.exporter.targets.cuda import direct_lookups
from qsample.exporter.targets.cuda.fused_experts import fuse_experts
from qsample.exporter.targets.cuda.swiglu import fuse_swiglu, spell_out_swiglu
from qsample.exporter.targets.cuda.unit_axis import drop_unit_axis
from qsample.exporter.targets.target import IN_FLOAT32, Target
from qsample.nn.split import StepSampler
from qsample.options import Options


class CudaSampler(StepSampler):
    def _top(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Take the shortlist with one TopK, since the provider divides a wide row among its threads."""
        return logits.topk(k)


def fuse_attention(model: ir.Model) -> None:
    """Use `GroupQueryAttention`, bounded by the cache's length: a capture would freeze any other bound."""
    bound = Builder(model.graph).constant(np.int32(capacity(model)))
    group_attention(model, lambda graph: live_lengths(graph)._replace(bound=bound))


def drop_shapes(model: ir.Model) -> None:
    """Remove the inferred shapes, because inference makes up names for axes that a model may also use."""
    for node in model.graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None


class Cuda(Target):
    form = CudaSampler

    def requires(self, options: Options) -> dict[str, str]:
        return {"onnxruntime-cuda": "1.32"}  # SwiGLU, and GroupQueryAttention with a count of new tokens for each row

    def model_passes(self, options: Options) -> Sequence[Pass]:
        return (
            fuse_experts,
            lower_to_gpu_nbits,
            norms.fuse_norms,
            fuse_attention,
            spell_out_attention,  # for the layers that the fused kernel refuses
            rotary.use_standard_rotary,
            fuse_swiglu,
            guard_top_k,  # a router may see NaN, since attention leaves any value in padded positions
            lower_to_fused_matmul,
        )

    def encoder_passes(self, options: Options) -> Sequence[Pass]:
        return lower_to_gpu_nbits, norms.fuse_norms, attend_all_by_heads, lower_to_fused_matmul

    def sampler_passes(self, options: Options) -> Sequence[Pass]:
        infer_shapes: Pass = ShapeInferencePass()  # the sampler's graph is recorded without them
        passes: list[Pass] = [infer_shapes, *direct_lookups.PASSES, guard_top_k]
        return [*passes, *([] if options.speculative_tokens else [infer_shapes, drop_unit_axis]), drop_shapes]

    def dense_passes(self, options: Options) -> Sequence[Pass]:
        return (guard_top_k,)

    processor_passes = dense_passes

    def check_passes(self, options: Options) -> Sequence[Pass]:
        return spell_out_swiglu, *IN_FLOAT32


TARGET = Cuda()
