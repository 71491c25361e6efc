"""ONNX Runtime's CPU provider: its fused operators, in float32 whatever the weights' type."""

from collections.abc import Sequence

from qsample import kernels
from qsample.exporter.passes import Pass
from qsample.exporter.passes.attention.cache_writes import spell_out_cache_writes
from qsample.exporter.passes.attention.grouped import group_attention
from qsample.exporter.passes.attention.plain import spell_out_attention
from qsample.exporter.passes.attention.unmasked import attend_all_by_heads
from qsample.exporter.passes.layers import experts, norms, rotary
from qsample.exporter.passes.weights.linears import lower_to_fused_matmul
from qsample.exporter.passes.weights.nbits import lower_to_nbits
from qsample.exporter.passes.weights.widen import widen
from qsample.exporter.targets.onnxruntime.in_place_state import update_state_in_place
from qsample.exporter.targets.onnxruntime.sink import sink_into_subgraphs
from qsample.exporter.targets.target import Target
from qsample.options import NATIVE, Options
from qsample.signature import Signature


class OnnxRuntime(Target):
    lanes = 1  # so that no other row pays for one that goes dense

    def requires(self, options: Options) -> dict[str, str]:
        return {"onnxruntime": "1.32"}  # GroupQueryAttention with a count of new tokens for each row

    def model_passes(self, options: Options) -> Sequence[Pass]:
        attention = group_attention, spell_out_attention  # the second for any layer that the fused kernel refuses
        by_opset = rotary.use_standard_rotary if options.opset == 24 else spell_out_cache_writes
        weights = experts.route_by_rows, lower_to_nbits, widen
        return *weights, norms.fuse_norms, *attention, by_opset, lower_to_fused_matmul

    def encoder_passes(self, options: Options) -> Sequence[Pass]:
        return lower_to_nbits, widen, norms.fuse_norms, attend_all_by_heads, lower_to_fused_matmul

    def sampler_passes(self, options: Options) -> Sequence[Pass]:
        return (update_state_in_place, sink_into_subgraphs) if options.control_flow else ()

    def signature(self, standard: Signature) -> Signature:
        return standard.in_float32()

    def brings(self, options: Options) -> tuple[str, ...]:
        """The native graph, if it can read this one's weights, and there are kernels here to check it."""
        return (NATIVE,) if options.quantize != "fp8" and kernels.library() else ()


TARGET = OnnxRuntime()
