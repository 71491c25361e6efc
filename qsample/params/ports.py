"""How sampling parameters reach the graph."""

from collections.abc import Container
from typing import Any

from qsample.errors import ParameterError
from qsample.params.sampling import PARAMETERS, SamplingParams

PORTS = {port.name: port for name, parameter in PARAMETERS.items() for port in parameter.named_inputs(name)}
_SCALARS = [name for name, port in PORTS.items() if port.width == 1]
_NEEDED = {
    name: [port.name for port in parameter.named_inputs(name)] + list(parameter.shared_inputs)
    for name, parameter in PARAMETERS.items()
}


def port_values(params: SamplingParams, vocab_size: int) -> dict[str, float]:
    """The value for each input that holds one number for each slot. An unset parameter gives the neutral value."""
    values: dict[str, Any] = {}
    for name in _SCALARS:
        value = getattr(params, name)
        values[name] = PORTS[name].neutral if value is None else value
    values["logprobs"] = params.logprobs is not None
    # Clamped, since OpenVINO's integers are inexact above 2^24. Any k from the vocabulary's size on is off.
    values["top_k"] = min(values["top_k"], vocab_size)
    return values


def check_ports(params: SamplingParams, inputs: Container[str]) -> None:
    """Refuse a parameter that would have an effect, if a graph with these `inputs` cannot take it."""
    for name, needed in _NEEDED.items():
        missing = [port for port in needed if port not in inputs]
        if missing and not PARAMETERS[name].is_neutral(getattr(params, name)):
            message = f"{name} needs the input {missing[0]}, which this bundle's graph lacks. Export it again."
            raise ParameterError(message, field=name, code="unsupported_parameter")
