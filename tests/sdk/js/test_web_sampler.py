"""The sampler draws the same tokens on onnxruntime-web as elsewhere."""

import json
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

from tests import portability
from tests.examples.cases import program
from tests.sdk.js.scripts import node_package

pytestmark = pytest.mark.system


def run_on_web(files, feeds, output):
    """An int32 output of the graph `files[0]`, flattened."""
    inputs = [
        {"name": name, "dtype": array.dtype.name, "shape": array.shape, "size": array.nbytes}
        | {"batched": name != "token_masks"}
        for name, array in feeds.items()
    ]
    job = {
        "runtime": (node_package("onnxruntime-web") / "dist" / "ort.node.min.mjs").as_uri(),
        "graph": str(files[0]),
        "weights": [str(path) for path in files[1:]],
        "inputs": inputs,
        "output": output,
        "rows": len(feeds["seed"]),
        "batch": 500,
    }
    given = b"".join([json.dumps(job).encode(), b"\n", *(array.tobytes() for array in feeds.values())])
    # V8 would spend longer optimising the WebAssembly than these runs take.
    command = [program("node"), "--liftoff-only", Path(__file__).with_name("wasm.mjs")]
    return np.frombuffer(subprocess.check_output(command, input=given, timeout=300), np.int32)


@pytest.mark.parametrize("kind", portability.KINDS)
def test_tokens_agree_with_onnxruntime_and_torch(sampler_bundle, kind):
    bundle, feeds = sampler_bundle(portability.VOCAB), portability.feeds(kind)
    files = [bundle / name for name in json.loads((bundle / "qsample.json").read_text())["graphs"]["portable"]]
    session = ort.InferenceSession(files[0])
    native = np.concatenate([session.run(["tokens"], batch)[0] for batch in portability.in_batches(feeds)]).ravel()

    web = run_on_web(files, feeds, "tokens")
    assert web.shape == (10_000,)
    assert web.min() >= 0
    agreement = {"onnxruntime": (web == native).mean(), "torch": (web == portability.eager_tokens(kind)).mean()}
    assert min(agreement.values()) >= 0.999, agreement


def test_the_integer_noise_is_identical(tmp_path):
    model, feeds, expected = portability.noise_case()
    (tmp_path / "noise.onnx").write_bytes(model)
    np.testing.assert_array_equal(run_on_web([tmp_path / "noise.onnx"], feeds, "bits"), expected.ravel())
