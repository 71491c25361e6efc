"""TensorRT and TensorRT-RTX: standard operators, in the forms that they fuse, and a step that can be captured."""

from collections.abc import Sequence
from functools import partial

from qsample.exporter.passes import Pass
from qsample.exporter.passes.attention.cache_writes import spell_out_cache_writes
from qsample.exporter.passes.attention.smaller_caches import share_caches, wrap_long_caches
from qsample.exporter.passes.layers import norms, rotary
from qsample.exporter.passes.operators.scatters import spell_out_reductions
from qsample.exporter.targets.target import IN_FLOAT32, Target
from qsample.exporter.targets.tensorrt.attention import attend_all_fused, attend_to_live
from qsample.exporter.targets.tensorrt.by_channel import lower_by_channel
from qsample.nn.split import StepSampler
from qsample.options import Options


class TensorRT(Target):
    form = StepSampler
    rounds_again = True  # int8 in blocks is rounded again, to one scale for each channel

    def requires(self, options: Options) -> dict[str, str]:
        return {"tensorrt": "10.15", "tensorrt-rtx": "1.7"}

    def model_passes(self, options: Options) -> Sequence[Pass]:
        return (
            norms.use_standard_norms,
            rotary.use_standard_rotary,
            share_caches,
            wrap_long_caches,
            attend_to_live,  # not cross-attention: the fused kernel decodes in place only if heads share keys
            partial(spell_out_cache_writes, only_rings=True),  # TensorRT's TensorScatter cannot wrap around
            lower_by_channel,
        )

    def encoder_passes(self, options: Options) -> Sequence[Pass]:
        return norms.use_standard_norms, attend_all_fused, lower_by_channel

    def processor_passes(self, options: Options) -> Sequence[Pass]:
        return (spell_out_reductions,)

    def check_passes(self, options: Options) -> Sequence[Pass]:
        return () if options.dtype == "float32" else IN_FLOAT32


TARGET = TensorRT()
