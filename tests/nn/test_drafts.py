"""Several sampled positions a row."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from qsample.exporter.recorder import record
from qsample.exporter.targets.native.sampler import native_sampler
from qsample.nn import Sampler
from tests.graph import one_thread, seed_bytes

VOCAB = 600


@pytest.fixture(scope="module")
def run(on_cpu):
    sampler = Sampler(VOCAB, speculative=True)
    model = native_sampler(sampler, {}, 24) if on_cpu == "native" else record(sampler, {}, opset=24, lanes=2)
    session = ort.InferenceSession(ir.to_proto(model).SerializeToString(), one_thread())

    def run(logits, ids, drafts, **values):
        batch, positions, _ = logits.shape
        sizes = {"batch_size": batch, "sampled_positions": positions}
        feeds = {
            port.name: np.full(
                [sizes.get(a, 1) if isinstance(a, str) else a for a in port.shape], port.neutral, port.dtype
            )
            for port in sampler.signature.graph_inputs
        }
        width = max(map(len, ids))
        feeds |= {"logits": logits, "input_ids": np.array([row + [0] * (width - len(row)) for row in ids], np.int32)}
        feeds["seed"] = seed_bytes(range(batch))
        for name, value in (values | {"num_tokens": list(map(len, ids)), "num_drafts": drafts}).items():
            feeds[name][:, 0] = value
        return dict(zip([o.name for o in session.get_outputs()], session.run(None, feeds), strict=True))

    return run


def test_drafts_are_kept_while_they_match_plain_sampling_and_rejected_ones_leave_no_trace(run):
    logits = np.random.default_rng(0).normal(size=(3, 1, VOCAB)).astype(np.float32) * 4
    settings = {"prompt_length": 1, "frequency_penalty": 1.5, "top_k": [1, 4, 0], "top_p": [1, 1, 0.9]}
    plain = [[7], [7], [7]]
    for _ in range(4):
        for row, token in zip(plain, run(logits, plain, 0, **settings)["tokens"][:, 0].tolist(), strict=True):
            row.append(token)

    wrong = (plain[1][2] + 1) % VOCAB
    ids = [plain[0][:4], [*plain[1][:2], wrong, plain[1][3]], plain[2][:3]]
    out = run(np.repeat(logits, 4, 1), ids, [3, 3, 2], **settings)
    assert out["num_accepted"].ravel().tolist() == [3, 1, 2]
    assert out["tokens"].tolist() == [plain[0][1:5], [*plain[1][1:3], -1, -1], [*plain[2][1:4], -1]]
    for row, kept in enumerate([3, 1, 2]):
        assert (
            out["frequency_state_out"][row].tolist() == np.bincount(plain[row][1 : 1 + kept], minlength=VOCAB).tolist()
        )
