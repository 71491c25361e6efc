"""ONNX Runtime's CPU provider: its fused operators, in float32 whatever the weights' type."""

from collections.abc import Sequence

from qsample import kernels
from qsample.exporter.passes import Pass
from qsample.exporter.passes.attend_all import attend_all_by_heads, attend_all_plainly
from qsample.exporter.passes.experts import route_by_rows
from qsample.exporter.passes.grouped_attention import fuse_attention
from qsample.exporter.passes.in_place_state import update_state_in_place
from qsample.exporter.passes.integer_products import lower_to_integers
from qsample.exporter.passes.linears import lower_to_fused_matmul
from qsample.exporter.passes.nbits import lower_to_nbits
from qsample.exporter.passes.norms import fuse_norms, fuse_residuals
from qsample.exporter.passes.older_opset import spell_out_cache_writes
from qsample.exporter.passes.plain_attention import spell_out_attention
from qsample.exporter.passes.recurrence import spell_out_recurrences
from qsample.exporter.passes.sink import sink_into_subgraphs
from qsample.exporter.passes.widen import widen
from qsample.exporter.targets.target import Target
from qsample.options import NATIVE, Options
from qsample.signature import Signature


class OnnxRuntime(Target):
    lanes = 1  # so that no other row pays for one that goes dense
    has_collectives = True

    def requires(self, options: Options) -> dict[str, str]:
        return {"onnxruntime": "1.32"}  # GroupQueryAttention with a count of new tokens for each row

    def model_passes(self, options: Options) -> Sequence[Pass]:
        passes = [
            route_by_rows,
            spell_out_recurrences,
            lower_to_integers,
            lower_to_nbits,
            widen,
            fuse_norms,
            fuse_residuals,
            fuse_attention,
            spell_out_attention,  # any that the fused kernel refuses
            attend_all_plainly,
            lower_to_fused_matmul,
        ]
        return passes if options.opset == 24 else [*passes, spell_out_cache_writes]

    def encoder_passes(self, options: Options) -> Sequence[Pass]:
        return lower_to_nbits, widen, attend_all_by_heads, lower_to_fused_matmul

    def sampler_passes(self, options: Options) -> Sequence[Pass]:
        return update_state_in_place, sink_into_subgraphs

    def signature(self, standard: Signature) -> Signature:
        return standard.in_float32()

    def brings(self, options: Options) -> tuple[str, ...]:
        """The native graph, if it can read this one's weights, and there are kernels here to check it."""
        shares_weights = options.tune != "throughput" and options.quantize != "fp8"
        return (NATIVE,) if shares_weights and kernels.library() else ()

    def rounds_again(self, options: Options) -> bool:
        return options.tune == "throughput"


TARGET = OnnxRuntime()
