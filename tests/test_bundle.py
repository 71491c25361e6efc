import errno
import json
import os
import shutil
from pathlib import Path

import onnx
import pytest
from onnx import helper

from qsample import LLM, LogitsSampler, QsampleError, SamplingParams
from qsample.bundle import FORMAT_VERSION, Bundle, write_manifest


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle("llama"), tmp_path / "moved élsewhere")


def test_a_moved_bundle_gives_the_same_tokens(llm, copy):
    params = SamplingParams(seed=1, max_tokens=12)
    assert LLM(copy).generate("Hello", params) == llm.generate("Hello", params)


def test_an_export_is_in_the_latest_format(bundle):
    assert json.loads((bundle("llama") / "qsample.json").read_text())["format_version"] == FORMAT_VERSION == 3


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["program.json", "model.native.data", "tokenizer.json"])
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
        (lambda m: m | {"format_version": 4, "kind": ["new", "shape"]}, "format version 4.*Upgrade"),
        (lambda m: m | {"vocab_size": "many"}, "damaged.*Expected `int`, got `str`.*vocab_size"),
        (lambda m: {k: v for k, v in m.items() if k != "signature"}, "damaged.*missing required field `signature`"),
        (lambda m: m | {"graphs": {"portable": ["../model.onnx"]}}, "damaged.*not a plain file name"),
        (lambda m: m | {"options": {"max_top_k": 1.5}}, "damaged.*got `float`.*options.max_top_k"),
        (lambda m: [m], "damaged"),
    ],
)
def test_a_damaged_or_newer_manifest_is_refused(copy, change, message):
    path = copy / "qsample.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    with pytest.raises(QsampleError, match=message):
        LLM(copy)


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("max_context", lambda context: 2 * context),
        ("max_chunk", lambda chunk: chunk - 1),
        ("num_valid", lambda count: count + 1),
        ("options", lambda options: options | {"max_top_k": 1024}),
        ("graph_details", lambda graphs: graphs | {"native": graphs["onnxruntime"]}),
    ],
)
def test_a_manifest_that_was_edited_away_from_its_graphs_is_refused_at_load(copy, key, change):
    content = json.loads((copy / "qsample.json").read_text())
    (copy / "qsample.json").write_text(json.dumps(content | {key: change(content[key])}))
    with pytest.raises(QsampleError, match=f"{key} was edited"):
        LLM(copy)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({'"max_context": 64': '"max_context": 128'}, "max_context is 128"),
        ({'"vocab_size": 320': '"vocab_size": 400'}, "vocab_size is 400"),
        ({'"max_chunk": 64': '"max_chunk": 65'}, "max_chunk must be between 1 and 64"),
        ({'"max_context": 64': '"max_context": 128', " 127,": " 255,"}, "key_cache_0 has another shape in model"),
    ],
)
@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_manifest_without_checksums_of_its_keys_is_held_to_its_graphs_shapes(tmp_path, name, edits, message):
    path = shutil.copytree(Path(__file__).with_name("stored") / name, tmp_path / name) / "qsample.json"
    for old, new in edits.items():
        path.write_text(path.read_text().replace(old, new))
    with pytest.raises(QsampleError, match=message):
        LLM(path.parent)


def test_a_manifest_may_be_laid_out_anew_and_have_its_defaults_edited(copy):
    content = json.loads((copy / "qsample.json").read_text().replace("1.0,", "1,"))
    content["generation"]["defaults"] = {"max_tokens": 3, "min_tokens": 3}
    (copy / "qsample.json").write_text(json.dumps(content, sort_keys=True))
    assert len(LLM(copy).generate("Hello")[0].token_ids) == 3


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


def model_holding(place, location):
    """A graph file's content, with one external tensor at `place`."""
    tensor = onnx.TensorProto(name="t", data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=location)
    sparse, model = onnx.SparseTensorProto(indices=tensor), onnx.ModelProto()
    inner = onnx.GraphProto(initializer=[tensor])
    values = {"tensor": tensor, "sparse": sparse, "graph": inner}
    values |= {f"{name}s": [value] for name, value in values.items()}
    if place in values:
        model.graph.node.append(helper.make_node("Any", [], [], value=values[place]))
    elif place == "initializer":
        model.graph.CopyFrom(inner)
    elif place == "sparse initializer":
        model.graph.sparse_initializer.add(values=tensor)
    elif place == "function":
        model.functions.add(node=[helper.make_node("If", [], [], then_branch=inner)])
    elif place == "function default":
        model.functions.add(attribute_proto=[helper.make_attribute("value", tensor)])
    else:
        model.training_info.add(algorithm=inner)
    return model.SerializeToString()


def with_graph(folder, content):
    (folder / "model.onnx").write_bytes(content)
    write_manifest(folder, Bundle(folder).manifest)
    return Bundle(folder)


ATTRIBUTES = ["tensor", "tensors", "sparse", "sparses", "graph", "graphs"]


@pytest.mark.parametrize(
    "place", ["initializer", "sparse initializer", "function", "function default", "training", *ATTRIBUTES]
)
def test_a_graph_may_read_only_the_files_that_the_manifest_lists(copy, place):
    assert with_graph(copy, model_holding(place, "tokenizer.json")).graph() == copy / "model.onnx"
    for location in ("../secret", str(copy / "tokenizer.json"), "unlisted"):
        with pytest.raises(QsampleError, match=r"model\.onnx reads .* does not list"):
            with_graph(copy, model_holding(place, location)).graph()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (onnx.ModelProto(graph=onnx.GraphProto(node=[{"op_type": "EPContext"}])).SerializeToString(), "compiled code"),
        (model_holding("initializer", "tokenizer.json")[:-3], "cut short"),
        (b"\xba\x80\x80\x80\x10" + model_holding("initializer", "../secret")[1:], "malformed"),  # a tag over 32 bits
        (b"\0\0\0\0ORTM", "not an ONNX file"),
    ],
    ids=["engine", "short", "tag", "flatbuffer"],
)
def test_a_graph_that_cannot_be_checked_is_refused(copy, content, reason):
    with pytest.raises(QsampleError, match=reason):
        with_graph(copy, content).graph()


def test_a_link_may_lead_only_to_the_very_bytes_that_the_manifest_describes(copy, tmp_path):
    (copy / "tokenizer.json").symlink_to((copy / "tokenizer.json").rename(tmp_path / "elsewhere"))
    LLM(copy)
    (tmp_path / "elsewhere").write_text("a secret")
    with pytest.raises(QsampleError, match=r"tokenizer\.json has 8 bytes"):
        LLM(copy)
    (tmp_path / "elsewhere").unlink()
    os.mkfifo(tmp_path / "elsewhere")
    with pytest.raises(QsampleError, match="not a regular file"):
        LLM(copy)


def test_a_lack_of_memory_is_not_taken_for_damage(bundle, monkeypatch):
    def refused(*_, **__):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr("mmap.mmap", refused)
    with pytest.raises(QsampleError, match=r"^cannot read .*model.onnx: Cannot allocate memory$"):
        Bundle(bundle("llama")).graph()
