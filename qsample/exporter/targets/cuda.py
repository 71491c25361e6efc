"""ONNX Runtime's CUDA provider: its fused operators in half precision, in a step that it can capture."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from torch import Tensor

from qsample.errors import ParameterError
from qsample.exporter.passes import Pass
from qsample.exporter.passes.attend_all import attend_all_by_heads, attend_all_plainly
from qsample.exporter.passes.direct_lookups import look_up_directly, select_by_flags
from qsample.exporter.passes.editing import Builder, capacity
from qsample.exporter.passes.experts import run_every_expert
from qsample.exporter.passes.finite_top_k import guard_top_k
from qsample.exporter.passes.fused_experts import fuse_experts
from qsample.exporter.passes.grouped_attention import Lengths, group_attention, live_lengths
from qsample.exporter.passes.linears import lower_to_fused_matmul
from qsample.exporter.passes.nbits import lower_to_gpu_nbits
from qsample.exporter.passes.norms import fuse_norms, fuse_residuals
from qsample.exporter.passes.plain_attention import spell_out_attention
from qsample.exporter.passes.recurrence import spell_out_recurrences
from qsample.exporter.passes.swiglu import fuse_swiglu, spell_out_swiglu
from qsample.exporter.passes.unit_axis import drop_unit_axis
from qsample.exporter.targets.target import IN_FLOAT32, Target
from qsample.nn.split import StepSampler
from qsample.options import Options


class CudaSampler(StepSampler):
    def _top(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The provider's own TopK divides a wide row among its threads."""
        return logits.topk(k)


def fuse_attention(model: ir.Model) -> int:
    """The bound on the rows' lengths is read on the host, and a capture would freeze it. So it is the cache's."""

    def lengths(graph: ir.Graph) -> Lengths:
        return live_lengths(graph)._replace(bound=Builder(graph).constant(np.int32(capacity(model))))

    return group_attention(model, lengths)


class Cuda(Target):
    dtypes = ("float16", "bfloat16")  # GroupQueryAttention has no others
    quantizations = ("int8", "int4")
    opsets = (24,)
    sampler = CudaSampler

    def requires(self, options: Options) -> dict[str, str]:
        return {"onnxruntime-cuda": "1.32"}  # SwiGLU, and GroupQueryAttention with a count of new tokens for each row

    def model_passes(self, options: Options) -> Sequence[Pass]:
        return (
            fuse_experts,
            run_every_expert,  # of any other mixture
            spell_out_recurrences,
            lower_to_gpu_nbits,
            fuse_norms,
            fuse_residuals,
            fuse_attention,
            spell_out_attention,  # any that the fused kernel refuses
            attend_all_plainly,
            fuse_swiglu,
            guard_top_k,  # of a router: attention leaves anything in padded positions
            lower_to_fused_matmul,
        )

    def encoder_passes(self, options: Options) -> Sequence[Pass]:
        return lower_to_gpu_nbits, attend_all_by_heads, lower_to_fused_matmul

    def sampler_passes(self, options: Options) -> Sequence[Pass]:
        passes = [look_up_directly, select_by_flags, guard_top_k]
        return passes if options.speculative_tokens else [*passes, drop_unit_axis]

    def dense_passes(self, options: Options) -> Sequence[Pass]:
        return (guard_top_k,)

    def stand_in(self, options: Options) -> Sequence[Pass]:
        return spell_out_swiglu, *IN_FLOAT32

    def check_options(self, options: Options) -> None:
        if options.prefill_length is not None:
            message = "--target cuda captures each shape as it comes, and has no use for --prefill-length: leave it out"
            raise ParameterError(message, field="prefill_length")
        if options.coarse_head:
            raise ParameterError("--target cuda has no coarse head: use --target onnxruntime", field="coarse_head")


TARGET = Cuda()
