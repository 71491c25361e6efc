import json
import pickle

import numpy as np
import pytest

from qsample import QsampleError, SamplingParams
from qsample.params import NEUTRAL_BUILT_IN, NEUTRAL_DEFAULTS, PORTS, port_values, updated, with_defaults
from qsample.signature import sampler_signature

BAD = {
    "temperature": [-0.1, float("nan"), float("inf"), "hot", True, 10**400],
    "top_k": [-2, 1.5],
    "top_p": [-0.1, 1.5],
    "min_p": [2],
    "repetition_penalty": [0, -1],
    "presence_penalty": [float("-inf")],
    "frequency_penalty": [float("nan")],
    "seed": [2**64, 0.5],
    "max_tokens": [0],
    "min_tokens": [-1],
    "ignore_eos": ["no"],
    "stop": ["", [1], 5],
    "stop_token_ids": [[-1], 5, "12"],
    "logprobs": [-1, 21],
    "logit_bias": [[1], {"x": 1}, {1: float("nan")}, dict.fromkeys(range(1025), 1)],
    "n": [0, None],
    "json_schema": [5],
    "regex": [5],
    "choices": [[], [1], "ab"],
    "bad_words": [[""], [5], [[-1]]],
    "suppress_tokens": [[-1]],
    "no_repeat_ngram_size": [-1],
    "num_beams": [0, None],
    "length_penalty": [11, 2],
    "prompt_logprobs": [-1, 21],
    "skip_special_tokens": ["no", None],
}


@pytest.mark.parametrize(
    ("name", "value"), [(name, value) for name, values in BAD.items() for value in values], ids=lambda v: str(v)[:20]
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(QsampleError, match=name) as caught:
        SamplingParams(**{name: value})
    assert isinstance(caught.value, ValueError)
    assert caught.value.field == name


def test_an_error_keeps_its_field_and_code_when_pickled():
    with pytest.raises(QsampleError) as caught:
        updated(SamplingParams(), {"top_q": 1})
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (type(caught.value), str(caught.value))
    assert (copy.field, copy.code) == ("top_q", "unknown_parameter")


def test_the_message_gives_field_range_and_value():
    with pytest.raises(ValueError, match=r"^top_p must be between 0 and 1, got 1.5$"):
        SamplingParams(top_p=1.5)


def test_numpy_numbers_and_json_keys_are_accepted():
    params = SamplingParams(seed=np.int64(3), top_p=np.float32(0.5), logit_bias={"7": 1}, stop="END")
    assert (params.seed, params.top_p, params.logit_bias, params.stop) == (3, 0.5, {7: 1.0}, ("END",))


def test_defaults_fill_only_what_is_unset():
    params = with_defaults(SamplingParams(top_k=0, max_tokens=3), {"top_k": 64, "top_p": 0.9, "min_tokens": 10})
    assert (params.top_k, params.top_p, params.min_tokens) == (0, 0.9, 3)


def test_the_neutral_values_are_those_that_dataset_folders_store():
    assert json.dumps(NEUTRAL_DEFAULTS) == (
        '{"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0, '
        '"presence_penalty": 0.0, "frequency_penalty": 0.0, "min_tokens": 0}'
    )


def test_every_port_of_a_parameter_is_an_input_of_the_graph():
    inputs = {port.name: (port.dtype, port.shape[1], port.neutral, port.doc) for port in sampler_signature(9).inputs}
    for name, port in PORTS.items():
        assert inputs[name] == (port.dtype, port.width, port.neutral, port.doc)


def test_ports_take_the_given_values_and_are_otherwise_neutral():
    values = port_values(SamplingParams(temperature=0, top_k=2**40, logprobs=0), vocab_size=100)
    built_in = {name: value for name, value in NEUTRAL_BUILT_IN.items() if name != "dry_sequence_breakers"}
    assert values == NEUTRAL_DEFAULTS | built_in | {"temperature": 0, "top_k": 100, "logprobs": True}
