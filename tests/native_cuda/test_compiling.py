"""The real NVRTC takes the kernels for every GPU that they claim, at real models' sizes."""

import re

import pytest

from qsample.backends.native_cuda.compiler import Compiler, headers, source_of
from qsample.backends.native_cuda.step import Bucket
from tests.checkpoints import FAMILIES
from tests.native_cuda import sizes
from tests.native_cuda.bundles import QUANTIZED, edited, with_zeros

pytestmark = pytest.mark.emulator
CAPABILITIES = [(8, 0), (8, 7), (8, 9), (9, 0), (10, 0), (12, 0)]
SHARED_BYTES = 48 << 10  # what every one of them gives a block that does not ask for more
each_gpu = pytest.mark.parametrize("capability", CAPABILITIES, ids=lambda each: "{}.{}".format(*each))


def kernels_of(buckets):
    return {launch.kernel for launches in buckets.values() for launch in launches}


def check_compiles(kernels, capability):
    _, log = Compiler(capability).compile(source_of(sorted(kernels)), "--ptxas-options=-v")
    reports = dict(re.findall(r"Function properties for (\w+)\n(.*\n.*)", log))
    assert reports.keys() >= {kernel.name for kernel in kernels}
    assert "warning" not in log
    for name, report in reports.items():
        assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report, name
        assert sum(map(int, re.findall(r"(\d+) bytes smem", report))) <= SHARED_BYTES


@pytest.fixture
def real_sizes(smollm2, bundle, monkeypatch):
    def launches(model, weights, slots=16):
        if model == "Gemma 3 270M":
            monkeypatch.setitem(FAMILIES, "distinct-gemma", ("gemma3_text", FAMILIES["gemma3"][1] | sizes.TINY_GEMMA))
            return sizes.launches_of(bundle("distinct-gemma", target="onnxruntime"), slots, sizes.GEMMA_270M, weights)
        return sizes.launches_of(smollm2, slots, sizes.LLAMA_8B if model == "Llama 8B" else {}, weights)

    return launches


@each_gpu
@pytest.mark.parametrize(
    ("model", "weights"), [("SmolLM2", "int8"), ("Gemma 3 270M", "bfloat16"), ("Llama 8B", "int4")]
)
def test_a_models_kernels_compile_with_no_spill(real_sizes, model, weights, capability):
    check_compiles(kernels_of(real_sizes(model, weights)), capability)


@each_gpu
def test_so_does_every_other_function(bundle, capability):
    """One kernel of the tiny families for each function that the models above do not call."""
    called, chosen = set(), set()
    for family in ["llama", "deepseek3", "qwen3-next", "llama4", "stablelm", "mistral3"]:
        for launch in next(iter(sizes.launches_of(bundle(family), 2, cache_type="int8").values())):
            functions = {call.function for call in launch.calls}
            chosen |= {launch.kernel} if functions - called and (family != "llama" or "attend" in functions) else set()
            called |= functions
    text = b"".join(headers().values()).decode()
    offered = set(re.findall(r"template <class Op>\nDEVICE void (\w+)\([A-Z]\w+ \w+\)", text))
    assert offered - called == {"quantize", "multiply_few", "multiply_many", "score", "shrink"}
    check_compiles(chosen, capability)


@pytest.mark.parametrize("weights", QUANTIZED)
def test_so_do_products_with_zero_points(bundle, tmp_path, weights):
    folder = edited(bundle("llama", **QUANTIZED[weights]), tmp_path / "zeros", with_zeros("bfloat16"))
    kernels = kernels_of(sizes.launches_of(folder, 2))
    check_compiles(
        {kernel.function: kernel for kernel in sorted(kernels) if "has_zeros = 1" in kernel.text}.values(), (9, 0)
    )


def test_so_do_adapters(bundle):
    """One kernel for each function that reads them."""
    buckets = [sizes.launches_of(bundle("llama", **options), 2, rank=48) for options in ({}, QUANTIZED["int8"])]
    chosen = {
        call.function: launch.kernel
        for launches in (launches for each in buckets for launches in each.values())
        for launch in launches
        for call in launch.calls
        if "loras" in call.arguments
    }
    assert set(chosen) == {"shrink", "lookup", "multiply_floats", "multiply_few", "multiply_many"}
    check_compiles(set(chosen.values()), (9, 0))


@pytest.mark.parametrize(("slots", "most"), [(1, 160), (16, 250)])
def test_smollm2_decodes_in_few_launches(real_sizes, slots, most):
    assert 150 < len(real_sizes("SmolLM2", "int8", slots)[Bucket.of(slots, slots, 1, is_decoding=True)]) <= most
