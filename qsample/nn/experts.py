"""A mixture of experts. In a trace its products are markers, which each target routes as well as it can."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

from qsample.errors import QsampleError

NAME = "qsample"
# Inputs: x, chosen [N, K], a stack of matrices, any weights [N, K]. x is [N, in], or [N, K, in] with a row a choice.
# The result is [N, K, out], or with weights its weighted sum [N, out].
EXPERTS = "Experts"


class _Experts(NamedTuple):
    up: Tensor  # [experts, out, in], or transposed
    activate: Callable[[Tensor], Tensor]
    down: Tensor
    is_transposed: bool
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def mix(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return (self._marked if torch.onnx.is_in_onnx_export() else self._each_in_turn)(x, chosen, weights)

    def _each_in_turn(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Run every expert on every token, so that the quantizer meets and calibrates them all."""

        def project(x: Tensor, stack: Tensor, bias: Tensor | None, expert: int) -> Tensor:
            matrix = stack[expert].T if self.is_transposed else stack[expert]
            return linear(x, matrix, None if bias is None else bias[expert])

        total = torch.zeros_like(x)
        for expert in range(len(self.down)):
            output = project(
                self.activate(project(x, self.up, self.up_bias, expert)), self.down, self.down_bias, expert
            )
            share = (weights * (chosen == expert)).sum(-1, keepdim=True)
            total = total + torch.where(share != 0, output * share, 0).to(x.dtype)  # an unchosen one may overflow
        return total

    def _marked(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        settings: dict[str, Any] = {"transposed": int(self.is_transposed)}
        weights = weights.to(x.dtype)
        marker = partial(torch.onnx.ops.symbolic, f"qsample::{EXPERTS}", attrs=settings, dtype=x.dtype)
        inner = marker((x, chosen, self.up), shape=(*chosen.shape, self.up.shape[1 + self.is_transposed]))
        if self.up_bias is not None:
            inner = inner + embedding(chosen, self.up_bias)
        total = marker((self.activate(inner), chosen, self.down, weights), shape=x.shape)
        if self.down_bias is not None:
            total = total + (embedding(chosen, self.down_bias) * weights[..., None]).sum(1)
        return total


def _mix(module: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Run a mixture of experts, with the signature of transformers' experts interface."""
    if not module.has_gate or getattr(module, "has_post_expert_norm", False):
        raise QsampleError("this model cannot be exported: its experts are not plain gated feed-forward layers")
    biases = (module.gate_up_proj_bias, module.down_proj_bias) if module.has_bias else (None, None)
    experts = _Experts(module.gate_up_proj, module._apply_gate, module.down_proj, module.is_transposed, *biases)
    return experts.mix(hidden, chosen, weights)


def _mix_weighted_inputs(block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Run Llama 4's mixture, which bypasses the experts interface and weighs an expert's input, not its output."""

    def activate(both: Tensor) -> Tensor:
        gate, up = both.chunk(2, -1)
        return block.experts.act_fn(gate) * up

    experts = _Experts(block.experts.gate_up_proj, activate, block.experts.down_proj, is_transposed=True)
    x = hidden.flatten(0, -2)
    scores, logits = block.router(x)
    total = block.shared_expert(x)
    for chosen in logits.topk(block.top_k).indices.split(1, -1):
        weight = scores.gather(1, chosen)
        total = total + experts.mix(x * weight, chosen, torch.ones_like(weight))
    return total, logits


def use_experts(model: Any) -> None:
    from transformers.integrations.moe import ExpertsInterface

    if any(hasattr(module, "_apply_gate") for module in model.modules()):
        ExpertsInterface.register(NAME, _mix)
        model.set_experts_implementation(NAME)


@contextmanager
def other_mixtures(model: Any) -> Iterator[None]:
    """Use qsample's experts, for the length of the block, in the mixtures that `use_experts` cannot reach."""
    with ExitStack() as stack:
        for block in (module for module in model.modules() if type(module).__name__ == "Llama4TextMoe"):
            block.forward = partial(_mix_weighted_inputs, block)
            stack.callback(delattr, block, "forward")
        yield
