"""The target for OpenVINO: weights as its compressed kernels read them, and attention that the back end can page."""

from collections.abc import Sequence

from qsample.exporter.passes import Pass
from qsample.exporter.passes.attention.cache_writes import spell_out_cache_writes
from qsample.exporter.passes.attention.plain import spell_out_attention
from qsample.exporter.passes.layers.experts import route_by_rows
from qsample.exporter.passes.weights.nbits import lower_to_nbits
from qsample.exporter.passes.weights.widen import widen
from qsample.exporter.targets.openvino.attention import name_attention, rotate_token_by_token
from qsample.exporter.targets.target import Target
from qsample.options import Options
from qsample.signature import Signature


class OpenVino(Target):
    def requires(self, options: Options) -> dict[str, str]:
        return {"openvino": "2026.5"}

    def model_passes(self, options: Options) -> Sequence[Pass]:
        passes = [route_by_rows, lower_to_nbits, widen, rotate_token_by_token, name_attention, spell_out_attention]
        return passes if options.opset == 24 else [*passes, spell_out_cache_writes]

    def encoder_passes(self, options: Options) -> Sequence[Pass]:
        return lower_to_nbits, widen

    def signature(self, standard: Signature) -> Signature:
        return standard.in_float32()


TARGET = OpenVino()
