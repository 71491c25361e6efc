"""What each rank holds, and what cannot be split. Every export has compared its ranks, together, with the source."""

import json
import shutil

import onnx_ir as ir
import pytest
import transformers
from click.testing import CliRunner

from qsample import LLM, QsampleError, SamplingParams, export
from qsample.bundle import Bundle
from qsample.cli import main
from qsample.exporter import source
from qsample.exporter.stages import first_layers
from qsample.store.locate import locate
from qsample.verify.checks import verify
from tests.hub import stand_in_hub
from tests.runtime.test_scoring import prompts, scoring_error

pytestmark = pytest.mark.usefixtures("on_threads")


def weights_in(bundle):
    graph = ir.load(bundle.graph("onnxruntime")).graph
    return sum(value.const_value.size for name, value in graph.initializers.items() if ".weight" in name)


def test_each_rank_has_its_own_layers_heads_and_weights(both_ways, bundle):
    ranks, whole = Bundle(both_ways).ranks, weights_in(Bundle(bundle("llama")))
    assert [weights_in(rank) < 1.3 * whole / 4 for rank in ranks] == [True] * 4
    caches = [
        {port.name: port.shape[1] for port in rank.manifest.signature.state if "key" in port.name} for rank in ranks
    ]
    assert caches == [{"key_cache_0": 1, "key_cache_1": 1}] * 2 + [{"key_cache_2": 1, "key_cache_3": 1}] * 2
    assert json.loads((both_ways / "qsample.json").read_text())["format_version"] == 3


def test_the_last_stage_gives_up_layers_for_its_head():
    config = transformers.LlamaConfig(hidden_size=64, intermediate_size=128, num_hidden_layers=12, vocab_size=1280)
    assert first_layers(transformers.LlamaForCausalLM(config), 2) == [7]


@pytest.mark.parametrize(
    ("family", "options"),
    [("phi3", {"tensor_parallel": 2}), ("lfm2", {"tensor_parallel": 2, "pipeline_parallel": 2})],
    ids=["gathered columns", "a hybrid"],
)
def test_other_plans_score_as_transformers(checkpoint, bundle, family, options):
    llm = LLM(bundle(family, target="onnxruntime", **options))
    assert scoring_error(llm, checkpoint(family), prompts(30, 28)) < 1e-4


def test_quantized_experts_are_split_too(bundle):
    split = Bundle(bundle("mixtral", tensor_parallel=2, quantize="int4", calibration="none", target="onnxruntime"))
    graph = ir.load(split.ranks[1].graph("onnxruntime")).graph
    products = {
        tuple(node.attributes[name].value for name in ("N", "K", "bits")) for node in graph if "NBits" in node.op_type
    }
    assert {
        (128, 64, 4),
        (64, 64, 4),
        (64, 32, 4),
    } <= products  # half of gate and up, of down, and of attention's output
    report = verify(split, tokens=64)
    assert report.passed, report.as_table()


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("llama", {"tensor_parallel": 3}, r"does not divide num_attention_heads \(4\): use 2"),
        ("llama", {"tensor_parallel": 4}, "num_key_value_heads"),
        ("llama", {"pipeline_parallel": 5}, "at most the model's 4 layers"),
        ("llama", {"tensor_parallel": 2, "target": "webgpu"}, "no collectives"),
        ("llama", {"tensor_parallel": 2, "quantize": "int8", "coarse_head": True}, "cannot be combined"),
        ("gpt2", {"tensor_parallel": 2}, "no tensor_parallel plan"),
        ("gemma4", {"pipeline_parallel": 2}, "share more"),
    ],
)
def test_a_split_is_refused_before_the_weights_are_read(checkpoint, tmp_path, monkeypatch, family, options, reason):
    monkeypatch.setattr(source, "load_model", None)
    with pytest.raises(QsampleError, match=reason):
        export(checkpoint(family), tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == []


def test_ranks_cannot_be_mixed_up_or_run_alone(both_ways, tmp_path):
    copy = shutil.copytree(both_ways, tmp_path / "copy")
    with pytest.raises(QsampleError, match="open the folder above"):
        LLM(copy / "rank0")
    shutil.rmtree(copy / "rank1")
    with pytest.raises(QsampleError, match="lacks the folder rank1"):
        LLM(copy)
    shutil.copytree(copy / "rank0", copy / "rank1")
    with pytest.raises(QsampleError, match="rank1 is another rank"):
        LLM(copy)


def test_ranks_travel_through_the_hub_and_go_when_it_is_replaced(staged, bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("QSAMPLE_CACHE", str(tmp_path / "cache"))
    params = SamplingParams(seed=1, max_tokens=8)
    with stand_in_hub() as hub:
        assert CliRunner().invoke(main, ["push", "--model", str(staged), "tester/tiny"]).exit_code == 0
        assert LLM(locate("tester/tiny").path).generate([5], params) == LLM(staged).generate([5], params)
        assert CliRunner().invoke(main, ["push", "--model", str(bundle("llama")), "tester/tiny"]).exit_code == 0
        assert [name for name in hub.repos["model", "tester/tiny"] if "rank" in name] == []


def compiled(source, tmp_path, *flags):
    folder = shutil.copytree(source, tmp_path / "bundle")
    result = CliRunner().invoke(main, ["compile", "--model", str(folder), *flags], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return folder, result


@pytest.mark.qnn
@pytest.mark.filterwarnings("ignore:no Qualcomm NPU")
def test_stages_compile_for_qualcomm_and_pass_their_self_test_on_its_simulator(bundle, tmp_path):
    folder, result = compiled(
        bundle("llama", pipeline_parallel=2, target="npu", max_context=32, prefill_length=8), tmp_path
    )
    assert result.stdout.split() == [str(folder / f"rank{rank}" / "model.qnn") for rank in range(2)]
    assert len(LLM(folder).generate([5, 6], SamplingParams(max_tokens=3, ignore_eos=True))[0].token_ids) == 3
