"""Adapters give the native back end's bits."""

import pytest

from qsample import LLM
from tests.adapters import requests
from tests.native_cuda.bundles import QUANTIZED

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("options", [{}, QUANTIZED["int8"]], ids=["float32", "int8"])
def test_four_adapters_and_the_base_in_one_batch(bundle, adapters, options):
    folder = bundle("llama", **options)
    prompts, params = requests([*adapters, None, "all"], prompt_logprobs=None)
    found = LLM(folder, backend="native-cuda", slots=3, adapters=adapters).generate(prompts, params)
    assert found == LLM(folder, backend="native", threads=1, adapters=adapters).generate(prompts, params)
    assert {done.finish_reason for done in found} == {"length"}
