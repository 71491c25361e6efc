"""Other builds of the kernels: for Arm, with the sanitizers, and against ONNX Runtime's own header."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

from qsample.bundle import Bundle
from tests.checkpoints import FAMILIES, HYBRIDS
from tests.examples.cases import program, require
from tests.native import cases, draws
from tests.native.test_pages import MODELS as PAGED
from tests.sdk.builds import build, onnxruntime_headers

pytestmark = pytest.mark.system

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "qsample/kernels"
FLAGS = runpy.run_path(ROOT / "setup.py")["STRICT_FLAGS"]
ADAPTED = (
    "they_give_the_bits_that_they_give_alone",
    "the_kernels_check_an_update",
    "the_kernels_check_a_slots_adapter",
)
PROCESSOR = """processor: {}
Features: fp asimd
CPU implementer: 0x41
CPU architecture: 8
CPU variant: 0x0
CPU part: 0xd03
CPU revision: 4

"""


def kernels_library(shared, kind):
    """The C library's tests use the same objects."""
    built = build(shared, kind)
    built.make("kernels")
    return built.folder / "libkernels.so"


def closed_step(folder):
    """A bundle's native graph with a prompt inside it, and with its best log-probabilities as the only output."""
    model = ir.external_data.load_to_model(ir.load(folder / "model.native.onnx"))
    given = {"input_ids": [range(5, 40)], "num_tokens": [[35]], "prompt_length": [[35]], "logprobs": [[1]]}
    for port in Bundle(folder).manifest.graph_details["native"].signature.graph_inputs:
        shape = [size if isinstance(size, int) else 1 for size in port.shape]
        (value,) = (each for each in model.graph.inputs if each.name == port.name)
        model.graph.inputs.remove(value)
        array = np.array(given.get(port.name, np.full(shape, port.neutral)), port.dtype)
        value.const_value, value.shape = ir.tensor(array, name=port.name), ir.Shape(array.shape)
        model.graph.register_initializer(value)
    model.graph.outputs[:] = [value for value in model.graph.outputs if value.name == "top_logprobs"]
    return ir.to_proto(model).SerializeToString()


def test_arm_gives_this_machines_bits(shared, bundle, tmp_path):
    wheel = Path(os.environ["TOX_ENV_DIR"]) / "aarch64/onnxruntime/capi"  # see tox.ini
    (runtime,) = require(list(wheel.glob("libonnxruntime.so.*")), "ONNX Runtime for aarch64")
    link, driver, compiler = tmp_path / "libonnxruntime.so.1", tmp_path / "run_graph", "aarch64-linux-gnu-gcc"
    link.symlink_to(runtime)
    flags = ["-isystem", onnxruntime_headers(), link, f"-Wl,-rpath,{tmp_path}", "-o", driver]
    subprocess.run([program(compiler), Path(__file__).with_name("run_graph.c"), *flags], check=True)
    library = kernels_library(shared, "arm")

    graphs = {name: cases.step(name).model(is_closed=True) for name in cases.STEPS}
    graphs |= {name: closed_step(bundle(name)) for name in ("gemma4", "mixtral", *HYBRIDS)}
    graphs["sampler"] = draws.model(draws.feeds())
    for name, model in graphs.items():
        (tmp_path / name).write_bytes(model)
    expected = {
        name: b"".join(x.tobytes() for x in cases.session(model).run(None, {})) for name, model in graphs.items()
    }

    # ONNX Runtime crashes on this machine's own list of processors. qemu looks for a file under -L first.
    (tmp_path / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text("".join(PROCESSOR.format(index) for index in range(os.cpu_count())))

    def emulate(cpu, instruction_set):
        command = [program("qemu-aarch64"), "-cpu", cpu, "-L", tmp_path, driver, library, *graphs]
        environment = os.environ | {"QSAMPLE_ISA": instruction_set}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert "this CPU lacks" in emulate("cortex-a53", "neon").stderr  # it has no dot products
    for cpu, instruction_set in [("cortex-a76", "neon"), ("cortex-a53", "")]:
        result = emulate(cpu, instruction_set)
        assert result.returncode == 0, result.stderr
        assert [name for name in graphs if (tmp_path / f"{name}.out").read_bytes() != expected[name]] == []


def test_arm_handles_smaller_caches_and_adapters_as_the_reference_does(tmp_path):
    sources = [Path(__file__).with_name("compare_loops.c"), SOURCE / "isa/neon.c", SOURCE / "isa/plain.c"]
    command = [program("aarch64-linux-gnu-gcc"), *FLAGS, "-O1", "-static", "-I", SOURCE, *sources, "-lm"]
    subprocess.run([*command, "-o", tmp_path / "compare"], check=True)
    subprocess.run([program("qemu-aarch64"), "-cpu", "cortex-a76", tmp_path / "compare"], check=True)


def test_the_sanitizers_find_nothing(shared, bundle, vision_bundle, adapters):
    for family in FAMILIES:  # exporting them under the sanitizers would take many times as long
        bundle(family)
    for name, options, *_ in PAGED.values():
        bundle(name, **options)
    bundle("long-qwen2")
    vision_bundle("gemma3")
    bundle("llama", quantize="int8")
    bundle("llama", speculative_tokens=4)
    library = kernels_library(shared, "address")
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")  # the first must find C++'s exceptions when it starts
    ]
    tests = [f"tests/native/test_{name}.py" for name in ("steps", "bad_graphs", "chains", "pages", "seeing_ahead")]
    tests += ["tests/native/test_program.py::test_a_damaged_program_answers_or_is_refused"]
    tests += [f"tests/native/test_adapters.py::test_{name}" for name in ADAPTED]
    tests += [f"tests/nn/test_{name}.py" for name in ("filters", "penalties", "drafts")]
    script = f"""
import sys, pytest
from qsample import kernels
kernels.library = lambda: {str(library)!r}
sys.exit(pytest.main(["-xq", "--capture=sys", "-k", "native", *{tests!r}]))
"""
    environment = os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    }
    environment["QSAMPLE_TEST_SHARED"] = str(shared)
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[:6000]


