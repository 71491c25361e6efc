"""Each vendor's toolchain takes the processors, and gives the tokens of the eager sampler."""

import pytest

from qsample import QsampleError, export_sampler
from tests.backends.plans import compiled, first_profile_only
from tests.processors import cases
from tests.processors.cases import EVERYTHING, VOCAB
from tests.processors.test_refusals import AT_THE_LINE, written


@pytest.fixture(scope="module")
def for_vendors(sampler_bundle):
    targets = cases.Named(["openvino", "webgpu", "tensorrt", "cuda"])
    return sampler_bundle(VOCAB, processors=cases.Named([*EVERYTHING, cases.Idioms]), target=targets)


@pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("openvino", "webgpu")]
)
def test_a_runtime_draws_the_eager_tokens(for_vendors, backend):
    kinds = [{"extra": cases.OWN | {"amount": 1.5}, "top_k": k} for k in (1, 20, 0)] + cases.mixed()
    assert cases.tokens(for_vendors, backend, kinds, steps=8) == cases.tokens(for_vendors, "torch", kinds, steps=8)


@pytest.mark.tensorrt
def test_tensorrt_builds_the_step_and_its_dense_graph(for_vendors, tmp_path):
    with first_profile_only():
        folder, _ = compiled(for_vendors, tmp_path)
    assert (folder / "model.plan.dense").stat().st_size > 100_000


@pytest.mark.qnn
@pytest.mark.filterwarnings("ignore:no Qualcomm NPU")
def test_an_npu_keeps_the_tokens_and_leaves_the_rest_to_the_cpu(sampler_bundle):
    kinds = [cases.KINDS["all"] | {"extra": {"echo_penalty": 0.7}}, {"top_k": 5, "extra": {"echo_penalty": 2}}]
    processors = cases.Named(EVERYTHING[1:])
    folder = sampler_bundle(VOCAB, processors=processors, target="npu", batch_size=2, prefill_length=64)
    assert cases.tokens(folder, "qnn", kinds, steps=4) == cases.tokens(folder, "torch", kinds, steps=4)


@pytest.mark.webgpu
def test_what_webgpu_cannot_replay_is_refused(tmp_path):
    name = written(tmp_path, "logits[torch.arange(logits.shape[0]), recent[:, 1]] -= amount[:, 0]")
    with pytest.raises(QsampleError, match="webgpu cannot run the operator ScatterND" + AT_THE_LINE):
        export_sampler(50, tmp_path / "bundle", processors=[name], target="webgpu")
