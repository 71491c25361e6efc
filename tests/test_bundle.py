import json
import shutil

import pytest

from qsample import LLM, LogitsSampler, QsampleError, SamplingParams


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle("llama"), tmp_path / "moved élsewhere")


def test_a_moved_bundle_gives_the_same_tokens(llm, copy):
    params = SamplingParams(seed=1, max_tokens=12)
    assert LLM(copy).generate("Hello", params) == llm.generate("Hello", params)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["model.onnxruntime.onnx", "tokenizer.json"])
@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (flip_a_bit, "checksum"),
        (lambda path: path.write_bytes(b"short"), "5 bytes"),
        (lambda path: path.unlink(), "cannot read"),
    ],
)
def test_a_damaged_file_is_named(copy, name, spoil, reason):
    spoil(copy / name)
    with pytest.raises(QsampleError, match=f"damaged.*({name}.*{reason}|{reason}.*{name})"):
        LLM(copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m | {"format_version": 2, "kind": ["new", "shape"]}, "format version 2.*Upgrade"),
        (lambda m: m | {"vocab_size": "many"}, "damaged.*vocab_size must be int"),
        (lambda m: {k: v for k, v in m.items() if k != "signature"}, "damaged.*lacks signature"),
        (lambda m: m | {"graphs": {"portable": ["../model.onnx"]}}, "damaged.*not a plain file name"),
        (lambda m: [m], "damaged"),
    ],
)
def test_a_damaged_or_newer_manifest_is_refused(copy, change, message):
    path = copy / "qsample.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    with pytest.raises(QsampleError, match=message):
        LLM(copy)


def test_a_truncated_or_missing_manifest_is_refused(copy):
    (copy / "qsample.json").write_text('{"format_')
    with pytest.raises(QsampleError, match="damaged"):
        LLM(copy)
    (copy / "qsample.json").unlink()
    with pytest.raises(QsampleError, match=r"no qsample\.json"):
        LLM(copy)


def test_each_kind_of_bundle_points_to_its_own_class(bundle, sampler_bundle):
    with pytest.raises(QsampleError, match="LogitsSampler"):
        LLM(sampler_bundle(4))
    with pytest.raises(QsampleError, match="LLM"):
        LogitsSampler(bundle("llama"))
