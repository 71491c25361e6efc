"""Qualcomm's and Intel's NPUs: every shape static, no control flow, and nothing that float16 cannot hold."""

from collections.abc import Sequence
from dataclasses import replace

from qsample.errors import ParameterError
from qsample.exporter.passes import Pass
from qsample.exporter.passes.angle_tables import tabulate_angles
from qsample.exporter.passes.basic_operators import spell_out_padding, spell_out_remainders
from qsample.exporter.passes.broadcasts import expand_comparisons
from qsample.exporter.passes.experts import run_every_expert
from qsample.exporter.passes.flat_indices import flatten_cache_writes, flatten_gathers, flatten_scatters
from qsample.exporter.passes.half_attention import attend_in_half
from qsample.exporter.passes.linears import lower_to_matmul
from qsample.exporter.passes.nbits import lower_to_gpu_nbits
from qsample.exporter.passes.plain_lookups import look_up_plainly
from qsample.exporter.passes.smaller_caches import share_caches, wrap_caches
from qsample.exporter.passes.standard_norms import fuse_rms_norms
from qsample.exporter.passes.static_shapes import fold_shapes
from qsample.exporter.targets.target import IN_FLOAT32, Target
from qsample.nn.half import HalfSampler
from qsample.options import Options
from qsample.signature import Role, Signature

BATCH_SIZE, PREFILL_LENGTH = 1, 64


class Npu(Target):
    dtypes = ("float16",)
    quantizations = ("int8", "int4")
    opsets = (24,)
    lanes = 1  # the dense graph runs on the CPU
    sampler = HalfSampler
    scores = False
    keeps = (Role.CACHE,)  # a scan needs float32, and onnxruntime-qnn 2.7 silently gets a spelled convolution wrong

    def requires(self, options: Options) -> dict[str, str]:
        return {"qnn": "2.7", "openvino": "2026.5"}

    def model_passes(self, options: Options) -> Sequence[Pass]:
        return (
            run_every_expert,
            fuse_rms_norms,  # in float16 a norm's squares would overflow,
            tabulate_angles,  # and an angle would lose its fraction
            share_caches,
            wrap_caches,
            attend_in_half,
            look_up_plainly,
            lower_to_gpu_nbits,
            lower_to_matmul,
        )

    def sampler_passes(self, options: Options) -> Sequence[Pass]:
        # Qualcomm's int32 Mod is wrong.
        return flatten_gathers, flatten_scatters, spell_out_padding, spell_out_remainders

    def step_passes(self, options: Options) -> Sequence[Pass]:
        return fold_shapes, flatten_cache_writes, expand_comparisons

    def signature(self, standard: Signature) -> Signature:
        return standard.with_caches(alias="cpu")

    def stand_in(self, options: Options) -> Sequence[Pass]:
        return IN_FLOAT32 if options.dtype == "float16" else ()

    def with_defaults(self, options: Options) -> Options:
        length = options.prefill_length or min(PREFILL_LENGTH, options.max_context or PREFILL_LENGTH)
        return replace(options, batch_size=options.batch_size or BATCH_SIZE, prefill_length=length)

    def check_options(self, options: Options) -> None:
        if options.coarse_head:
            raise ParameterError(
                "--target npu cannot rescore a coarse head: leave out --coarse-head", field="coarse_head"
            )
        if not options.control_flow:
            message = "the step of --target npu has no control flow already, and is exact: leave out --no-control-flow"
            raise ParameterError(message, field="no_control_flow")


TARGET = Npu()
