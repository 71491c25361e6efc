"""A bundle holds the targets that were asked for, and a back end takes the best of them."""

import json
import shutil
import sys
from types import SimpleNamespace

import onnx
import onnx_ir as ir
import pytest
from click.testing import CliRunner

from qsample import LLM, LogitsSampler, QsampleError, SamplingParams, export, export_sampler
from qsample.bundle import Bundle, Runtime
from qsample.cli import main
from qsample.exporter import pipeline
from qsample.exporter.editing import nodes
from qsample.exporter.targets import onnxruntime, portable
from qsample.exporter.weights import INLINE_BYTES, WeightFiles, save
from qsample.options import OPTIONS, TARGETS
from qsample.support import SUPPORT, Support
from qsample.verify.checks import verify
from tests.backends.stand_ins import stand_in_gpu
from tests.runtime.test_llm import mixed_requests


def graph_files(folder):
    return {path.name for path in folder.glob("*.onnx")}


def with_scoring(*stems):
    return {f"{stem}{ending}" for stem in stems for ending in (".onnx", ".score.onnx")}


def edit_manifest(folder, change):
    content = json.loads((folder / "qsample.json").read_text())
    change(content)
    (folder / "qsample.json").write_text(json.dumps(content))


def test_with_no_target_the_bundle_has_the_portable_graph_and_those_for_the_cpu(bundle):
    manifest = json.loads((bundle("llama") / "qsample.json").read_text())
    assert graph_files(bundle("llama")) == with_scoring("model", "model.onnxruntime", "model.native")
    assert list(manifest["graphs"])[::2] == ["portable", "onnxruntime", "native"]


def test_one_target_alone_generates_and_verifies(bundle, llm):
    alone = bundle("llama", target="onnxruntime")
    assert graph_files(alone) == with_scoring("model.onnxruntime", "model.native")
    assert LLM(alone).generate(*mixed_requests(8)) == llm.generate(*mixed_requests(8))
    report = verify(Bundle(alone), tokens=32)
    assert report.passed, report.as_table()


def test_each_graphs_own_signature_is_recorded(bundle):
    opened = Bundle(bundle("llama", dtype="float16"))
    for name, details in opened.manifest.graph_details.items():
        found = {value.name: value.dtype.numpy().name for value in ir.load(opened.graph(name)).graph.inputs}
        assert found == {port.name: port.dtype for port in details.signature.graph_inputs}
        inner = "unpicked_0" if details.purpose == "score" else "key_cache_0"
        assert found[inner] == ("float16" if details.target == "portable" else "float32")


def test_a_static_half_precision_bundle_runs(bundle):
    (done,) = LLM(bundle("scripted", dtype="float16", batch_size=2)).generate([4])
    assert done.token_ids == [5, 9]


def test_a_back_end_with_no_graph_says_which_target_to_export(sampler_bundle):
    with stand_in_gpu(), pytest.raises(QsampleError, match=r"exported for onnxruntime.*Export it with --target \w+"):
        LogitsSampler(sampler_bundle(4, target="onnxruntime"), backend="onnxruntime-tensorrt")


def test_an_older_runtime_gets_the_graph_that_it_can_run(sampler_bundle):
    def best(version):
        return Bundle(sampler_bundle(4)).best_graph(Runtime("onnxruntime", version, "onnxruntime")).path.name

    assert (best("1.32.0"), best("1.31.1")) == ("model.onnxruntime.onnx", "model.onnx")
    with pytest.raises(QsampleError, match=r"needs onnxruntime 1\.25 or later, and this is 1\.24\.1"):
        best("1.24.1")


