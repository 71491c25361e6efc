"""State that cannot be rewound at will: a hybrid's, and rings."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from qsample import LLM, QsampleError, SamplingParams, export
from qsample.backends.pages import KEPT_BEHIND
from qsample.bundle import Bundle, write_manifest
from qsample.bundle.layout import row_bytes
from tests.backends.stand_ins import stand_in_gpu
from tests.checkpoints import HYBRIDS
from tests.exporter.test_families import eager_logprobs, generation_error, largest_error, some_ids
from tests.graph import VARIANTS, Graph
from tests.runtime.test_speculation import drafting

LENGTH = 1500  # over three rings


def reused(llm, prompt):
    with llm._runner.running(llm._runner.jobs(prompt, SamplingParams(max_tokens=1))) as (job,):
        job.result.result()
    return job.request.reused


def caches(folder, graph):
    return [port for port in Bundle(folder).manifest.graph_details[graph].signature.state if port.role == "cache"]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("family", HYBRIDS)
def test_padding_and_idle_rows_leave_no_trace(bundle, family, variant):
    graph, (first, second) = Graph(bundle(family), variant), some_ids(9, 9)
    states = [port["name"] for port in graph.signature["state"] if port["role"] == "recurrent"]
    graph(2, input_ids=[first, second], num_tokens=9)
    before = dict(graph.state)
    results = []
    for padding in (7, 99):
        graph.state = dict(before)
        graph(2, input_ids=[[5, 6, padding, padding], [padding] * 4], start_position=9, num_tokens=[2, 0])
        results.append(graph.state)
    for name in states:
        assert np.array_equal(results[0][name], results[1][name])
        assert np.array_equal(results[0][name][1], before[name][1])
        assert not np.array_equal(results[0][name][0], before[name][0])


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_delta_rule_stays_exact_over_whole_chunks_of_one_token(checkpoint, bundle, variant):
    ids = np.array([[7] * 600, *some_ids(600)])
    expected = eager_logprobs(checkpoint("qwen3.5"), ids)
    assert largest_error(Graph(bundle("qwen3.5"), variant), ids, expected, [256, 256, 87, 1]) < 1e-4


@pytest.mark.parametrize("family", ["qwen3.5", "granite-mamba"])
def test_the_eager_modules_keep_the_same_state(checkpoint, bundle, family):
    llm = LLM(bundle(family), backend="torch", slots=2)
    assert generation_error(llm, checkpoint(family), some_ids(20, 19, 3))[0] < 1e-4


def test_a_hybrid_goes_on_from_a_slots_end_and_from_nowhere_else(checkpoint, bundle):
    llm = LLM(bundle("lfm2"), slots=2)
    error, (first,) = generation_error(llm, checkpoint("lfm2"), some_ids(40))
    assert error < 1e-4 and reused(llm, [*first, 5, 6]) == len(first) - 1
    assert reused(llm, [*first, 5, 7, 7]) == 0


def test_a_hybrids_beams_are_those_of_one_slot_each(checkpoint, bundle):
    (prompt,) = some_ids(20)
    (done,) = LLM(bundle("lfm2")).generate(
        prompt, SamplingParams(num_beams=4, max_tokens=8, logprobs=0, ignore_eos=True)
    )
    expected = eager_logprobs(checkpoint("lfm2"), [prompt + done.token_ids])[0, 19:]
    np.testing.assert_allclose(done.logprobs, expected[range(8), done.token_ids], atol=1e-4)


def test_a_hybrid_does_not_speculate_and_says_so(checkpoint, bundle, tmp_path):
    with pytest.warns(UserWarning, match="exported without speculation"):
        folder = export(checkpoint("lfm2"), tmp_path / "out", speculative_tokens=4, target="portable")
    assert (
        json.loads((folder / "qsample.json").read_text())["format_version"] > 1
    )  # a release that reads only 1 would rewind it
    with pytest.warns(UserWarning, match="speculation is off"):
        llm = LLM(folder, speculate="lookup")
    params = SamplingParams(seed=1, max_tokens=9)
    assert llm.generate("abababab", params) == LLM(folder).generate("abababab", params)
    with pytest.warns(UserWarning, match="the draft model cannot"):
        LLM(bundle("llama", speculative_tokens=4), speculate=folder)


def test_an_npu_refuses_a_hybrid(checkpoint, tmp_path):
    with pytest.raises(QsampleError, match="npu cannot run a model with recurrent layers"):
        export(checkpoint("lfm2"), tmp_path / "out", target="npu")


def without_program(folder, tmp_path):
    """A copy of a bundle that the native back end runs as a graph."""
    copy = Bundle(shutil.copytree(folder, tmp_path / "copy"))
    write_manifest(copy.path, replace(copy.manifest, program=None))
    return copy.path


def assert_rings_match_eager(llm, folder):
    """Through chunks, a slot that is used again, drafts that are kept and rejected, and a reused prefix."""
    long, other = some_ids(LENGTH, 700)
    prompts = [long[:-60] + long[-90:-60] * 2, other, long[:1000]]
    error, sequences = generation_error(drafting(llm), folder, prompts, count=20)
    assert error < 1e-4
    params = SamplingParams(temperature=0, max_tokens=120, logprobs=0, ignore_eos=True)
    (done,) = llm.generate(sequences[-1][:-10], params)
    assert 0 < done.accepted < done.drafted
    expected = eager_logprobs(folder, [sequences[-1][:-10] + done.token_ids])[0, -121:]
    np.testing.assert_allclose(done.logprobs, expected[range(120), done.token_ids], atol=1e-4)


@pytest.mark.parametrize("family", ["long-gemma4", "long-llama4"])
@pytest.mark.parametrize("is_paged", [True, False], ids=["pages", "rings"])
def test_native_windows(checkpoint, bundle, tmp_path, family, is_paged):
    folder = bundle(family, speculative_tokens=4)
    llm = LLM(folder if is_paged else without_program(folder, tmp_path), slots=2, speculate="lookup")
    assert_rings_match_eager(llm, checkpoint(family))


@pytest.mark.parametrize("is_paged", [True, False], ids=["pages", "rings"])
def test_a_window_is_reused_only_as_far_back_as_it_reaches(checkpoint, bundle, tmp_path, is_paged):
    folder, (long,) = bundle("long-gemma4", speculative_tokens=4), some_ids(LENGTH)
    llm = LLM(folder if is_paged else without_program(folder, tmp_path), slots=1)
    back = KEPT_BEHIND if is_paged else caches(folder, "native")[0].ring
    assert [reused(llm, long), reused(llm, long[: LENGTH - back + 1])] == [0, LENGTH - back]
    assert generation_error(llm, checkpoint("long-gemma4"), [long[: LENGTH - back + 1]])[0] < 1e-4
    assert reused(llm, long[: LENGTH - back]) == 0  # the first request has overwritten what that would need


def test_only_the_native_graph_has_rings_and_one_cache_for_layers_that_share_keys(bundle):
    folder = bundle("long-gemma4", speculative_tokens=4)
    for released in ("portable", "onnxruntime"):
        assert [port.shape[2] for port in caches(folder, released)] == [2303] * 8
    assert [port.shape[2] * port.time_step for port in caches(folder, "native")] == [384, 384, 2304, 2304]
    assert sum(map(row_bytes, caches(folder, "native"))) < 0.4 * sum(map(row_bytes, caches(folder, "portable")))


def test_tensorrts_rings_on_stand_ins(checkpoint, bundle):
    folder = bundle("long-gemma4", target="tensorrt", dtype="float32", speculative_tokens=4)
    assert [port.shape[2] for port in caches(folder, "tensorrt")] == [384, 384, 2303, 2303]
    with stand_in_gpu() as gpu:
        llm = LLM(gpu.compiled(folder), backend="tensorrt", slots=2, speculate="lookup")
        assert_rings_match_eager(llm, checkpoint("long-gemma4"))
