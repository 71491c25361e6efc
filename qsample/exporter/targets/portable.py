"""`model.onnx`: standard operators only."""

from collections.abc import Sequence

from qsample.exporter.passes import Pass
from qsample.exporter.passes.attend_all import attend_all_plainly
from qsample.exporter.passes.dequantize import lower_to_dequantize
from qsample.exporter.passes.experts import run_every_expert
from qsample.exporter.passes.finite_top_k import guard_top_k
from qsample.exporter.passes.linears import lower_to_matmul
from qsample.exporter.passes.local_constants import copy_constants_into_bodies
from qsample.exporter.passes.older_opset import spell_out_cache_writes
from qsample.exporter.passes.plain_attention import spell_out_attention
from qsample.exporter.passes.recurrence import spell_out_recurrences
from qsample.exporter.passes.trip_counts import add_trip_counts
from qsample.exporter.targets.target import IN_FLOAT32, Target
from qsample.options import Options


class Portable(Target):
    has_collectives = True

    def requires(self, options: Options) -> dict[str, str]:
        onnxruntime = "1.25" if options.opset == 24 else "1.18"  # the first with TensorScatter; with IR version 10
        runtimes = dict.fromkeys(("onnxruntime", "onnxruntime-cuda", "onnxruntime-tensorrt"), onnxruntime)
        if options.dtype == "bfloat16":  # the CPU provider has no kernels for it
            del runtimes["onnxruntime"]
            if options.quantize:  # nor has the CUDA provider a DequantizeLinear
                del runtimes["onnxruntime-cuda"]
        return runtimes | {"openvino": "2026.5", "tensorrt": "10.15", "tensorrt-rtx": "1.7"}

    def model_passes(self, options: Options) -> Sequence[Pass]:
        passes: list[Pass] = [run_every_expert, spell_out_recurrences, spell_out_attention, attend_all_plainly]
        passes += [lower_to_dequantize, lower_to_matmul]
        return passes if options.opset == 24 else [*passes, spell_out_cache_writes]

    def sampler_passes(self, options: Options) -> Sequence[Pass]:
        return guard_top_k, add_trip_counts, copy_constants_into_bodies

    def stand_in(self, options: Options) -> Sequence[Pass]:
        return IN_FLOAT32 if options.dtype == "bfloat16" else ()


TARGET = Portable()