def test_what_two_graphs_both_read_is_stored_once(tmp_path):
    def model(*fills):
        tensors = [ir.tensor(bytearray([fill]) * INLINE_BYTES, ir.DataType.UINT8) for fill in fills]
        values = [ir.val(f"w{index}", const_value=tensor) for index, tensor in enumerate(tensors)]
        return ir.Model(ir.Graph([], [], nodes=[], initializers=values), ir_version=10)

    files, first, second = WeightFiles(tmp_path), model(1, 2), model(2, 3)
    files.move(first, "a.data")
    files.move(second, "b.data")
    assert save(second, tmp_path / "b.onnx") == ("b.onnx", "a.data", "b.data")
    assert (tmp_path / "b.data").stat().st_size == INLINE_BYTES
    assert [tensor.raw_data[0] for tensor in onnx.load(tmp_path / "b.onnx").graph.initializer] == [2, 3]


def test_a_new_target_is_one_folder_and_a_row_of_the_table(tmp_path, monkeypatch):
    class Wide(onnxruntime.OnnxRuntime):
        lanes = 4

        def brings(self, options):
            return ()

    monkeypatch.setitem(sys.modules, "qsample.exporter.targets.wide", SimpleNamespace(TARGET=Wide()))
    monkeypatch.setitem(SUPPORT, "wide", Support("onnxruntime", lacks={}))
    option = OPTIONS["target"]
    monkeypatch.setitem(
        OPTIONS, "target", option._replace(declared=option.declared._replace(choices=(*TARGETS, "wide")))
    )
    sampler = LogitsSampler(export_sampler(300, tmp_path / "out", target="wide"))
    sampler.admit(0, SamplingParams(temperature=0))
    assert (graph_files(tmp_path / "out"), sampler.step([range(300)]).tolist()) == ({"model.wide.onnx"}, [299])


def test_a_sampler_that_draws_wrongly_is_not_written(tmp_path, monkeypatch):
    def without_noise(model):
        for node in nodes(model.graph, "Log"):
            node.op_type = "Floor"

    monkeypatch.setattr(portable.Portable, "sampler_passes", lambda *_: [without_noise])
    with pytest.raises(QsampleError, match=r"model\.onnx draws other tokens"):
        export_sampler(100, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_quantized_weight_that_no_pass_lowers_fails_the_export(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(portable, "lower_to_dequantize", lambda model: None)
    with pytest.raises(QsampleError, match="no way to read the quantized weight"):
        export(checkpoint("scripted"), tmp_path / "out", quantize="int8")


def test_commands_that_export_on_demand_take_the_options(checkpoint, bundle, tmp_path, monkeypatch):
    calls, ready = [], bundle("scripted", quantize="int8")

    def record(model, output, progress, revision, **options):
        calls.append(options)
        shutil.copytree(ready, output)

    def run(*arguments):
        return CliRunner().invoke(main, list(map(str, arguments)), env={"QSAMPLE_CACHE": str(tmp_path / "cache")})

    monkeypatch.setattr(pipeline, "export", record)
    flags = ["--model", checkpoint("scripted"), "--quantize", "int8", "--max-context", 32, "--target", "onnxruntime"]
    assert run("generate", *flags, "--prompt", "A").stdout == "five\n"
    assert run("dataset", *flags, "-o", tmp_path / "rows", "--total-tokens", 2, "--max-tokens", 2).exit_code == 0
    assert calls == [{"target": ("onnxruntime",), "quantize": "int8", "max_context": 32, "speculative_tokens": 0}]
    refused = run("generate", "--model", ready, "--quantize", "int4", "--prompt", "A")
    assert "quantize is 'int4', but this bundle was exported with quantize 'int8'" in refused.stderr
    for command in ("export", "generate", "serve", "dataset", "verify", "compile", "push"):
        assert OPTIONS.keys() <= {option.name for option in main.commands[command].params}


@pytest.mark.parametrize("options", [{"target": "tpu"}, {"target": 5}, {"max_context": 1}, {"recipe": 3}], ids=str)
def test_a_bad_option_is_named(tmp_path, options):
    with pytest.raises(QsampleError) as caught:
        export("anything", tmp_path / "out", **options)
    assert [caught.value.field] == list(options)
