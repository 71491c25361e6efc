"""Whole models give the native back end's tokens and log-probabilities, to the bit."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from qsample import LLM, SamplingParams
from qsample.backends import Setup
from qsample.bundle import Bundle
from qsample.options import CACHE_TYPES
from qsample.runtime.batch import Batch
from qsample.runtime.request import Request
from tests.backends.workload import SETTINGS
from tests.checkpoints import FAMILIES
from tests.images.models import drawn, user
from tests.native.test_odd_sizes import ODD
from tests.native.test_pages import ids
from tests.native.test_program import STORED
from tests.native_cuda.bundles import QUANTIZED, appended, edited, rounded_to, with_zeros

pytestmark = pytest.mark.usefixtures("gpu")
PROMPTS = [ids(0, length) for length in (3, 40, 1, 11)]
PARAMS = [
    SamplingParams(seed=seed, max_tokens=3 + seed, ignore_eos=True, **settings | {"logprobs": 20})
    for seed, settings in enumerate(SETTINGS)
]
PARAMS[1] = replace(PARAMS[1], prompt_logprobs=2)
HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
# Its rows take several rounds, its vocabulary several blocks, its heads several threads, and its key head two blocks.
LARGE = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "vocab_size": 16_411, "intermediate_size": 4160}
LARGE |= {"num_attention_heads": 10, "num_key_value_heads": 1, "head_dim": 144, "hidden_size": 160}
MORE = ODD | {"large": ("gemma2", FAMILIES["gemma2"][1] | LARGE | {"max_position_embeddings": 24})}


def assert_same_bits(folder, prompts=PROMPTS, params=PARAMS, slots=3, **settings):
    found = LLM(folder, backend="native-cuda", slots=slots, **settings).generate(prompts, params)
    assert found == LLM(folder, backend="native", threads=1, **settings).generate(prompts, params)
    assert {done.finish_reason for done in found} == {"length"}


@pytest.mark.parametrize("weights", ["float32", *HALVES, *QUANTIZED])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_in_each_type_of_weight(bundle, tmp_path, family, weights):
    folder = bundle(family, **QUANTIZED.get(weights, {}))
    assert_same_bits(edited(folder, tmp_path / "half", rounded_to(HALVES[weights])) if weights in HALVES else folder)


@pytest.mark.parametrize(
    ("family", "weights", "of_scales"), [("llama", "int8", ml_dtypes.bfloat16), ("mixtral", "int4", np.float32)]
)
def test_weights_with_zero_points(bundle, tmp_path, family, weights, of_scales):
    assert_same_bits(edited(bundle(family, **QUANTIZED[weights]), tmp_path / "zeros", with_zeros(of_scales)))


@pytest.mark.parametrize("dtype", HALVES)
def test_weights_that_are_stored_in_16_bits(bundle, dtype):
    assert_same_bits(bundle("llama", dtype=dtype))


def test_images_whose_tokens_see_ahead(vision_bundle):
    """The second image lies across the end of the first segment."""
    folder, messages = vision_bundle("gemma3"), [user(drawn(), "x" * 85, drawn("square"), "What?")]
    assert_same_bits(folder, [LLM(folder).chat_prompt(messages), PROMPTS[0]], PARAMS[:2])


@pytest.mark.parametrize("name", ["format-3-program", "format-3-program-hybrid"])
def test_a_stored_bundle(name):
    assert_same_bits(
        STORED / name, [[5, 6, 7], [8]], [SamplingParams(seed=0, max_tokens=4, ignore_eos=True, logprobs=2)] * 2
    )


@pytest.mark.parametrize("kv_cache", CACHE_TYPES[1:])
@pytest.mark.parametrize("family", ["llama-dynamic-rope", "gemma4"])  # heads that are not whole groups; shared keys
def test_each_smaller_cache(bundle, family, kv_cache):
    assert_same_bits(bundle(family), kv_cache=kv_cache)


@pytest.mark.parametrize("name", ODD)
def test_sizes_that_fill_no_tile(bundle, monkeypatch, name):
    monkeypatch.setitem(FAMILIES, name, MORE[name])
    assert_same_bits(bundle(name, target="onnxruntime"))


@pytest.mark.parametrize(
    "options",
    [{}, QUANTIZED["int8"] | {"coarse_head": True}, QUANTIZED["int4"]],
    ids=["floats", "a coarse head", "int4"],
)
def test_sizes_that_are_split_up(bundle, monkeypatch, options):
    monkeypatch.setitem(FAMILIES, "large", MORE["large"])
    params = [replace(each, max_tokens=2, prompt_logprobs=None) for each in PARAMS[1:3]]
    assert_same_bits(bundle("large", **{"target": "onnxruntime"} | options), [ids(0, 17), [5]], params, slots=2)


def test_every_function_of_a_row_even_of_what_is_not_finite(bundle, tmp_path):
    """A program whose logits are one function of the model's after another, each in some of the columns."""
    maps = "subtract multiply divide maximum minimum greater at_least equal where root floor truncate magnitude sign"
    gates = ["silu", "gelu", "gelu_tanh", "sigmoid", "tanh", "exp", "clamped_silu"]
    made = [{"kind": "map", "function": name} for name in maps.split()] + [{"kind": "log"}, {"kind": "softplus"}]
    made += [{"kind": "gate", "activation": name, "width": 320, "alpha": 1.7, "limit": 2.0} for name in gates]
    made += [{"kind": "softmax", "parts": 80}, {"kind": "top", "parts": 80, "kept": 2}]

    def change(folder, program):
        operations, first = program["operations"], len(program["inputs"])
        head, logits = operations[-1], first + len(operations) - 1

        def constant(array):
            at = spare.pop()
            program["inputs"][at] = {"name": f"added {at}", "stored": appended(folder / head_file, array)}
            return at

        def add(operation, **operands):
            operations.append(operation | operands)
            return first + len(operations) - 1

        head_file = program["inputs"][head["weight"]]["stored"]["file"]
        spare = [at for at, each in enumerate(program["inputs"]) if "_cache_" in each["name"]][2:]
        factors = np.resize(np.float32([1, 0.05, 40, 0, 1e-40, 1e38, 3, np.inf, -0.0, np.nan, 1]), 320)
        x = add({"kind": "map", "function": "multiply"}, a=logits, b=constant(factors))
        owners, one = constant(np.arange(320, dtype=np.float32) // 12), constant(np.ones(1, np.float32))
        result, number = logits, add({"kind": "map", "function": "greater"}, a=logits, b=logits)
        for operation in made:
            value = add(operation, x=x, a=x, b=logits, c=x, factor=logits)
            is_own = add({"kind": "map", "function": "equal"}, a=number, b=owners)
            result = add({"kind": "map", "function": "where"}, a=is_own, b=value, c=result)
            number = add({"kind": "map", "function": "add"}, a=number, b=one)
        operations[result - first]["out"] = head.pop("out")

    def logits_on(backend):
        batch = Batch(backend, opened, Setup(2, 1, logits=True))
        batch.admit(0, Request([], 1, SamplingParams(), 0, frozenset(), 0))
        logits = batch.run(range(1), [ids(0, 16)], targets=[ids(1, 16)])["scored_logits"]
        return np.where(np.isnan(logits), np.float32("nan"), logits)  # a NaN's own bits are no one's promise

    opened = Bundle(edited(bundle("llama"), tmp_path / "copy", change))
    expected = logits_on("native")
    assert 0.5 < np.isfinite(expected).mean() < 0.95
    np.testing.assert_array_equal(logits_on("native-cuda").view(np.int32), expected.view(np.int32))
