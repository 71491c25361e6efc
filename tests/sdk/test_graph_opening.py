"""Which graph the C library gives to ONNX Runtime, and what it refuses to."""

import random
import re
import shutil

import onnx
import onnxruntime
import pytest

from tests.sdk.graph_runs import (
    BAD_ARGUMENT,
    BAD_BUNDLE,
    OK,
    RUN_FAILED,
    STATIC,
    STORED,
    UNSUPPORTED,
    WITH_DRAFTS,
    Editable,
    opener,
    outcome,
    this_runtime,
)

pytestmark = pytest.mark.system


def test_auto_takes_the_kernels_unless_they_are_plain_c_or_too_old(built, tmp_path):
    edited, build = Editable(STORED / "format-3", tmp_path), built("onnxruntime")
    assert outcome(build, edited.path).words == "native"
    assert outcome(build, edited.path, {"QSAMPLE_ISA": "plain"}).words == "onnxruntime"
    with edited.manifest() as manifest:
        manifest["graph_details"]["native"]["requires"]["native"] = "99"
    assert re.search(r"needs native 99 or later, and this is \d", outcome(build, edited.path).words)


def test_the_best_graph_that_the_runtimes_version_allows_is_taken(built, bundle, tmp_path):
    """A graph that was read would fail its checksum."""
    edited = Editable(bundle("llama"), tmp_path)
    (edited.path / "model.onnxruntime.onnx").write_bytes(b"spoilt")
    with opener(built("onnxruntime"), backend="onnxruntime") as attempt:
        assert "model.onnxruntime.onnx has 6 bytes" in attempt(edited.path).words
        with edited.manifest() as manifest:
            manifest["graph_details"]["onnxruntime"]["requires"]["onnxruntime"] = "1.100"
        assert attempt(edited.path) == attempt(bundle("llama"))
        with edited.manifest() as manifest:
            for name, version in [("onnxruntime", "2"), ("portable", "1.100")]:
                manifest["graph_details"][name]["requires"]["onnxruntime"] = version
        message = f"needs onnxruntime 1.100 or later, and this is {onnxruntime.__version__}"
        assert attempt(edited.path).words.endswith(message)


@pytest.mark.parametrize(
    ("name", "options", "code", "words"),
    [
        ("format-2", {"kv_cache": "int8"}, BAD_ARGUMENT, "kv_cache needs the native back end"),
        ("format-2", {"max_context": 65}, BAD_ARGUMENT, "max_context must be at most 64"),
        ("format-2", {"backend": "torch"}, BAD_ARGUMENT, "backend must be auto, native, onnxruntime, "),
        ("format-2", {"provider_library": "x"}, BAD_ARGUMENT, "provider_library applies only to"),
        ("format-2", {"backend": "webgpu"}, UNSUPPORTED, "Export it with --target webgpu"),
        ("format-2", {"backend": "native"}, UNSUPPORTED, "the native back end can run no graph"),
        ("format-1", {"backend": "onnxruntime-cuda"}, UNSUPPORTED, "ONNX Runtime that has CUDAExecutionProvider"),
        ("format-1-static", {"slots": 3}, BAD_ARGUMENT, "static batch size, 2"),
        ("format-1-sampler", {}, UNSUPPORTED, '"sampler"'),
        ("format-2-speech", {}, UNSUPPORTED, '"speech"'),
        ("format-2-split", {}, UNSUPPORTED, '"split model"'),
    ],
)
def test_what_does_not_apply_is_refused(built, tmp_path, name, options, code, words):
    found = outcome(built("onnxruntime"), STORED / name, this_runtime(tmp_path), **options)
    assert found.code == code and words in found.words


def test_a_graph_reads_only_files_that_are_verified(built, bundle, tmp_path):
    edited, name = Editable(bundle("llama"), tmp_path), "model.onnxruntime.onnx"
    model, weights = onnx.load(edited.path / name), edited.path / "model.weights"
    onnx.save(model, edited.path / name, save_as_external_data=True, location=weights.name)
    whole = model.SerializeToString()
    shutil.copy(weights, edited.path / "other.weights")
    model.graph.node.add(op_type="EPContext", domain="com.microsoft")
    graphs = {
        "reads other.weights, which qsample.json does not list": whole.replace(b"model.weights", b"other.weights"),
        "holds compiled code": model.SerializeToString(),
        "is not an ONNX graph": whole[: len(whole) // 2],
    }
    with opener(built("address"), backend="onnxruntime") as attempt:
        for words, graph in graphs.items():
            (edited.path / name).write_bytes(graph)
            edited.list_files(name, weights.name)
            found = attempt(edited.path)
            assert found.code == BAD_BUNDLE and words in found.words
        (edited.path / name).write_bytes(whole)
        edited.list_files(name, weights.name)
        assert attempt(edited.path).code == OK
        weights.write_bytes(weights.read_bytes()[::-1])
        assert "model.weights does not have its checksum" in attempt(edited.path).words


def damage(signature, chance):
    """Change one thing in a signature, and say what."""
    kind = chance.choice([kind for kind, ports in signature.items() if ports])
    ports, everything = signature[kind], [port for ports in signature.values() for port in ports]
    port, other = chance.choice(ports), chance.choice(everything)
    key = chance.choice(["name", "dtype", "shape", "axis", "axis", "output", "role", "time_axis", "ring", "port"])
    sizes = [0, 1, 2, 3, 21, 321, 2**31 - 1, 2**40, -1, "batch_size", "sequence_length", "num_masks", "num_biases"]
    if key == "port":
        ports.remove(port) if chance.random() < 0.5 else ports.append(other)
    elif key == "axis":
        port["shape"][chance.randrange(len(port["shape"]))] = chance.choice(sizes)
    else:
        port[key] = chance.choice([other.get(key), other.get(key), None, 7, "int32", [1] * 7, [*port["shape"], 2]])
    return f"{key} of {port} in {kind}"


@pytest.mark.parametrize(
    ("options", "graph", "count"),
    [(None, "onnxruntime", 24), (WITH_DRAFTS, "dense", 8), (STATIC, "decode", 6)],
    ids=["step", "dense", "decode"],
)
def test_a_damaged_signature_is_refused_or_changes_no_token(built, bundle, tmp_path, options, graph, count):
    folder = bundle("llama", **options) if options else STORED / "format-2-truncating"  # which loads the soonest
    edited, chance, codes = Editable(folder, tmp_path), random.Random(0), []
    with opener(built("address"), backend="onnxruntime") as attempt:
        healthy = attempt(edited.path)
        for number in range(count):
            with edited.manifest() as manifest:
                signed = manifest if number % 6 == 5 else manifest["graph_details"][graph]
                change = damage(signed["signature"], chance)
            found = attempt(edited.path)
            assert found.code != OK or found == healthy, change
            codes.append(found.code)
    assert healthy.code == OK and codes.count(BAD_BUNDLE) > len(codes) / 4


def test_a_manifest_cannot_claim_more_than_the_graph_has(built, bundle, tmp_path):
    edited = Editable(bundle("llama", **WITH_DRAFTS), tmp_path)
    with opener(built("address")) as attempt:
        for key, port in [("max_context", "key_cache_0"), ("vocab_size", "token_masks")]:
            with edited.manifest() as manifest:
                manifest[key] += 1
            found = attempt(edited.path)
            assert found.code == BAD_BUNDLE and port in found.words
        with edited.manifest() as manifest:
            del manifest["graph_details"]["dense"]
        found = attempt(edited.path)
        assert found.code == RUN_FAILED and "status 5" in found.words
