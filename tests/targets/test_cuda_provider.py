"""ONNX Runtime's real CUDA provider over stand-in libraries. All its host code runs, and no kernel does."""

import pytest

from qsample import export
from qsample.bundle import Bundle
from tests.targets import cuda_stand_in

pytestmark = pytest.mark.cuda
CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    libraries = tmp_path_factory.mktemp("cuda")
    cuda_stand_in.build(libraries)
    with cuda_stand_in.reporter(libraries) as report:
        yield report


def assert_captured(steps):
    """Two plain runs, then the one that is captured, then replays. None copies to or from the host."""
    plain = steps[0]["launches"]
    captured = {"launches": 3 * plain, "captures": 1, "replays": 1}  # the provider warms up with two runs
    assert steps == [{"launches": plain}] * 2 + [captured] + [{"replays": 1}] * 2


def assert_on_the_device(found):
    assert set(found["placed"][CPU]) <= {"Cast", "Gather", "Squeeze", "Reshape", "Concat"}  # of shapes
    assert [set(step) for step in found["prefill"]] == [{"launches"}] * 2
    assert_captured(found["decode"])
    assert found["dense"]["launches"] > 400  # through both loops


def test_smollm2_takes_at_most_500_nodes_and_copies_nothing_to_the_host(report, tmp_path, record_property):
    found = report(export("smollm2", tmp_path / "bundle", target="cuda"))
    nodes = found["placed"][CUDA] + found["placed"][CPU]
    record_property("nodes", len(nodes))
    assert len(nodes) <= 500
    assert [nodes.count(name) for name in ("GroupQueryAttention", "SwiGLU")] == [30, 30]
    assert_on_the_device(found)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quantized_gemma_loads_in_bfloat16(report, bundle, quantize):
    folder = bundle("gemma3", target="cuda", quantize=quantize, calibration="none")
    assert Bundle(folder).manifest.options.dtype == "bfloat16"
    found = report(folder)
    assert found["placed"][CUDA].count("MatMulNBits") == 17
    assert_on_the_device(found)


def test_steps_with_drafts_are_captured(report, bundle):
    found = report(bundle("llama", target="cuda", speculative_tokens=4))
    assert_on_the_device(found)
    assert_captured(found["drafts"])


def test_the_portable_graph_runs_but_waits_for_the_host(report, bundle):
    assert [set(step) for step in report(bundle("llama"))["decode"]] == [{"launches", "downloads"}] * 5


@pytest.mark.parametrize(("quantize", "operator"), [(None, "MoE"), ("int4", "QMoE")])
def test_experts_are_routed_on_the_device(report, bundle, quantize, operator):
    found = report(bundle("mixtral", target="cuda", quantize=quantize, calibration="none"))
    assert found["placed"][CUDA].count(operator) == 4
    found["decode"][0] = found["decode"][1]  # in the first run of a shape, the provider tries out its kernels
    assert_on_the_device(found)


def test_a_hybrid_is_captured(report, bundle):
    assert_on_the_device(report(bundle("qwen3.5", target="cuda")))
