"""Find the modules that are norms or activations, and the torch functions that are activations."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from functools import partial
from inspect import signature
from itertools import product
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from qsample.nn import markers

Form = Callable[..., Tensor]  # what may replace a module's method. It takes the module, then the method's arguments
_FUNCTIONS = {functional.silu: "silu", functional.gelu: "gelu", torch.sigmoid: "sigmoid", Tensor.sigmoid: "sigmoid"}


class MarkingActivations(TorchFunctionMode):
    """Within a trace, turns each call of one of torch's activation functions into a marker.

    It also skips casts that change nothing, which torch would spend as long on as on any other node.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (Tensor.to, Tensor.type_as, Tensor.float):
            named = [getattr(each, "dtype", each) for each in (*args[1:], *kwargs.values())] or [torch.float32]
            if "copy" not in kwargs and all(each == args[0].dtype for each in named if type(each) is torch.dtype):
                return args[0]
        if function not in _FUNCTIONS or kwargs.get("inplace"):
            return function(*args, **kwargs)
        return markers.activate(args[0], "gelu_tanh" if kwargs.get("approximate") == "tanh" else _FUNCTIONS[function])


def _norm(offset: bool, centred: bool, gate_first: bool, module: Any, x: Tensor, gate: Tensor | None = None) -> Tensor:
    """The usual forms of a norm. With `offset` it scales by one plus its weight, in float32, as Gemma's does."""
    epsilon = getattr(module, "eps", None) or getattr(module, "variance_epsilon", 1e-5)
    weight, bias, dtype = getattr(module, "weight", None), getattr(module, "bias", None), x.dtype
    if gate is not None and gate_first:
        x = x.float() * markers.activate(gate.float(), "silu")
    if offset and weight is not None:
        x, weight = x.float(), weight.float() + 1
    group = getattr(module, "group_size", None) or x.shape[-1]
    if weight is not None and group == x.shape[-1]:
        x = markers.normalize(x, weight.to(x.dtype), epsilon, bias, centred)
    else:
        groups = x if group == x.shape[-1] else x.unflatten(-1, (-1, group))
        x = markers.normalize(groups, torch.ones(group, dtype=x.dtype), epsilon, None, centred).reshape_as(x)
        x = x if weight is None else x * weight
    if gate is not None and not gate_first:
        x = x.float() * markers.activate(gate.float(), "silu")
    return x.to(dtype)


def _clamped_gate(module: Any, both: Tensor) -> Tensor:
    return markers.gate_clamped(both[..., ::2], both[..., 1::2], module.alpha, module.limit)


def _norm_form(module: nn.Module) -> Form | None:
    trial = deepcopy(module).float()
    for seed, parameter in enumerate(trial.parameters(), 3):  # weights of all ones or zeros would fit several forms
        parameter.data = _random(*parameter.shape, seed=seed)
    width = next((len(parameter) for parameter in trial.parameters()), getattr(trial, "normalized_shape", [16])[-1])
    given = [_random(4, width, seed=1) * torch.logspace(-4, 1, 4)[:, None]]  # only small rows show the epsilon
    if "gate" in signature(trial.forward).parameters:
        given.append(_random(4, width, seed=2))
    forms: list[Form] = [partial(_norm, a, b, c) for a, b, c in product((False, True), repeat=3)]
    return _first_equal(forms, trial, "forward", given)


def _random(*shape: int, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _first_equal(forms: list[Form], module: nn.Module, method: str, given: list[Tensor]) -> Form | None:
    for form in forms:
        with suppress(AttributeError, RuntimeError, TypeError):  # the module lacks what this form needs
            if torch.allclose(form(module, *given), getattr(module, method)(*given), rtol=1e-4, atol=1e-5):
                return form
    return None


def _recognise(module: nn.Module) -> tuple[str, Form | None]:
    """Which of the module's methods a marker could replace, and the form that does, if one does."""
    name, ramp = type(module).__name__, [torch.linspace(-12, 12, 64).view(2, -1)]
    if hasattr(module, "_apply_gate"):
        return "_apply_gate", _first_equal([_clamped_gate], module, "_apply_gate", ramp)
    if "GELU" in name:  # such as GPT-2's, which writes the approximation out
        return "forward", _first_equal([lambda _, x: markers.activate(x, "gelu_tanh")], module, "forward", ramp)
    return "forward", _norm_form(module) if "Norm" in name and not list(module.children()) else None


@contextmanager
def marking_modules(model: nn.Module) -> Iterator[None]:
    """While this lasts, a trace of `model` has markers for the modules that are norms or activations."""
    with ExitStack() as stack:
        for module in model.modules():
            method, form = _recognise(module)
            if form is not None:
                stack.enter_context(patch.object(module, method, partial(form, module)))
        yield
