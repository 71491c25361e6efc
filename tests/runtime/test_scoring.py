"""`prompt_logprobs`, against transformers."""

from pathlib import Path

import numpy as np
import pytest

from qsample import LLM, QsampleError, SamplingParams
from tests.backends.stand_ins import STAND_IN_BACKENDS, stand_in_gpu
from tests.checkpoints import FAMILIES, NUM_VALID, PIECES
from tests.exporter.test_families import eager_logprobs

SCORED = SamplingParams(prompt_logprobs=3, max_tokens=3, seed=0)


def prompts(*lengths, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(4, NUM_VALID, length).tolist() for length in lengths]


def scoring_error(llm, folder, given, params=SCORED):
    """The largest, in the prompts' own tokens and in the likeliest ones."""
    errors = [0]
    for ids, done in zip(given, llm.generate(given, params), strict=True):
        expected = eager_logprobs(folder, [ids])[0, :-1]
        assert done.prompt_logprobs[0] is done.prompt_top_logprobs[0] is None
        for wanted, token, found, top in zip(
            expected, ids[1:], done.prompt_logprobs[1:], done.prompt_top_logprobs[1:], strict=True
        ):
            errors += [found - wanted[token], *(top[each] - wanted[each] for each in top)]
            errors += list(
                list(top.values())
                - np.sort(wanted[: llm._runner.manifest.num_valid])[: -params.prompt_logprobs - 1 : -1]
            )
    return np.abs(errors).max()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(checkpoint, bundle, family):
    assert scoring_error(LLM(bundle(family)), checkpoint(family), prompts(30, 28)) < 1e-4


@pytest.mark.parametrize(
    "backend", ["native", "onnxruntime", "torch", pytest.param("openvino", marks=pytest.mark.openvino)]
)
def test_across_chunks_and_at_their_edges(checkpoint, bundle, backend):
    llm = LLM(bundle("llama"), backend=backend, slots=4)
    assert scoring_error(llm, checkpoint("llama"), prompts(600, 1, 2, 256, 257, 258, 40, 40)) < 1e-4


@pytest.mark.parametrize("backend", STAND_IN_BACKENDS)
def test_on_a_device_with_stand_ins(checkpoint, bundle, backend):
    options = {"target": "tensorrt", "dtype": "float32"} if backend == "tensorrt" else {}
    with stand_in_gpu() as gpu:
        llm = LLM(gpu.compiled(bundle("llama", **options)), backend=backend, slots=4)
        assert scoring_error(llm, checkpoint("llama"), prompts(20, 20, 20, 300)) < 1e-4


def test_a_plan_of_the_portable_graph_names_the_target_to_export(bundle):
    with stand_in_gpu() as gpu, pytest.raises(QsampleError, match="--target tensorrt"):
        LLM(gpu.compiled(bundle("llama")), backend="tensorrt").generate("Hello", SCORED)


def test_a_shared_beginning_is_scored_once(checkpoint, bundle):
    llm, (start,) = LLM(bundle("llama"), slots=4), prompts(300)
    choices = [start + ending for ending in prompts(1, 2, 5, 9, 3, 3, seed=1)]
    llm.generate([start], SamplingParams(max_tokens=1))  # its cache has no scores to give

    def reused(params):
        with llm._runner.running([llm._runner.jobs(each, params)[0] for each in choices]) as jobs:
            return [job.request.reused for job in jobs if job.result.result()]

    assert sorted(reused(SCORED)) == [0, *[299] * 5]
    assert scoring_error(llm, checkpoint("llama"), choices) < 1e-4
    assert min(reused(SamplingParams(prompt_logprobs=4, max_tokens=1))) == 0  # nor have these enough alternatives
    assert scoring_error(llm, checkpoint("llama"), choices, SamplingParams(prompt_logprobs=1, max_tokens=1)) < 1e-4


def test_it_changes_no_token_of_its_own_or_of_a_neighbour(llm):
    given, plain = prompts(20, 20, 20), SamplingParams(max_tokens=3, seed=0, repetition_penalty=2)
    mixed = llm.generate(given, [plain, SamplingParams(**vars(plain) | {"prompt_logprobs": 0}), plain])
    assert [done.token_ids for done in mixed] == [done.token_ids for done in llm.generate(given, plain)]
    assert [done.prompt_logprobs and len(done.prompt_logprobs) for done in mixed] == [None, 20, None]
    assert mixed[1].prompt_top_logprobs is None


def test_invalid_logits_inside_a_prompt_fail_it_alone(bundle):
    failed, fine = LLM(bundle("scripted")).generate([[4, PIECES.index("C"), 4], [4, 5, 9]], SCORED)
    assert (failed.finish_reason, fine.error) == ("error", None) and "NaN" in failed.error


def test_an_older_bundle_is_told_to_export_again():
    older = Path(__file__).parents[1] / "stored" / "format-1"
    with pytest.raises(QsampleError, match="Export it again") as caught:
        LLM(older).generate([[4, 5]], SCORED)
    assert caught.value.field == "prompt_logprobs"
