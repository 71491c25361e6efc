"""The target for ONNX Runtime's WebGPU provider, native or in a browser: a step that the GPU can capture whole."""

from collections.abc import Sequence

from qsample.exporter.passes import Pass
from qsample.exporter.passes.attention.cache_writes import spell_out_cache_writes
from qsample.exporter.passes.attention.plain import spell_out_attention
from qsample.exporter.passes.attention.smaller_caches import share_caches, wrap_caches
from qsample.exporter.passes.layers import experts, gates, norms, recurrence, rotary
from qsample.exporter.passes.operators import missing_kernels
from qsample.exporter.passes.operators.local_constants import copy_constants_into_bodies
from qsample.exporter.passes.weights.linears import lower_to_matmul
from qsample.exporter.passes.weights.nbits import lower_to_gpu_nbits
from qsample.exporter.targets.target import IN_FLOAT32, Target
from qsample.exporter.targets.webgpu import processors
from qsample.exporter.targets.webgpu.attention import count_padding, fuse_padded_attention
from qsample.exporter.targets.webgpu.device_sizes import count_on_device, reshape_without_arithmetic
from qsample.exporter.targets.webgpu.narrow_indices import narrow_indices
from qsample.exporter.targets.webgpu.replayable import check_replayable, compute_outputs, scatter_in_place
from qsample.nn.split import StepSampler
from qsample.options import Options

_ON_DEVICE: tuple[Pass, ...] = (count_on_device, narrow_indices, *missing_kernels.FOR_WEBGPU)


class WebGpu(Target):
    form = StepSampler

    def requires(self, options: Options) -> dict[str, str]:
        return {"webgpu": "0.4"}  # the version of onnxruntime-ep-webgpu

    def model_passes(self, options: Options) -> Sequence[Pass]:
        return [
            experts.run_every_expert,  # onnxruntime-ep-webgpu 0.4 has no MoE, and its QMoE crashes under capture
            recurrence.spell_out_recurrences,
            missing_kernels.spell_out_softplus,
            lower_to_gpu_nbits,
            norms.fuse_norms,
            fuse_padded_attention,
            share_caches,
            wrap_caches,
            spell_out_attention,  # for the layers that the fused kernel would get wrong
            spell_out_cache_writes,
            gates.spell_out_gates,
            lower_to_matmul,
            reshape_without_arithmetic,
            *_ON_DEVICE,
            rotary.use_standard_rotary,  # after `narrow_indices`, since it takes only int64 positions
            compute_outputs,
            check_replayable,
        ]

    def sampler_passes(self, options: Options) -> Sequence[Pass]:
        return *_ON_DEVICE, scatter_in_place, compute_outputs

    def processor_passes(self, options: Options) -> Sequence[Pass]:
        return processors.PASSES

    def dense_passes(self, options: Options) -> Sequence[Pass]:
        # A body that reads an outer constant may be handed it on the host where its kernel needs it on the device.
        return *missing_kernels.FOR_WEBGPU, copy_constants_into_bodies

    def check_passes(self, options: Options) -> Sequence[Pass]:
        return [count_padding] if options.dtype == "float32" else [count_padding, *IN_FLOAT32]


TARGET = WebGpu()
