"""The tensorrt target's graphs and their back end. ONNX Runtime's CPU provider computes, behind the stand-in GPU."""

import gc
import json

import onnx_ir as ir
import pytest
from filelock import FileLock

from qsample import LLM, LogitsSampler, QsampleError, SamplingParams, export
from qsample.backends.tensorrt.plan_attention import CAUSAL_MASK
from qsample.backends.tensorrt.plan_profiles import DECODE, DRAFTS, PREFILL, PREFILL_ROWS
from qsample.bundle import Bundle, write_manifest
from qsample.exporter.targets.tensorrt import attention as live_attention
from tests import checkpoints
from tests.backends import fake_runtimes, workload
from tests.backends.stand_ins import stand_in_gpu
from tests.graph import operators
from tests.runtime.test_speculation import assert_same, drafting, requests

# Layers with a window and without, and a key for every head.
MIXED = "qwen2", checkpoints.FAMILIES["qwen2"][1] | {"num_key_value_heads": 4, "max_position_embeddings": 640}


@pytest.fixture(scope="module")
def mixed(shared):
    """With the fused form of attention kept in float32, so that tokens can be compared with model.onnx's."""
    folder = shared / "tensorrt-mixed"
    with FileLock(f"{folder}.lock"), pytest.MonkeyPatch.context() as patch:
        if not folder.exists():
            patch.setitem(checkpoints.FAMILIES, "mixed", MIXED)
            patch.setattr(live_attention, "TYPES", [ir.DataType.FLOAT])
            source = checkpoints.save("mixed", shared / "tensorrt-mixed-checkpoint")
            export(source, folder, target=["portable", "tensorrt"], dtype="float32", speculative_tokens=4)
    return folder


@pytest.fixture
def sampler(sampler_bundle):
    return sampler_bundle(773, target="tensorrt")


def test_the_step_has_fused_operators_and_no_control_flow(mixed):
    model = ir.load(mixed / "model.tensorrt.onnx")
    found = operators(mixed / "model.tensorrt.onnx")
    assert [found[name] for name in ("RMSNormalization", "RotaryEmbedding", "Attention")] == [9, 8, 4]
    assert not {"If", "Loop"} & {node.op_type for node in model.graph}
    keys = [node.inputs[1].producer().op_type for node in model.graph if node.op_type == "Attention"]
    assert keys == ["GatherElements", "TensorScatter"] * 2
    assert {node.attributes.get_float("scale") for node in model.graph if node.op_type == "Attention"} == {1}


@pytest.mark.parametrize("library", ["tensorrt", "tensorrt_rtx"])
def test_ragged_padded_and_idle_rows_give_the_tokens_of_model_onnx(mixed, library):
    with stand_in_gpu(library) as gpu:
        found = workload.generate(gpu.compiled(mixed, workload.SLOTS), "tensorrt")
    workload.assert_same(found, workload.generate(mixed, "onnxruntime"))
    assert max(rows for profile, rows, _ in gpu.runs if profile == PREFILL) <= PREFILL_ROWS
    assert gpu.counts["dense runs"] > 0
    assert gpu.counts["replays" if library == "tensorrt" else "runs with TensorRT's own graphs"] > 0


def test_more_prompts_than_the_prefill_profile_takes_run_in_parts(mixed):
    prompts = [[5 + row] * (20 + row % 2) for row in range(5)]
    params = SamplingParams(seed=1, max_tokens=3, ignore_eos=True)
    with stand_in_gpu() as gpu:
        llm = LLM(gpu.compiled(mixed), backend="tensorrt", slots=5)
        gpu.runs.clear()  # of the checks at load
        found = llm.generate(prompts, params)
    assert gpu.runs[:3] == [(PREFILL, 2, 21), (PREFILL, 2, 21), (PREFILL, 1, 21)]
    expected = LLM(mixed, slots=5).generate(prompts, params)
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]


def test_drafts_give_the_same_tokens_and_have_a_profile(mixed):
    with stand_in_gpu() as gpu:
        llm = LLM(gpu.compiled(mixed), backend="tensorrt", slots=5, speculate="lookup")
        assert_same(drafting(llm).generate(*requests()), LLM(mixed, slots=5).generate(*requests()))
    assert {profile for profile, _, _ in gpu.runs} == {PREFILL, DECODE, DRAFTS}
    assert gpu.counts["dense runs"] > 0