DECLARATIONS = """
#include <onnxruntime_c_api.h>
#include "../node.h"
#include "ort_api.h"
#define SAME(a, b) _Static_assert((long)(a) == (long)(b), #a);
#define PLACE(place, result, name, ...) SAME(offsetof(OrtApi, name), (place + SHIFT) * sizeof(void *))
#define FIELD(name) SAME(offsetof(CustomOp, name), offsetof(OrtCustomOp, name))
#define TYPE(ours, theirs) SAME(ours, ONNX_TENSOR_ELEMENT_DATA_TYPE_##theirs)
API_FUNCTIONS(PLACE)
FIELD(GetName) FIELD(GetExecutionProviderType) FIELD(GetInputType) FIELD(GetInputTypeCount) FIELD(GetOutputType)
FIELD(GetOutputTypeCount) FIELD(KernelDestroy) FIELD(GetInputCharacteristic) FIELD(GetOutputCharacteristic)
FIELD(GetInputMemoryType) FIELD(GetVariadicInputMinArity) FIELD(GetVariadicInputHomogeneity)
FIELD(GetVariadicOutputMinArity) FIELD(GetVariadicOutputHomogeneity) FIELD(CreateKernelV2) FIELD(KernelComputeV2)
TYPE(FLOAT32, FLOAT) TYPE(UINT8, UINT8) TYPE(UINT16, UINT16) TYPE(INT32, INT32) TYPE(INT64, INT64) TYPE(BOOL, BOOL)
TYPE(FLOAT16, FLOAT16) TYPE(BFLOAT16, BFLOAT16)
SAME(INVALID_ARGUMENT, ORT_INVALID_ARGUMENT) SAME(VARIADIC, INPUT_OUTPUT_VARIADIC)
"""


@pytest.mark.parametrize("shift", [0, 1])
def test_the_declarations_are_onnx_runtimes(shift):
    command = [
        program("cc"),
        "-fsyntax-only",
        f"-DSHIFT={shift}",
        "-I",
        SOURCE / "hosts",
        "-I",
        onnxruntime_headers(),
        "-xc",
        "-",
    ]
    result = subprocess.run(command, input=DECLARATIONS, capture_output=True, text=True)
    assert ("static assertion failed" in result.stderr) if shift else result.returncode == 0, result.stderr
