"""ONNX Runtime's WebGPU provider, native or in a browser: a step that is all on the device, and can be captured."""

from collections.abc import Sequence

from qsample.errors import ParameterError
from qsample.exporter.passes import Pass
from qsample.exporter.passes.angle_tables import tabulate_angles
from qsample.exporter.passes.basic_operators import (
    pick_in_float32,
    spell_out_logic,
    spell_out_padding,
    spell_out_remainders,
    spell_out_softplus,
)
from qsample.exporter.passes.device_sizes import count_on_device, reshape_without_arithmetic
from qsample.exporter.passes.experts import run_every_expert
from qsample.exporter.passes.linears import lower_to_matmul
from qsample.exporter.passes.local_constants import copy_constants_into_bodies
from qsample.exporter.passes.narrow_indices import narrow_indices
from qsample.exporter.passes.nbits import lower_to_gpu_nbits
from qsample.exporter.passes.norms import fuse_norms, fuse_residuals
from qsample.exporter.passes.older_opset import spell_out_cache_writes
from qsample.exporter.passes.padded_attention import count_padding, fuse_padded_attention
from qsample.exporter.passes.plain_attention import spell_out_attention
from qsample.exporter.passes.recurrence import spell_out_recurrences
from qsample.exporter.passes.replayable import check_replayable, compute_outputs, scatter_in_place
from qsample.exporter.passes.smaller_caches import share_caches, wrap_caches
from qsample.exporter.targets.target import IN_FLOAT32, Target
from qsample.nn.split import StepSampler
from qsample.options import Options
from qsample.signature import Role

_WITH_KERNELS: tuple[Pass, ...] = (spell_out_logic, spell_out_padding, spell_out_remainders, pick_in_float32)
_ON_DEVICE: tuple[Pass, ...] = (count_on_device, narrow_indices, *_WITH_KERNELS)


class WebGpu(Target):
    dtypes = ("float16", "float32")
    quantizations = ("int8", "int4")
    opsets = (24,)
    sampler = StepSampler
    keeps = (Role.CACHE, Role.RECURRENT)
    # From 32 tokens on, onnxruntime-ep-webgpu 0.4 takes an attention kernel that is silently wrong on some drivers.
    max_chunk = 31

    def requires(self, options: Options) -> dict[str, str]:
        return {"webgpu": "0.4"}  # of onnxruntime-ep-webgpu

    def model_passes(self, options: Options) -> Sequence[Pass]:
        return [
            run_every_expert,  # onnxruntime-ep-webgpu 0.4 has no MoE, and its QMoE crashes under capture
            spell_out_recurrences,
            spell_out_softplus,
            lower_to_gpu_nbits,
            fuse_norms,
            fuse_residuals,
            fuse_padded_attention,
            share_caches,
            wrap_caches,
            spell_out_attention,  # any that the fused kernel would get wrong
            spell_out_cache_writes,
            tabulate_angles,
            lower_to_matmul,
            reshape_without_arithmetic,
            *_ON_DEVICE,
            compute_outputs,
            check_replayable,
        ]

    def sampler_passes(self, options: Options) -> Sequence[Pass]:
        return *_ON_DEVICE, scatter_in_place, compute_outputs

    def dense_passes(self, options: Options) -> Sequence[Pass]:
        # A body that reads an outer constant may be handed it on the host where its kernel needs it on the device.
        return *_WITH_KERNELS, copy_constants_into_bodies

    def stand_in(self, options: Options) -> Sequence[Pass]:
        return [count_padding] if options.dtype == "float32" else [count_padding, *IN_FLOAT32]

    def check_options(self, options: Options) -> None:
        refused = {
            "batch_size": (options.batch_size, "captures each shape as it comes"),
            "prefill_length": (options.prefill_length, "captures each shape as it comes"),
            "no_control_flow": (not options.control_flow, "has a step with no control flow that is exact"),
            "coarse_head": (options.coarse_head, "cannot replay the rescoring of a coarse head"),
        }
        for keyword, (is_set, reason) in refused.items():
            if is_set:
                flag = "--" + keyword.replace("_", "-")
                raise ParameterError(f"--target webgpu {reason}: leave out {flag}", field=keyword)


TARGET = WebGpu()
