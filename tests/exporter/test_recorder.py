import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch

from qsample.exporter.recorder import record
from qsample.nn import Sampler
from tests.graph import seed_bytes

VOCAB = 700


def mixed_inputs(sampler, batch):
    rng = np.random.default_rng(batch)
    feeds = {
        port.name: np.full([batch, *(2 if isinstance(a, str) else a for a in port.shape[1:])], port.neutral, port.dtype)
        for port in sampler.signature.graph_inputs
    }
    feeds["logits"][:] = rng.normal(size=(batch, 1, VOCAB)) * 2
    feeds["input_ids"][:] = feeds["logits"].argmax(-1)
    feeds["seed"][:] = seed_bytes(range(batch))
    choices = {"num_tokens": [1, 2], "top_k": [0, 0, 1, 40, 300], "top_p": [1, 0.8], "repetition_penalty": [1, 1.4]}
    for name, values in (choices | {"logprobs": [0, 1]}).items():
        feeds[name][:, 0] = rng.choice(values, batch)
    return feeds


def test_the_recorder_torchs_own_exporter_and_eager_torch_agree():
    sampler = Sampler(VOCAB, control_flow=False).eval()
    names = [port.name for port in sampler.signature.graph_inputs]
    example = {name: torch.from_numpy(array) for name, array in mixed_inputs(sampler, 80).items()}
    theirs = torch.onnx.export(
        sampler, kwargs={"inputs": example}, input_names=names, opset_version=18, optimize=False, verbose=False
    )
    ours = ir.to_proto(record(sampler, {}, opset=18, lanes=5))
    onnx.checker.check_model(ours, full_check=True)

    feeds, expected = mixed_inputs(sampler, 80), sampler(example)
    for proto in (ours, theirs.model_proto):
        results = ort.InferenceSession(proto.SerializeToString()).run(None, feeds)
        for result, wanted in zip(results, expected.values(), strict=True):
            np.testing.assert_allclose(result, wanted, atol=1e-5, rtol=0)


def test_a_python_branch_on_a_tensor_is_refused():
    class Branching(Sampler):
        def forward(self, inputs, lanes):
            return super().forward(inputs, lanes) if inputs["temperature"].sum() > 0 else {}

    with pytest.raises(TypeError, match="frozen"):
        record(Branching(4), {}, opset=24, lanes=1)
