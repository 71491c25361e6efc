"""qsample's own CPU kernels. It comes with the `onnxruntime` target, and reads that graph's weights."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from qsample import kernels
from qsample.exporter.native_sampler import native_sampler
from qsample.exporter.passes import Pass
from qsample.exporter.passes.angle_tables import tabulate_angles
from qsample.exporter.passes.attend_all import attend_all_natively, lay_out_natively
from qsample.exporter.passes.chains import chain_steps
from qsample.exporter.passes.fixed_rounding import sum_in_one_order, take_logarithms_natively
from qsample.exporter.passes.linears import mark_linears
from qsample.exporter.passes.native_attention import attend_natively
from qsample.exporter.passes.native_linears import pack_biases, project_natively, route_natively
from qsample.exporter.passes.native_recurrence import convolve_natively, recur_natively
from qsample.exporter.passes.native_rows import add_natively, normalize_natively
from qsample.exporter.passes.native_scorer import score_natively
from qsample.exporter.passes.nbits import lower_to_nbits
from qsample.exporter.passes.norms import fuse_norms
from qsample.exporter.passes.recurrence import spell_out_recurrences
from qsample.exporter.passes.smaller_caches import share_caches, wrap_caches_natively
from qsample.exporter.passes.widen import widen
from qsample.exporter.targets.onnxruntime import OnnxRuntime
from qsample.kernels import GROUP
from qsample.nn import Sampler
from qsample.options import NATIVE, Options
from qsample.signature import Port, Role, Signature

_GROUPED = (Role.CACHE, Role.FIXED)


class Native(OnnxRuntime):
    checked_on = NATIVE

    def requires(self, options: Options) -> dict[str, str]:
        return {NATIVE: kernels.VERSION}

    def model_passes(self, options: Options) -> Sequence[Pass]:
        return [
            mark_linears,  # a coarse head's rotation
            lower_to_nbits,
            widen,
            convolve_natively,
            recur_natively,
            spell_out_recurrences,  # any whose size the kernel refuses
            fuse_norms,
            pack_biases,
            share_caches,
            wrap_caches_natively,
            attend_natively,
            attend_all_natively,
            tabulate_angles,  # any that are left: the stock Sin and Cos round by an angle's place in the step
            route_natively,
            project_natively,
            normalize_natively,
            add_natively,
            sum_in_one_order,
            take_logarithms_natively,
            chain_steps,
        ]

    def encoder_passes(self, options: Options) -> Sequence[Pass]:
        return lower_to_nbits, widen, lay_out_natively, attend_all_natively, project_natively, add_natively, chain_steps

    def sampler_graph(self, sampler: Sampler, sizes: dict[str, int], options: Options) -> ir.Model:
        """The operator is the exact sampler, so one that truncates keeps its stock nodes."""
        if not options.control_flow:
            return super().sampler_graph(sampler, sizes, options)
        return native_sampler(sampler, sizes, options.opset)

    def sampler_passes(self, options: Options) -> Sequence[Pass]:
        if options.control_flow:
            return ()
        return *super().sampler_passes(options), sum_in_one_order, take_logarithms_natively, chain_steps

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
