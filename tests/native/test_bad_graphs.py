"""A graph may come from a stranger. Whatever it holds, the kernels answer or refuse."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from tests.native import cases, draws, scores

REFUSALS = (Fail, InvalidArgument, RuntimeException)
INT4, DECODING = "linear, int4, 2 tokens", "attention, decoding"
NUMBERS = st.sampled_from([-(2**31), -1, 0, 1, 2, 3, 4, 5, 8, 16, 303, 304, 1024, 4096, 2**25, 2**31 - 1])
TYPES = st.sampled_from([np.float32, np.float16, np.uint8, np.int32, np.int64, bool])


def change(case, name, new):
    for group in (case.constants, case.feeds):
        if name in group and callable(new):
            group[name] = np.asarray(new(group[name]), order="C")
            return
    case.settings[name] = new


@pytest.mark.parametrize(
    ("step", "name", "new", "reason"),
    [
        (INT4, "kind", "convolution", "kind is not one that these kernels know"),
        (INT4, "x", 9, "x must be from 0 to 3"),
        (INT4, "weight", 3, "weight must be a constant"),
        (INT4, "out", None, "no step writes output 0"),
        (INT4, "bits", 5, "weight must have 4 or 8 bits"),
        (INT4, "x", lambda x: x[..., 1:], "x and weight differ in width"),
        (INT4, "x", lambda x: x[:, :0], "empty or huge"),
        (INT4, "x", lambda x: x.astype(np.float16), "not float32"),
        (INT4, "scales", lambda x: x[1:], "axis 0 of scales must be 70, not 69"),
        ("linear, int4 with zeros, 2 tokens", "zeros", lambda x: x[:, 1:], "axis 1 of zeros must be 2, not 1"),
        ("lookup, int8 with zeros", "zeros", lambda x: x[1:], "axis 0 of zeros must be 70, not 69"),
        ("experts, int4 with zeros, 7 tokens, 1", "zeros.3", None, "must have zeros, or none"),
        (INT4, "bias", lambda x: x[1:], "bias must have a value for each row"),
        ("lookup, int8", "ids", lambda x: x + 1, "an id is out of range"),
        ("lookup, int8", "ids", lambda x: x - 1, "an id is out of range"),
        ("norm of 16", "weight", lambda x: x[1:], "x and weight differ in width"),
        ("add of 16", "b", lambda x: x[1:], "a and b differ in shape"),
        ("experts, int4, 7 tokens, 1", "chosen", lambda x: x + 1, "chosen is out of range"),
        ("experts, int4, 7 tokens, 1", "experts", 6, "weight.5 is missing"),
        ("experts, int4, 7 tokens, 1", "x", lambda x: x[1:], "a row for each token or each choice"),
        ("convolve, gated", "after_at", 1, "with room for the channels"),
        ("convolve", "state", lambda x: x[:, 1:], "axis 1 of state must be 2"),
        ("recur", "state", lambda x: x[..., 1:], "whole groups"),
        ("recur", "key", lambda x: x[..., 7:], "do not fit the state's heads"),
        (DECODING, "ring", 1, "a ring must be a multiple of 128"),
        (DECODING, "kv_heads", 4, "kv_heads must divide heads"),
        (DECODING, "query_at", 1, "with room for their heads"),
        (DECODING, "key_cache_out", 0, "written twice"),
        (DECODING, "start_position", lambda x: x + 1, "start_position is out of range"),
        (DECODING, "start_position", lambda x: x - 1, "start_position is out of range"),
        (DECODING, "num_tokens", lambda x: x + 1, "num_tokens is out of range"),
        (DECODING, "value_cache", lambda x: x[:, :, 16:], "axis 2 of value_cache must be 304"),
        (DECODING, "sin", lambda x: x[1:], "axis 0 of sin must be 304"),
    ],
)
def test_a_fault_is_named(step, name, new, reason):
    case = cases.step(step)
    change(case, name, new)
    with pytest.raises(REFUSALS, match=reason):
        case.run()


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [("num_tokens", 4, "num_tokens"), ("num_drafts", 4, "num_drafts"), ("mask_index", 1, "mask_index")],
)
def test_the_sampler_names_an_index_out_of_range(name, value, reason):
    feeds = draws.feeds()
    feeds[name][-1] = value
    with pytest.raises(REFUSALS, match=f"{reason} is out of range"):
        cases.session(draws.model()).run(None, feeds)


@pytest.mark.parametrize("target", [-1, 263])
def test_so_does_the_scorer(target):
    feeds = scores.feeds(263)
    feeds["target_ids"][-1, -1] = target
    with pytest.raises(REFUSALS, match="target_ids is out of range"):
        cases.session(scores.model(263, 260)).run(None, feeds)


CHANGES_OF_AN_ARRAY = st.one_of(
    st.builds(
        lambda axis, size: lambda x: x.take(np.arange(size), axis % x.ndim, mode="wrap"), *[st.integers(0, 5)] * 2
    ),
    st.builds(lambda kind: lambda x: np.zeros(x.shape, kind), TYPES),
    st.builds(lambda number: lambda x: np.full(x.shape, number).astype(x.dtype), NUMBERS),
    st.sampled_from([np.ravel, np.transpose, lambda x: x[None]]),
)


@pytest.mark.filterwarnings("ignore:overflow")
@settings(max_examples=600)
@given(st.sampled_from([*list(cases.STEPS)[::-3], "convolve, gated", "recur, by the delta rule"]), st.data())
def test_a_damaged_step_answers_in_full_or_is_refused(step, data):
    case = cases.step(step)
    arrays = [*case.constants, *case.feeds]
    for name in data.draw(
        st.lists(st.sampled_from([*arrays, *case.settings, "out"]), min_size=1, max_size=2, unique=True)
    ):
        change(case, name, data.draw(st.one_of(NUMBERS, CHANGES_OF_AN_ARRAY) if name in arrays else NUMBERS))
    try:
        results = [case.run() for _ in range(2)]
    except REFUSALS:
        return
    assert results[0][0].tobytes() == results[1][0].tobytes()  # or it read memory that nothing had written


@pytest.fixture(scope="module")
def sampler():
    return cases.session(draws.model()), draws.feeds()


@settings(max_examples=200)
@given(st.data())
def test_the_sampler_gives_an_id_or_none_whatever_it_is_fed(sampler, data):
    session, feeds = sampler[0], dict(sampler[1])
    floats = st.sampled_from([np.nan, np.inf, -np.inf, 0, -1, 1e-45, 3e38, -3e38])
    for name in data.draw(st.lists(st.sampled_from(list(feeds)), min_size=1, max_size=4)):
        feeds[name] = feeds[name].copy()
        feeds[name].flat[:: data.draw(st.sampled_from([1, 3]))] = data.draw(
            floats if feeds[name].dtype == "f" else NUMBERS
        )
    try:
        (tokens,) = session.run(["tokens"], feeds)
    except REFUSALS:
        return
    assert -1 <= tokens.min() <= tokens.max() < draws.VOCAB
