import numpy as np
import pytest

from qsample import QsampleError, SamplingParams
from qsample.params import with_defaults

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
}


@pytest.mark.parametrize(
    ("name", "value"), [(name, value) for name, values in BAD.items() for value in values], ids=lambda v: str(v)[:20]
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(QsampleError, match=name) as caught:
        SamplingParams(**{name: value})
    assert isinstance(caught.value, ValueError)


def test_the_message_gives_field_range_and_value():
    with pytest.raises(ValueError, match=r"^top_p must be between 0 and 1, got 1.5$"):
        SamplingParams(top_p=1.5)


def test_numpy_numbers_and_json_keys_are_accepted():
    params = SamplingParams(seed=np.int64(3), top_p=np.float32(0.5), logit_bias={"7": 1}, stop="END")
    assert (params.seed, params.top_p, params.logit_bias, params.stop) == (3, 0.5, {7: 1.0}, ("END",))


def test_defaults_fill_only_what_is_unset():
    params = with_defaults(SamplingParams(top_k=0, max_tokens=3), {"top_k": 64, "top_p": 0.9, "min_tokens": 10})
    assert (params.top_k, params.top_p, params.min_tokens) == (0, 0.9, 3)
