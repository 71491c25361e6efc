"""TensorRT parses the graphs of every family and variant, and builds plans for a few that have all their operators.

Parsing takes a twentieth of a second. A build takes a second or more for each profile, however small the model is and
whatever the builder's optimization level.
"""

import io

import onnx
import pytest
from onnx import TensorProto
from tqdm import tqdm

from qsample.backends.tensorrt import plan, plan_builder
from qsample.bundle import Bundle
from tests.backends.decoders import decoders  # noqa: F401
from tests.backends.plans import build_step, first_profile_only, parsed_layers, source_graphs
from tests.checkpoints import FAMILIES
from tests.exporter import test_compiler_variants, test_precision

pytestmark = pytest.mark.tensorrt
TARGET = {"target": "tensorrt"}

# Each is a checkpoint and the options of its export.
BUNDLES = {
    **{family: (family, {}) for family in FAMILIES},
    **{name: ("llama", options) for name, options in test_compiler_variants.VARIANTS.items()},
    **test_precision.VARIANTS,
    "sparse": ("llama", {"sparsity": "2:4", "target": "portable", "calibration": "none"}),
    "drafts": ("llama", {"speculative_tokens": 4}),
    "MTP head": ("deepseek3", {"speculative_tokens": 3}),
    "speech": ("whisper", {}),
    "tensorrt, speech": ("whisper", TARGET | {"quantize": "int8"}),
    "tensorrt, shared caches": ("long-gemma4", TARGET | {"dtype": "float32", "speculative_tokens": 4}),
    "tensorrt, rings": ("long-llama4", TARGET),
    "tensorrt, hybrid": ("qwen3-next", TARGET),
    "tensorrt, windows": ("gemma3", TARGET),
    "tensorrt, sinks": ("gpt-oss", TARGET),
}
BUILT = ["tensorrt, shared caches", "tensorrt, rings", "tensorrt, hybrid", "tensorrt, windows"]
# Each of these has an operator that the others lack.
BUILT_FROM_MODEL_ONNX = ["MTP head", "mistral3", "fp8", "int4, experts", "int4 in float16, coarse head"]
BUILT_BY_OTHER_TESTS = ["sparse", "tensorrt, speech"]

TYPED = {"MatMul", "DequantizeLinear"}  # TensorRT has kernels of these for each float type, and generates the others
FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
ATTRIBUTES = ("approximate", "block_size", "interleaved", "is_causal", "mode", "reduction", "rotary_embedding_dim")


@pytest.fixture(scope="module")
def folder_of(bundle):
    def folder(name):
        family, options = BUNDLES[name]
        return bundle(family, **options) / ("mtp" if name == "MTP head" else "")

    return folder


def kinds_of_node(path):
    """Each operator of a graph, with the types of its first input and its result, and the attributes that matter."""

    def kinds(graph, outer_types):
        values = (*graph.input, *graph.value_info, *graph.output)
        types = outer_types | {value.name: value.type.tensor_type.elem_type for value in values}
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        for node in graph.node:
            own = [types.get(name, TensorProto.UNDEFINED) for name in (*node.input[:1], node.output[0])]
            own = ["float" if t in FLOATS and node.op_type not in TYPED else TensorProto.DataType.Name(t) for t in own]
            given = [f"{a.name}{a.s.decode()}" for a in node.attribute if a.name in ATTRIBUTES and (a.i or a.s)]
            yield node.op_type, *own, *sorted(given)
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from kinds(attribute.g, types)

    return set(kinds(onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False)).graph, {}))


def test_the_plans_that_are_built_have_every_operator_of_every_family_and_variant(folder_of, decoders):  # noqa: F811
    built = [
        source_graphs(folder_of(name))["step"].path for name in BUILT + BUILT_FROM_MODEL_ONNX + BUILT_BY_OTHER_TESTS
    ]
    built += [graph.path for graph in source_graphs(folder_of("tensorrt, speech")).values()]
    covered = set().union(*map(kinds_of_node, built))
    graphs = {(name, purpose): g.path for name in BUNDLES for purpose, g in source_graphs(folder_of(name)).items()}
    graphs |= {(family, "tensorrt decoder"): decoders(family) / "tensorrt.onnx" for family in FAMILIES}
    assert {name: left for name, path in graphs.items() if (left := kinds_of_node(path) - covered)} == {}


@pytest.mark.parametrize("name", BUNDLES)
def test_each_bundles_graphs_are_parsed(folder_of, name):
    assert all(parsed_layers(graph.path) for graph in source_graphs(folder_of(name)).values())


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_decoder_for_the_tensorrt_target_is_parsed(decoders, family):  # noqa: F811
    assert parsed_layers(decoders(family) / "tensorrt.onnx")


@pytest.mark.parametrize("name", BUILT)
def test_a_plan_is_built(folder_of, tmp_path, name):
    build_step(folder_of(name), tmp_path / "plan")


@pytest.mark.parametrize("name", BUILT_FROM_MODEL_ONNX)
def test_a_plan_of_model_onnx_is_built(folder_of, tmp_path, name):
    with first_profile_only():
        build_step(folder_of(name), tmp_path / "plan")


def test_a_sparse_model_is_built_with_tensorrts_flag_and_shows_its_progress(folder_of, tmp_path, monkeypatch):
    configs, configure = [], plan_builder._configure
    monkeypatch.setattr(plan_builder, "_configure", lambda *given: configs.append(configure(*given)) or configs[-1])
    bars, bar = [], tqdm(total=1, file=io.StringIO())
    monkeypatch.setattr(plan_builder, "make_bar", lambda *given: bars.append(given) or bar)
    plan_builder.build(Bundle(folder_of("sparse")), "portable", tmp_path / "plan", 2, True, [])
    assert configs[0].get_flag(plan.import_tensorrt().BuilderFlag.SPARSE_WEIGHTS)
    assert (tmp_path / "plan").stat().st_size > 100_000
    assert bars == [("compile", 1, True)] and bar.desc and bar.n == bar.total
