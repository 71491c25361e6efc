"""The model's inputs and outputs, and what they stand for. Names are those of NVIDIA's own LLM back ends."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from qsample.errors import ParameterError, first_line
from qsample.params import PARAMETERS, SamplingParams, check_choice, updated
from qsample.runtime.request import Completion


class Tensor(NamedTuple):
    type: str  # its name in config.pbtxt, without the prefix TYPE_
    dims: tuple[int, ...] = (1,)


_TEXT, _FLAG, _COUNT = Tensor("STRING"), Tensor("BOOL"), Tensor("INT32")
_TYPES = {int: "INT32", float: "FP32", bool: "BOOL", str: "STRING"}
_THEIR_NAMES = {"stop": "stop_words", "num_beams": "beam_width", "n": "num_return_sequences"}
# The parameter that the input `guided_decoding_guide` sets, by its type. Only `grammar` has an input of its own too.
_GUIDES = {"json_schema": "json_schema", "regex": "regex", "ebnf_grammar": "grammar"}
# The sampling parameter that each input sets.
_PARAMETERS = {_THEIR_NAMES.get(name, name): name for name in PARAMETERS if name not in _GUIDES}
_JSON = ("messages", "chat_options", "logit_bias", "extra", "sampling_parameters")

INPUTS = {
    **dict.fromkeys(("text_input", "messages", "chat_options", "cache_salt", "prompt_cache_key"), _TEXT),
    **{
        name: Tensor(_TYPES[kind.flag_type], (-1,) if kind.is_list and name not in _JSON else (1,))
        for name, kind in ((name, PARAMETERS[ours].kind) for name, ours in _PARAMETERS.items())
    },
    **dict.fromkeys(("seed", "random_seed"), Tensor("UINT64")),
    **dict.fromkeys(("stream", "return_log_probs", "exclude_input_in_output"), _FLAG),
    **dict.fromkeys(("end_id", "pad_id"), _COUNT),
    **dict.fromkeys(("guided_decoding_guide_type", "guided_decoding_guide", "sampling_parameters"), _TEXT),
}
OUTPUTS = {
    **dict.fromkeys(("text_output", "finish_reason", "completion"), Tensor("STRING", (-1,))),
    "sequence_index": Tensor("INT32", (-1,)),
    "cum_log_probs": Tensor("FP32", (-1,)),
    "output_log_probs": Tensor("FP32", (-1, -1)),
}


class Inputs(NamedTuple):
    """One request, as read from its input tensors."""

    text: str | None
    messages: Any
    chat_options: dict[str, Any]
    params: SamplingParams
    stream: bool
    echoed: str  # the prompt, if the caller wants it before the output
    cache_salt: str | None
    prompt_cache_key: str | None


def read_request(tensors: Mapping[str, np.ndarray]) -> Inputs:
    """Read a request from its input tensors, which are a subset of INPUTS."""
    given = {name: _value(name, array) for name, array in tensors.items()}
    if ("text_input" in given) == ("messages" in given):
        raise ParameterError("give exactly one of text_input and messages", field="text_input")
    values = _object(given, "sampling_parameters") | {
        ours: given[name] for name, ours in _PARAMETERS.items() if name in given
    }
    params = updated(SamplingParams(), values)
    more: dict[str, Any] = {}
    if "random_seed" in given and params.seed is None:
        more["seed"] = given["random_seed"]
    if given.get("return_log_probs"):
        more["logprobs"] = params.logprobs or 0
    if given.get("end_id", -1) >= 0:
        more["stop_token_ids"] = [*(params.stop_token_ids or ()), given["end_id"]]
    if kind := given.get("guided_decoding_guide_type"):
        check_choice("guided_decoding_guide_type", kind, ("json", *_GUIDES))
        if kind == "json":
            more["json_schema"] = {"type": "object"}
        elif "guided_decoding_guide" in given:
            more[_GUIDES[kind]] = given["guided_decoding_guide"]
        else:
            message = f"the guided_decoding_guide_type {kind} needs a guided_decoding_guide"
            raise ParameterError(message, field="guided_decoding_guide")
    text, options = given.get("text_input"), _object(given, "chat_options")
    echoed = "" if given.get("exclude_input_in_output", True) else text or ""
    scope = given.get("cache_salt"), given.get("prompt_cache_key")
    return Inputs(
        text, given.get("messages"), options, updated(params, more), given.get("stream", False), echoed, *scope
    )


def _value(name: str, array: np.ndarray) -> Any:
    values = array.reshape(-1).tolist()
    try:
        values = [value.decode() if isinstance(value, bytes) else value for value in values]
        if INPUTS[name].dims == (-1,):  # NVIDIA's clients send an empty word for none
            return [value for value in values if value != ""] or None
        return json.loads(values[0]) if name in _JSON else values[0]
    except (ValueError, RecursionError) as error:
        form = "JSON" if name in _JSON else "UTF-8"
        raise ParameterError(f"{name} is not valid {form}: {first_line(error)}", field=name) from None


def _object(given: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(value := given.get(name, {}), dict):
        raise ParameterError(f"{name} must be a JSON object, got {value!r:.60}", field=name)
    return value


def write_response(
    indices: Sequence[int], texts: Sequence[str], done: Sequence[Completion] = ()
) -> dict[str, np.ndarray]:
    """Build the output tensors for these sequences. Finished ones, in `done`, also report how they ended."""

    def strings(values: Sequence[str]) -> np.ndarray:
        return np.array([value.encode() for value in values], object)

    outputs = {"text_output": strings(texts), "sequence_index": np.array(indices, np.int32)}
    if done:
        outputs["finish_reason"] = strings([each.finish_reason for each in done])
        outputs["completion"] = strings([json.dumps(asdict(each)) for each in done])
    if logprobs := [each.logprobs for each in done if each.logprobs is not None]:
        width = max(map(len, logprobs))
        outputs["output_log_probs"] = np.array([row + [0] * (width - len(row)) for row in logprobs], np.float32)
        outputs["cum_log_probs"] = outputs["output_log_probs"].sum(1)
    return {name: array[None] for name, array in outputs.items()}
