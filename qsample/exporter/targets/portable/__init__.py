"""`model.onnx`: standard operators only."""

from collections.abc import Sequence

from qsample.exporter.passes import Pass
from qsample.exporter.passes.attention.cache_writes import spell_out_cache_writes
from qsample.exporter.passes.attention.plain import spell_out_attention
from qsample.exporter.passes.operators.finite_top_k import guard_top_k
from qsample.exporter.passes.operators.local_constants import copy_constants_into_bodies
from qsample.exporter.passes.operators.scatters import spell_out_reductions
from qsample.exporter.passes.weights.dequantize import lower_to_dequantize
from qsample.exporter.targets.portable.trip_counts import add_trip_counts
from qsample.exporter.targets.target import IN_FLOAT32, Target
from qsample.options import Options


class Portable(Target):
    def requires(self, options: Options) -> dict[str, str]:
        onnxruntime = "1.25" if options.opset == 24 else "1.18"  # the first with TensorScatter; with IR version 10
        runtimes = dict.fromkeys(("onnxruntime", "onnxruntime-cuda", "onnxruntime-tensorrt"), onnxruntime)
        if options.dtype == "bfloat16":  # the CPU provider has no kernels for it
            del runtimes["onnxruntime"]
            if options.quantize:  # nor has the CUDA provider a DequantizeLinear
                del runtimes["onnxruntime-cuda"]
        return runtimes | {"openvino": "2026.5", "tensorrt": "10.15", "tensorrt-rtx": "1.7"}

    def model_passes(self, options: Options) -> Sequence[Pass]:
        passes = [spell_out_attention, lower_to_dequantize]
        return passes if options.opset == 24 else [*passes, spell_out_cache_writes]

    def encoder_passes(self, options: Options) -> Sequence[Pass]:
        return (lower_to_dequantize,)

    def sampler_passes(self, options: Options) -> Sequence[Pass]:
        return guard_top_k, add_trip_counts, copy_constants_into_bodies

    dense_passes = sampler_passes

    def processor_passes(self, options: Options) -> Sequence[Pass]:
        return spell_out_reductions, *self.sampler_passes(options)

    def check_passes(self, options: Options) -> Sequence[Pass]:
        return IN_FLOAT32 if options.dtype == "bfloat16" else ()


TARGET = Portable()
