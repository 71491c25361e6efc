"""A marker replaces a model's own code only where the two compute the same."""

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

from qsample.exporter.marking.modules import marking_modules
from qsample.exporter.marking.rotary import RotaryMarker
from qsample.nn import SamplingLM, markers
from tests.checkpoints import tiny_model


class EpsilonOutsideNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(8)), 1e-6

    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps) * self.weight


@pytest.mark.parametrize(
    ("module", "is_marked"),
    [
        (nn.LayerNorm(8), True),
        (nn.LayerNorm(8, elementwise_affine=False), True),
        (nn.LayerNorm([2, 8]), False),
        (transformers.models.gemma.modeling_gemma.GemmaRMSNorm(8), True),
        (EpsilonOutsideNorm(), False),
        (transformers.activations.NewGELUActivation(), True),
        (transformers.activations.QuickGELUActivation(), False),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_module_is_recognised_by_what_it_computes_whatever_its_weights(module, is_marked):
    x = torch.randn(3, 2, 8, generator=torch.Generator().manual_seed(0))
    with marking_modules(module):
        assert ("forward" in vars(module)) == is_marked
        for parameter in module.parameters():  # as in a later layer, which reuses the first one's trace
            parameter.data = torch.linspace(-2, 2, parameter.numel()).view_as(parameter)
        marked = module(x)
    torch.testing.assert_close(marked, module(x))


@pytest.mark.parametrize(("stretch", "rotations"), [(1, 8), (1.01, 0)])
def test_a_function_that_is_not_a_rotation_is_left_as_it_is(monkeypatch, stretch, rotations):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: torch.cat([-stretch * x[..., 8:], x[..., :8]], -1))
    decoder, calls, rotate = SamplingLM(tiny_model("llama")).decoder, [], markers.rotate
    with RotaryMarker(decoder).marking():
        monkeypatch.setattr(markers, "rotate", lambda *given: calls.append(given) or rotate(*given))
        caches = [torch.zeros(1, 2, decoder.capacity, 16) for _ in range(8)]
        one = torch.ones(1, 1, dtype=torch.int32)
        marked = decoder(one, 9 * one, one, 0 * one, caches)[1].state
    assert len(calls) == rotations
    expected = decoder(one, 9 * one, one, 0 * one, [torch.zeros_like(cache) for cache in caches])[1].state
    torch.testing.assert_close(marked, expected)