def test_attention_that_sees_past_the_live_length_is_caught_at_load(mixed):
    with stand_in_gpu("tensorrt_rtx") as gpu:
        folder = gpu.compiled(mixed)
        model = ir.load(folder / "model.tensorrt.onnx")
        (mask,) = (node for node in model.graph if node.outputs[0].name == CAUSAL_MASK)
        mask.op_type = "GreaterOrEqual"
        ir.save(model, folder / "model.tensorrt.onnx")
        write_manifest(folder, Bundle(folder).manifest)
        with pytest.raises(QsampleError, match="attends past a row's live length"):
            LLM(gpu.compiled(folder), backend="tensorrt")


def test_the_sampler_alone_gives_the_tokens_of_model_onnx(sampler, sampler_bundle):
    with stand_in_gpu() as gpu:
        tokens = workload.sample(gpu.compiled(sampler), "tensorrt")
    assert tokens == workload.sample(sampler_bundle(773), "onnxruntime")
    assert gpu.counts["dense runs"] > 0 < gpu.counts["replays"]


def test_rtx_compiles_its_kernels_at_the_first_start_only(sampler):
    with stand_in_gpu("tensorrt_rtx") as gpu:
        folder, compiled = gpu.compiled(sampler), []
        (folder / "model.plan.cache").write_bytes(b"of another GPU")
        for _ in range(2):
            LogitsSampler(folder, backend="tensorrt")
            gc.collect()
            compiled.append(gpu.counts.pop("plans compiled at load"))
    assert compiled == [2, 0]


def test_the_workspace_counts_against_the_gpus_memory(mixed, monkeypatch):
    with stand_in_gpu() as gpu:
        folder = gpu.compiled(mixed)
        monkeypatch.setattr(fake_runtimes.ICudaEngine, "device_memory_size_v2", 2 * gpu.memory)
        with pytest.raises(QsampleError, match=r"workspace for 16 slots needs 2\.0 GiB.*smaller --max-slots"):
            LLM(folder, backend="tensorrt")
        monkeypatch.setattr(fake_runtimes.ICudaEngine, "device_memory_size_v2", gpu.memory - (4 << 20))
        with pytest.raises(QsampleError, match="2 slots would fit"):
            LLM(folder, backend="tensorrt", slots=16)


@pytest.mark.parametrize(("content", "cause"), [(None, "lacks its model.plan.dense"), (b"other", "is damaged")])
def test_a_missing_or_damaged_dense_plan_says_to_recompile(sampler, content, cause):
    with stand_in_gpu() as gpu:
        dense = gpu.compiled(sampler) / "model.plan.dense"
        dense.unlink()
        if content:
            dense.write_bytes(content)
        with pytest.raises(QsampleError, match=f"{cause}.*qsample compile"):
            LogitsSampler(dense.parent, backend="tensorrt")


def test_a_plan_of_model_onnx_keeps_its_record_and_its_shapes(bundle):
    with stand_in_gpu() as gpu:
        folder = gpu.compiled(bundle("llama"))
        record, files = json.loads((folder / "model.plan.json").read_text()), Bundle(folder).manifest.files
        prefill = json.loads((folder / "model.plan").read_bytes()[len(fake_runtimes.HEADER) :])["profiles"][PREFILL]
        names = Bundle(folder).manifest.graphs["portable"]
    assert list(record) == ["format_version", "library", "gpu", "graph", "max_slots", "xxh3_128"]
    assert (record["format_version"], record["graph"].split()) == (1, [files[name].xxh3_128 for name in names])
    assert prefill["input_ids"][-1] == [16, 256]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"quantize": "int4", "coarse_head": True}, "leave out --coarse-head"),
        ({"opset": 18}, "needs --opset 24"),
        ({"return_probs": True}, "leave out --return-probs"),
    ],
)
def test_what_it_cannot_do_is_refused(checkpoint, tmp_path, options, advice):
    with pytest.raises(QsampleError, match=advice):
        export(checkpoint("llama"), tmp_path / "out", target="tensorrt", **options)
