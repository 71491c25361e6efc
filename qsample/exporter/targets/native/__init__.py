"""qsample's own CPU kernels. It comes with the `onnxruntime` target, and reads that graph's weights."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from qsample import kernels
from qsample.exporter.passes import Pass
from qsample.exporter.passes.attention.smaller_caches import share_caches, wrap_caches_natively
from qsample.exporter.passes.layers.recurrence import spell_out_recurrences
from qsample.exporter.passes.weights.linears import mark_linears
from qsample.exporter.passes.weights.nbits import lower_to_nbits
from qsample.exporter.passes.weights.widen import widen
from qsample.exporter.targets.native.attention import attend_natively
from qsample.exporter.targets.native.chains import chain_operations
from qsample.exporter.targets.native.cross_attention import attend_all_natively, lay_out_natively
from qsample.exporter.targets.native.fixed_rounding import sum_in_one_order, take_logarithms_natively
from qsample.exporter.targets.native.linears import look_up_natively, pack_biases, project_natively, route_natively
from qsample.exporter.targets.native.program.fusing import fuse_whole
from qsample.exporter.targets.native.recurrence import convolve_natively, recur_natively
from qsample.exporter.targets.native.rows import compute_rows_natively
from qsample.exporter.targets.native.sampler import native_sampler, score_natively
from qsample.exporter.targets.onnxruntime import OnnxRuntime
from qsample.kernels import GROUP
from qsample.nn import Sampler
from qsample.options import NATIVE, Options
from qsample.signature import Port, Role, Signature

_GROUPED = (Role.CACHE, Role.FIXED)


class Native(OnnxRuntime):
    checked_on = NATIVE
    has_program = True

    def requires(self, options: Options) -> dict[str, str]:
        return {NATIVE: kernels.VERSION}

    def model_passes(self, options: Options) -> Sequence[Pass]:
        return [
            mark_linears,  # the mixing of a coarse head's input
            lower_to_nbits,
            widen,
            convolve_natively,
            recur_natively,
            spell_out_recurrences,  # any whose size the kernel refuses
            pack_biases,
            share_caches,
            wrap_caches_natively,
            attend_natively,
            attend_all_natively,
            route_natively,
            project_natively,
            look_up_natively,
            compute_rows_natively,
            fuse_whole,
            sum_in_one_order,  # this and the next are for a graph that keeps its stock nodes
            take_logarithms_natively,
            chain_operations,
        ]

    def encoder_passes(self, options: Options) -> Sequence[Pass]:
        natively = lay_out_natively, attend_all_natively, project_natively, compute_rows_natively
        return lower_to_nbits, widen, *natively, chain_operations

    def sampler(self, options: Options) -> type[Sampler]:
        """The native sampler is one operator, so it has no control flow in any case."""
        return Sampler

    def sampler_graph(self, sampler: Sampler, sizes: dict[str, int], options: Options) -> ir.Model:
        return native_sampler(sampler, sizes, options.opset)

    def sampler_passes(self, options: Options) -> Sequence[Pass]:
        return ()

    def dense_passes(self, options: Options) -> Sequence[Pass]:
        return (score_natively,)  # its sampler needs no dense graph

    def signature(self, standard: Signature) -> Signature:
        state = standard.in_float32().state
        return replace(standard, state=tuple(_in_groups(port) if port.role in _GROUPED else port for port in state))


def _in_groups(cache: Port) -> Port:
    batch, heads, length, size = cache.shape[0], *map(int, cache.shape[1:])
    groups = -(-length // GROUP)
    if "key" in cache.name:
        return replace(cache, shape=(batch, heads, groups, size, GROUP), time_step=GROUP)
    return replace(cache, shape=(batch, heads, groups * GROUP, -(-size // GROUP) * GROUP))


TARGET = Native()
