"""Every family on the three GPU targets, against transformers in float32 on the CPU: `pytest -m gpu`."""

import numpy as np
import pytest

from qsample import LLM, SamplingParams
from qsample.bundle import Bundle
from qsample.support import SUPPORT
from tests.checkpoints import FAMILIES
from tests.exporter.test_families import eager_logprobs, some_ids
from tests.gpu import needs_gpu
from tests.gpu_bundles import bundle_for, working_ahead

pytestmark = needs_gpu

TARGETS = ("cuda", "tensorrt", "webgpu")
REFUSED_BY_WEBGPU = ("deepseek3", "qwen3.5", "qwen3-next", "llama4", "mistral3")
CASES = [
    (family, target)
    for family in FAMILIES
    for target in TARGETS
    if not (target == "webgpu" and family in REFUSED_BY_WEBGPU)
]
NEW_TOKENS = 8  # enough for a decode step to be captured, and then replayed
# On the error of a log-probability. Rounding has given up to 0.06, and a wrong cache 0.6 or more.
LIMITS = {"float32": 1e-3, "float16": 0.1, "bfloat16": 0.2}


def options_for(family, target):
    """One export serves all of a family's targets. Gemma overflows in float16, so WebGPU takes its float32 trace."""
    if family.startswith("gemma") and target == "webgpu":
        return {"target": "webgpu", "dtype": "float32"}
    return {"target": TARGETS[:2] if family.startswith("gemma") or family in REFUSED_BY_WEBGPU else TARGETS}


@pytest.fixture(scope="module", autouse=True)
def bundles_ahead(request, shared):
    chosen = [item.callspec.params for item in request.session.items if item.module is request.module]
    wanted = [(SUPPORT[each["target"]].backend, each["family"], options_for(**each)) for each in chosen]
    # A family's plans are asked for first, or its other targets would hold workers that only wait for its export.
    with working_ahead(shared, sorted(wanted, key=lambda each: each[0] != "tensorrt")):
        yield


def errors(folder, backend, source):
    """For each request and generated position, the largest error of the likeliest tokens' log-probabilities."""
    prompts = some_ids(36, 3)  # past every window and WebGPU's chunk, beside a row that is mostly padding
    filters = [{"top_k": 20}, {}]  # for the sampler's shortlist, and for its dense graph
    params = [SamplingParams(seed=1, max_tokens=NEW_TOKENS, logprobs=5, ignore_eos=True, **each) for each in filters]
    found = []
    for prompt, done in zip(prompts, LLM(folder, backend=backend, slots=2).generate(prompts, params), strict=True):
        assert len(done.token_ids) == NEW_TOKENS
        expected = eager_logprobs(source, [prompt + done.token_ids])[0, len(prompt) - 1 : -1]
        pairs = zip(expected, done.top_logprobs, strict=True)
        found.append([np.max([abs(row[token] - value) for token, value in top.items()]) for row, top in pairs])
    return np.array(found)


@pytest.mark.parametrize(("family", "target"), CASES)
def test_prefill_and_decode_match_transformers(shared, checkpoint, family, target):
    backend = SUPPORT[target].backend
    folder = bundle_for(shared, backend, family, **options_for(family, target))
    found = errors(folder, backend, checkpoint(family))
    # The median, since rounding may send a token to another expert. A fault of prefill stays in the cache.
    assert np.median(found, axis=1).max() < LIMITS[Bundle(folder).manifest.options.dtype], found
