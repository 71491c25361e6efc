"""How sampling parameters reach the graph."""

from collections.abc import Collection, Container
from typing import Any

from qsample.errors import ParameterError
from qsample.params.built_in import BUILT_IN, in_use
from qsample.params.declaration import Input
from qsample.params.sampling import PARAMETERS, SamplingParams


def _ports(processor: str | None) -> dict[str, Input]:
    own = {name: parameter for name, parameter in PARAMETERS.items() if parameter.processor == processor}
    return {port.name: port for name, parameter in own.items() for port in parameter.named_inputs(name)}


PORTS = _ports(None)  # those that every graph has
BUILT_IN_PORTS = {processor: _ports(processor) for processor in BUILT_IN}
_SCALARS = {
    name: port.neutral
    for ports in (PORTS, *BUILT_IN_PORTS.values())
    for name, port in ports.items()
    if port.width == 1 and name in PARAMETERS
}
_NEEDED = {
    name: [port.name for port in parameter.named_inputs(name)] + list(parameter.shared_inputs)
    for name, parameter in PARAMETERS.items()
    if parameter.processor is None
}


def port_values(params: SamplingParams, vocab_size: int) -> dict[str, float]:
    """The value for each input that holds one number for each slot. An unset parameter gives the neutral value."""
    values: dict[str, Any] = {}
    for name, neutral in _SCALARS.items():
        value = getattr(params, name)
        values[name] = neutral if value is None else value
    values["logprobs"] = params.logprobs is not None
    # Clamped, since OpenVINO's integers are inexact above 2^24. Any k from the vocabulary's size on is off.
    values["top_k"] = min(values["top_k"], vocab_size)
    return values | dict(params.extra or {})


def check_ports(params: SamplingParams, inputs: Container[str]) -> None:
    """Refuse a parameter that would have an effect, if a graph with these `inputs` cannot take it."""
    for name, needed in _NEEDED.items():
        missing = [port for port in needed if port not in inputs]
        if missing and not PARAMETERS[name].is_neutral(getattr(params, name)):
            message = f"{name} needs the input {missing[0]}, which this bundle's graph lacks. Export it again."
            raise ParameterError(message, field=name, code="unsupported_parameter")
    for processor in in_use(params):
        if (name := BUILT_IN[processor][0]) not in inputs:
            message = (
                f"{name} is not in this bundle's graph. Export it with --processor {processor}. "
                "The native back ends need that only for a model that has no program."
            )
            raise ParameterError(message, field=name, code="unsupported_parameter")


def check_extra(params: SamplingParams, settings: Collection[str]) -> None:
    """Refuse a name in `extra` that is not among the `settings` of a bundle's processors."""
    for name in params.extra or ():
        if name not in settings:
            known = f"Its settings are {', '.join(settings)}." if settings else "It was exported with no --processor."
            message = f"extra has {name!r:.60}, which is not a setting of this bundle. {known}"
            raise ParameterError(message, field="extra", code="unknown_parameter")
