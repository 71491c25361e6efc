"""How a target lowers a traced model. The defaults suit a graph of standard operators."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import onnx_ir as ir

from qsample.exporter.passes import Pass
from qsample.exporter.passes.attention.unmasked import attend_all_plainly
from qsample.exporter.passes.layers import experts, gates, norms, recurrence, rotary
from qsample.exporter.passes.weights.linears import lower_to_fused_matmul, lower_to_matmul, mark_linears
from qsample.exporter.passes.weights.widen import widen
from qsample.exporter.recorder import record
from qsample.nn import Sampler
from qsample.nn.split import StepSampler
from qsample.options import Options
from qsample.signature import Signature

# Whatever markers a target's own passes leave are then spelled out in standard operators, by these.
SPELL_OUT: tuple[Pass, ...] = (
    *(experts.run_every_expert, recurrence.spell_out_recurrences, attend_all_plainly),
    *(norms.spell_out_norms, rotary.spell_out_rotary, gates.spell_out_gates, lower_to_matmul),
)
# For `Target.check_passes`: compute in float32, reading the half-precision weights where they lie.
IN_FLOAT32: tuple[Pass, ...] = (mark_linears, widen, lower_to_fused_matmul)


class Target(ABC):
    lanes = 64  # how many rows take the sampler's dense path at once: many on an accelerator
    scores = True  # whether a model gets a scoring graph, for which its runtime must hand over the step's inner tensors
    rounds_again = False  # whether it rounds quantized weights once more, which the export's check must allow for
    form: type[Sampler] = Sampler  # the sampler in its steps. A `StepSampler` gets a dense graph beside it
    has_program = False  # whether its step is also written as a program, where it can be
    checked_on = "onnxruntime"  # the back end that runs the export's check

    @abstractmethod
    def requires(self, options: Options) -> dict[str, str]:
        """The runtimes that can run this target's graphs, as back ends name them, and the least version of each."""

    @abstractmethod
    def model_passes(self, options: Options) -> Sequence[Pass]:
        """The passes over a decoder, in order. They must lower `Attention` and every quantized weight."""

    def encoder_passes(self, options: Options) -> Sequence[Pass]:
        """The passes over an encoder of audio or of images, if the target takes such models."""
        raise NotImplementedError

    def sampler(self, options: Options) -> type[Sampler]:
        """The sampler's class for this export: `form`, unless that has control flow and none is wanted."""
        return StepSampler if self.form.branches and not options.control_flow else self.form

    def sampler_graph(self, sampler: Sampler, sizes: dict[str, int], options: Options) -> ir.Model:
        """The sampler as a graph, in which the axes named in `sizes` are static."""
        return record(sampler, sizes, opset=options.opset, lanes=self.lanes)

    def sampler_passes(self, options: Options) -> Sequence[Pass]:
        """The passes over the sampler's graph, before it is joined to the model's."""
        return ()

    def processor_passes(self, options: Options) -> Sequence[Pass]:
        """The passes over the graph of the user's processors, before it goes into a step."""
        return ()

    def step_passes(self, options: Options) -> Sequence[Pass]:
        """The passes over the model and the sampler together, once their static axes have sizes."""
        return ()

    def dense_passes(self, options: Options) -> Sequence[Pass]:
        """The passes over the dense graph, and over the end of a scoring graph. Neither is ever captured."""
        return ()

    def check_passes(self, options: Options) -> Sequence[Pass]:
        """The passes that let the export's check run a copy of the graph on a CPU, with float32 caches."""
        return ()

    def signature(self, standard: Signature) -> Signature:
        """The signature of this target's step, given that of `model.onnx`."""
        return standard

    def brings(self, options: Options) -> tuple[str, ...]:
        """The other targets that a bundle gets with this one."""
        return ()

    def with_defaults(self, options: Options) -> Options:
        """Fill in the options that this target cannot do without. They then hold for the whole bundle."""
        return options
