"""TensorRT and TensorRT-RTX: standard operators, in the forms that they fuse, and a step that can be captured."""

from collections.abc import Sequence

from qsample.errors import ParameterError
from qsample.exporter.passes import Pass
from qsample.exporter.passes.attend_all import attend_all_fused, attend_all_plainly
from qsample.exporter.passes.by_channel import lower_by_channel
from qsample.exporter.passes.experts import run_every_expert
from qsample.exporter.passes.linears import lower_to_matmul
from qsample.exporter.passes.live_attention import attend_to_live
from qsample.exporter.passes.older_opset import spell_out_ring_writes
from qsample.exporter.passes.recurrence import spell_out_recurrences
from qsample.exporter.passes.smaller_caches import share_caches, wrap_long_caches
from qsample.exporter.passes.standard_norms import fuse_rms_norms
from qsample.exporter.passes.standard_rotary import fuse_rotary
from qsample.exporter.targets.target import IN_FLOAT32, Target
from qsample.nn.split import StepSampler
from qsample.options import Options


class TensorRT(Target):
    dtypes = ("float16", "bfloat16", "float32")  # attention is fused in the first two
    opsets = (24,)
    sampler = StepSampler
    has_collectives = True

    def requires(self, options: Options) -> dict[str, str]:
        return {"tensorrt": "10.15", "tensorrt-rtx": "1.7"}

    def model_passes(self, options: Options) -> Sequence[Pass]:
        return (
            run_every_expert,
            spell_out_recurrences,
            fuse_rms_norms,
            fuse_rotary,
            share_caches,
            wrap_long_caches,
            attend_to_live,
            attend_all_plainly,  # to audio: the fused kernel decodes in place only if heads share keys
            spell_out_ring_writes,  # its TensorScatter is linear only
            lower_by_channel,
            lower_to_matmul,
        )

    def encoder_passes(self, options: Options) -> Sequence[Pass]:
        return attend_all_fused, attend_all_plainly, lower_by_channel, lower_to_matmul

    def stand_in(self, options: Options) -> Sequence[Pass]:
        return () if options.dtype == "float32" else IN_FLOAT32

    def rounds_again(self, options: Options) -> bool:
        return options.quantize in ("int8", "int4")

    def check_options(self, options: Options) -> None:
        if options.coarse_head:
            message = "--target tensorrt would hold a coarse head beside the 8-bit one: leave out --coarse-head"
            raise ParameterError(message, field="coarse_head")


TARGET = TensorRT()
