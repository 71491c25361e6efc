"""A split model gives the whole one's tokens, with several runs in flight."""

import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qsample import LLM, QsampleError, SamplingParams
from qsample.backends import Setup
from qsample.backends.split import backend, places
from qsample.backends.split.rank import Rank
from qsample.bundle import Bundle
from qsample.runtime.engine import Engine
from qsample.runtime.request import make_requests
from tests.backends import workload
from tests.backends.stand_ins import stand_in_gpu
from tests.runtime.test_prefixes import prompt
from tests.runtime.test_speculation import EVERYTHING, drafting

pytestmark = pytest.mark.usefixtures("on_threads")


def everything(llm):
    prompts = [prompt(0, 20) + prompt(index + 1, 1 + 23 * (index % 3)) * 2 for index in range(len(EVERYTHING))]
    return llm.generate(
        prompts, [SamplingParams(seed=at, max_tokens=9 + at, **each) for at, each in enumerate(EVERYTHING)]
    )


def test_stages_give_the_same_bits(staged, llm):
    assert everything(LLM(staged, slots=7)) == everything(llm)


@pytest.mark.parametrize("name", ["native", "onnxruntime"])
def test_both_ways_at_once_with_speculation(both_ways, llm, name):
    found = everything(drafting(LLM(both_ways, backend=name, slots=5, speculate="lookup")))
    assert [each.token_ids for each in found] == [each.token_ids for each in everything(llm)]
    assert sum(each.drafted for each in found) > sum(each.accepted for each in found) > 0


def test_shards_draw_the_same_token_with_no_word_between_them(both_ways, monkeypatch):
    drawn, step = {}, Rank.step

    def watched(rank, work, hidden):
        outputs, hidden = step(rank, work, hidden)
        if "tokens" in outputs:
            drawn.setdefault(rank, []).extend(outputs["tokens"].ravel().tolist())
        return outputs, hidden

    monkeypatch.setattr(Rank, "step", watched)
    llm = LLM(both_ways)
    llm.generate([[5]] * 8, SamplingParams(temperature=3, frequency_penalty=0.5, max_tokens=20, ignore_eos=True))
    first, second = drawn.values()
    assert first == second and len(set(first)) > 80

    def with_other_noise(rank, work, hidden):
        if rank is next(iter(drawn)):
            work = work._replace(inputs={**work.inputs, "seed": work.inputs["seed"] ^ 1})
        return step(rank, work, hidden)

    monkeypatch.setattr(Rank, "step", with_other_noise)
    with pytest.raises(QsampleError, match="shards drew different tokens"):
        llm.generate([5], SamplingParams(temperature=3, seed=0, max_tokens=20, ignore_eos=True))


@pytest.fixture(scope="module")
def engine(staged):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "Actors", lambda count, *_: places.Threads(count))
        return Engine("native", Bundle(staged), Setup(6, threads=1))


def test_every_stage_has_a_group_to_work_on(engine, staged):
    requests = make_requests([5, 6], SamplingParams(n=6, max_tokens=12, ignore_eos=True), Bundle(staged).manifest)
    list(map(engine.add, requests))
    others_in_flight = []
    while not all(request.finish_reason for request in requests):
        engine.step(lambda _: others_in_flight.append(sum(request.in_flight for request in requests)))
    assert min(others_in_flight[12:-12]) >= 4


# A request's prompt, its output, the step at which it comes, and the steps after which it is cancelled.
LIVES = st.tuples(st.sampled_from([1, 18, 40, 300]), st.integers(1, 9), st.integers(0, 12), st.integers(1, 25))


@settings(max_examples=25)
@given(st.lists(LIVES, min_size=4, max_size=12))
def test_coming_going_and_moving_in_flight_change_no_token(engine, staged, llm, lives):
    prompts = [prompt(0, length) for length, *_ in lives]
    params = [SamplingParams(seed=at, max_tokens=life[1], presence_penalty=1) for at, life in enumerate(lives)]
    manifest = Bundle(staged).manifest
    requests = [make_requests(*each, manifest)[0] for each in zip(prompts, params, strict=True)]
    for step in range(40):
        for request, (*_, start, span) in zip(requests, lives, strict=True):
            if step == start:
                engine.add(request)
            elif step == start + span:
                engine.cancel([request])
        engine.step(lambda _: None)
    for request, done in zip(requests, llm.generate(prompts, params), strict=True):
        length = request.generated if request.finish_reason == "cancelled" else None
        assert request.tokens[request.prompt_length :] == done.token_ids[:length]
    assert engine.load() == (0, 0) and not any(request.in_flight for request in requests)


def test_stages_on_tensorrt_stand_ins(bundle, tmp_path):
    folder = shutil.copytree(
        bundle("llama", pipeline_parallel=2, target="tensorrt", dtype="float32"), tmp_path / "copy"
    )
    with stand_in_gpu("tensorrt_rtx") as gpu:
        for rank in Bundle(folder).ranks:
            shutil.copytree(gpu.compiled(rank.path), rank.path, dirs_exist_ok=True)
        found = workload.generate(folder, "tensorrt")
    workload.assert_same(found, workload.generate(bundle("llama"), "native"))


def test_a_cluster_is_only_for_a_split_model(bundle, both_ways):
    with pytest.raises(QsampleError, match="only for a model with"):
        LLM(bundle("llama"), ray="local")
    with pytest.raises(QsampleError, match="cannot join"):
        LLM(both_ways, backend="openvino")
