"""OpenVINO: weights as its compressed kernels read them, and attention that the back end can page."""

from collections.abc import Sequence

from qsample.exporter.passes import Pass
from qsample.exporter.passes.attend_all import attend_all_plainly
from qsample.exporter.passes.experts import route_by_rows
from qsample.exporter.passes.linears import lower_to_matmul
from qsample.exporter.passes.named_attention import name_attention
from qsample.exporter.passes.nbits import lower_to_nbits
from qsample.exporter.passes.older_opset import spell_out_cache_writes
from qsample.exporter.passes.plain_attention import spell_out_attention
from qsample.exporter.passes.recurrence import spell_out_recurrences
from qsample.exporter.passes.widen import widen
from qsample.exporter.targets.target import Target
from qsample.options import Options
from qsample.signature import Signature


class OpenVino(Target):
    def requires(self, options: Options) -> dict[str, str]:
        return {"openvino": "2026.5"}

    def model_passes(self, options: Options) -> Sequence[Pass]:
        passes: list[Pass] = [route_by_rows, spell_out_recurrences, lower_to_nbits, widen]
        passes += [name_attention, spell_out_attention, attend_all_plainly, lower_to_matmul]
        return passes if options.opset == 24 else [*passes, spell_out_cache_writes]

    def encoder_passes(self, options: Options) -> Sequence[Pass]:
        return lower_to_nbits, widen, attend_all_plainly, lower_to_matmul

    def signature(self, standard: Signature) -> Signature:
        return standard.in_float32()


TARGET = OpenVino()
