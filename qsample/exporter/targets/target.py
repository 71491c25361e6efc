"""What a target states. The defaults suit a graph of standard operators."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import onnx_ir as ir

from qsample.exporter.passes import Pass
from qsample.exporter.passes.attend_all import attend_all_plainly
from qsample.exporter.passes.dequantize import lower_to_dequantize
from qsample.exporter.passes.linears import lower_to_fused_matmul, lower_to_matmul, mark_linears
from qsample.exporter.passes.widen import widen
from qsample.exporter.recorder import record
from qsample.nn import Sampler
from qsample.options import DTYPES, QUANTIZATIONS, Options
from qsample.signature import MAX_CHUNK, Role, Signature

# For `Target.stand_in`: compute in float32, reading the half-precision weights where they lie.
IN_FLOAT32: tuple[Pass, ...] = (mark_linears, widen, lower_to_fused_matmul)


class Target(ABC):
    dtypes: tuple[str, ...] = DTYPES  # the one that suits it best comes first
    quantizations: tuple[str, ...] = QUANTIZATIONS
    opsets: tuple[int, ...] = (24, 18)
    max_chunk = MAX_CHUNK  # most tokens that a row may bring to a step of a model. The least holds for the bundle.
    lanes = 64  # rows that take the sampler's dense path at once: many on an accelerator
    sampler: type[Sampler] = Sampler  # with a StepSampler, each step gets a dense graph beside it
    scores = True  # whether a model gets a scoring graph, for which its runtime must hand over the step's inner tensors
    keeps: tuple[Role, ...] = (Role.CACHE, Role.RECURRENT, Role.FIXED)  # the kinds of a model's state that it can have
    has_collectives = False  # whether its runtime can join the shards of --tensor-parallel
    checked_on = "onnxruntime"  # the back end that runs the export's check

    @abstractmethod
    def requires(self, options: Options) -> dict[str, str]:
        """The runtimes that can run its graphs, as back ends name them, and the least version of each."""

    @abstractmethod
    def model_passes(self, options: Options) -> Sequence[Pass]:
        """In order. They must lower every `Linear`, and every quantized weight."""

    def encoder_passes(self, options: Options) -> Sequence[Pass]:
        """The same for a speech model's encoder, which has no state."""
        return attend_all_plainly, lower_to_dequantize, lower_to_matmul

    def sampler_graph(self, sampler: Sampler, sizes: dict[str, int], options: Options) -> ir.Model:
        """`sizes` names the axes to make static."""
        return record(sampler, sizes, opset=options.opset, lanes=self.lanes)

    def sampler_passes(self, options: Options) -> Sequence[Pass]:
        return ()

    def step_passes(self, options: Options) -> Sequence[Pass]:
        """On the model and the sampler together, once their static axes have sizes."""
        return ()

    def dense_passes(self, options: Options) -> Sequence[Pass]:
        """Also for the end of a scoring graph. Neither is captured."""
        return ()

    def signature(self, standard: Signature) -> Signature:
        """Its own, given that of `model.onnx`."""
        return standard

    def stand_in(self, options: Options) -> Sequence[Pass]:
        """For the export's check: what makes its graph one that ONNX Runtime can run on a CPU, with float32 caches.

        None are needed for a graph that runs there as it is.
        """
        return ()

    def rounds_again(self, options: Options) -> bool:
        """Whether its weights are rounded apart from the quantized model's, which the check must allow for."""
        return False

    def brings(self, options: Options) -> tuple[str, ...]:
        """Other targets that a bundle gets with this one."""
        return ()

    def with_defaults(self, options: Options) -> Options:
        """`options` with those that it cannot do without filled in. They then hold for the whole bundle."""
        return options

    def check_options(self, options: Options) -> None:  # noqa: B027
        """Raise a ParameterError, with the option to use, for anything else that it cannot do."""
