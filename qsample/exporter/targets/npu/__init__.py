"""The target for Qualcomm's and Intel's NPUs: static shapes, no control flow, and no value beyond float16's range."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from qsample.exporter.passes import Pass
from qsample.exporter.passes.attention.plain import spell_out_attention
from qsample.exporter.passes.attention.smaller_caches import share_caches, wrap_caches
from qsample.exporter.passes.layers import norms
from qsample.exporter.passes.operators.missing_kernels import spell_out_padding, spell_out_remainders
from qsample.exporter.passes.structure.static_shapes import fix_axes
from qsample.exporter.passes.weights.nbits import lower_to_gpu_nbits
from qsample.exporter.targets.npu.broadcasts import expand_comparisons
from qsample.exporter.targets.npu.flat_indices import flatten_cache_writes, flatten_gathers, flatten_scatters
from qsample.exporter.targets.npu.plain_lookups import look_up_plainly
from qsample.exporter.targets.target import IN_FLOAT32, Target
from qsample.nn.half import HalfSampler
from qsample.options import Options
from qsample.signature import Signature

BATCH_SIZE, PREFILL_LENGTH = 1, 64


class Npu(Target):
    form = HalfSampler
    lanes = 1  # the dense graph runs on the CPU
    scores = False

    def requires(self, options: Options) -> dict[str, str]:
        return {"qnn": "2.7", "openvino": "2026.5"}

    def model_passes(self, options: Options) -> Sequence[Pass]:
        return (
            norms.use_standard_norms,  # spelled out in float16, a norm's squares would overflow
            share_caches,
            wrap_caches,
            partial(spell_out_attention, in_half=True),
            look_up_plainly,
            lower_to_gpu_nbits,
        )

    def sampler_passes(self, options: Options) -> Sequence[Pass]:
        # Remainders are spelled out because int32 `Mod` is wrong in onnxruntime-qnn 2.7.
        return flatten_gathers, flatten_scatters, spell_out_padding, spell_out_remainders

    def step_passes(self, options: Options) -> Sequence[Pass]:
        return partial(fix_axes, sizes={}), flatten_cache_writes, expand_comparisons

    def signature(self, standard: Signature) -> Signature:
        return standard.with_caches(alias="cpu")

    def check_passes(self, options: Options) -> Sequence[Pass]:
        return IN_FLOAT32

    def with_defaults(self, options: Options) -> Options:
        length = options.prefill_length or min(PREFILL_LENGTH, options.max_context or PREFILL_LENGTH)
        return replace(options, batch_size=options.batch_size or BATCH_SIZE, prefill_length=length)


TARGET = Npu()
