"""The sampler as two graphs, so that a step has no control flow and can be captured or compiled for an NPU.

The step draws what the shortlist can decide. Where it cannot, it reports `Status.PENDING`, and the host runs the
dense graph on the same inputs and logits, and takes that graph's outputs for those rows. The tokens are `Sampler`'s.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from qsample.nn import dense
from qsample.nn.history import History
from qsample.nn.primitives import Tensors
from qsample.nn.sampler import Sampler
from qsample.processing import TOKEN_STATE
from qsample.signature import STEP_STATUS, Port, Signature, Status


def _pending_rows(status: Tensor) -> Tensor:
    """Whether each row of `status` [B, T] has a pending position, as [B, 1]."""
    return (status == Status.PENDING.value).float().sum(1, keepdim=True) > 0


class StepSampler(Sampler):
    branches = False

    def _resolve(self, problem: dense.Problem, pending: Tensor, tokens: Tensor, peak: Tensor, lanes: int) -> Tensors:
        return tokens, peak

    def _status(self, active: Tensor, broken: Tensor, peak: Tensor, pending: Tensor | None) -> Tensor:
        status = super()._status(active, broken, peak, pending)
        return status if pending is None else torch.where(pending, Status.PENDING.value, status)

    def _drafts_to_record(self, outputs: Mapping[str, Tensor]) -> Tensor:
        """How many drafts to record: none in a pending row, which the dense graph samples again from its start."""
        return torch.where(_pending_rows(outputs["status"]), 0, outputs["num_accepted"])


class DenseSampler(Sampler):
    """The dense graph's sampler. It starts from the state that the step left, and changes it only to record drafts."""

    def _signature(self) -> Signature:
        whole = super()._signature()
        unread = {"reset"} if self.speculative else {"reset", "input_ids"}
        status = Port(STEP_STATUS, "int32", whole.outputs[0].shape, "The step's `status`.", Status.PENDING.value)
        inputs = (*(port for port in whole.inputs if port.name not in unread), status)
        state = whole.state if self.speculative else tuple(replace(port, output=None) for port in whole.state)
        return Signature(inputs, state, whole.outputs)

    def _history(self, inputs: Mapping[str, Tensor], before: History, settled: Tensor) -> History:
        return before

    def _ring(self, inputs: Mapping[str, Tensor], settled: Tensor) -> Tensor:
        return inputs[TOKEN_STATE]

    def _active(self, inputs: Mapping[str, Tensor], position: Tensor, settled: Tensor) -> Tensor:
        return super()._active(inputs, position, settled) & _pending_rows(inputs[STEP_STATUS])
