"""Plans of a split model, and the releases of TensorRT and the GPUs that can join its shards."""

import shutil
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from qsample import QsampleError
from qsample.backends import Setup, open_backend
from qsample.backends.tensorrt import nccl, plan, plan_builder
from qsample.bundle import Bundle
from tests.backends import plans
from tests.backends.stand_ins import stand_in_gpu


@pytest.fixture(scope="module")
def split(bundle):
    return bundle("llama", pipeline_parallel=2, tensor_parallel=2, speculative_tokens=4, target="tensorrt")


@pytest.fixture(scope="module")
def shard(split):
    return Bundle(split).ranks[0]


@pytest.fixture(scope="module")
def stage(bundle):
    return Bundle(bundle("llama", pipeline_parallel=2, target="tensorrt", dtype="float32")).ranks[0]


@pytest.mark.tensorrt
def test_each_rank_builds_a_plan_with_tensorrts_own_collectives(split, tmp_path):
    plans.build_step(split / "rank0", tmp_path / "plan")  # with every profile
    with plans.first_profile_only():
        folder, printed = plans.compiled(split, tmp_path)
    built = [folder / f"rank{rank}" / "model.plan" for rank in range(4)]
    assert printed == list(map(str, built)) and len({path.read_bytes() for path in built}) == 4
    layers = plans.parsed_layers(folder / "rank3" / "model.tensorrt.onnx")
    assert layers.count("DIST_COLLECTIVE") == 5  # two a layer, and the logits
    assert "capsule" in plan.import_tensorrt().IExecutionContext.set_communicator.__doc__.lower()
    assert '"ncclComm_t"' in repr(nccl.as_capsule(4096))


def test_compile_suggests_a_split_and_still_compiles(bundle, tmp_path):
    folder = shutil.copytree(bundle("llama"), tmp_path / "bundle")
    with stand_in_gpu("tensorrt_rtx"):
        result = plans.compile_(folder, "--gpu-memory", "0.01")
    assert result.exit_code == 0 and (folder / plan.PLAN).exists()
    assert "Export with --pipeline-parallel 2 or --tensor-parallel 2 or" in result.stderr


@pytest.mark.parametrize(
    ("version", "capability", "reason"),
    [("10.15.1.29", (8, 9), r"tensorrt 10\.16 or later"), ("10.16.1.11", (7, 5), r"from compute capability 8\.0")],
)
def test_what_cannot_join_shards_refuses_to_compile_or_load_them_and_takes_stages(
    shard, stage, version, capability, reason
):
    with stand_in_gpu() as gpu:
        sys.modules["tensorrt"].__version__, gpu.capability = "10.16.0.72", (8, 0)
        compiled = Bundle(gpu.compiled(shard.path))
        sys.modules["tensorrt"].__version__, gpu.capability = version, capability
        with pytest.raises(QsampleError, match=reason):
            gpu.compiled(shard.path)
        with pytest.raises(QsampleError, match=reason):
            open_backend("tensorrt", compiled, Setup(1))
        assert (gpu.compiled(stage.path) / plan.PLAN).exists()


def test_shards_are_neither_compiled_for_turing_nor_sent_to_compile_for_it(shard, tmp_path):
    with stand_in_gpu("tensorrt_rtx") as gpu:
        with pytest.raises(QsampleError, match="Turing cannot join shards") as caught:
            plan.compile_bundle(Bundle(shutil.copytree(shard.path, tmp_path / "copy")), turing=True)
        assert caught.value.field == "turing"
        compiled, gpu.capability = Bundle(gpu.compiled(shard.path)), (7, 5)
        with pytest.raises(QsampleError, match="--pipeline-parallel in place"):
            open_backend("tensorrt", compiled, Setup(1))


def test_only_a_shard_on_10_16_is_built_with_the_preview_feature(shard, stage, tmp_path, monkeypatch):
    def features_switched_on(rank, version, **features):
        trt = MagicMock(__name__="tensorrt", __version__=version, PreviewFeature=SimpleNamespace(**features))
        trt.ILogger = trt.IProgressMonitor = object
        builder = trt.Builder.return_value
        builder.create_network.return_value.num_inputs = 0
        builder.build_serialized_network.return_value = memoryview(b"plan")
        monkeypatch.setitem(sys.modules, "tensorrt", trt)
        plan_builder.build(rank, "tensorrt", tmp_path / "plan", 2, False, [])
        return [call.args for call in builder.build_serialized_network.call_args.args[1].set_preview_feature.mock_calls]

    assert features_switched_on(shard, "10.16.1.11", MULTIDEVICE_RUNTIME_10_16=3) == [(3, True)]
    assert features_switched_on(stage, "10.16.1.11", MULTIDEVICE_RUNTIME_10_16=3) == []
    assert features_switched_on(shard, "11.0.0") == []
