"""The options of quantized bundles, and changed copies of exported ones."""

import json
import shutil

import numpy as np

from qsample.backends.native_cuda.lowering import OPERANDS
from qsample.bundle import Bundle, write_manifest
from qsample.bundle.program import PROGRAM

QUANTIZED = {
    "int8": {"target": "onnxruntime", "quantize": "int8"},
    "int4": {"target": "onnxruntime", "quantize": "int4", "calibration": "none"},
}


def edited(source, target, change):
    """`change` gets the copy's folder and its program, and may alter both."""
    folder = shutil.copytree(source, target)
    program = json.loads((folder / PROGRAM).read_text())
    change(folder, program)
    (folder / PROGRAM).write_text(json.dumps(program))
    write_manifest(folder, Bundle(folder).manifest)
    return folder


def rounded_to(dtype):
    """A change after which the matrices are kept in 16 bits, like those of a checkpoint in that type."""

    def change(folder, program):
        multiplied = [each for each in program["operations"] if each["kind"] in ("linear", "lookup", "experts")]
        for index in {each[name] for each in multiplied for name in each if name.split(".")[0] == "weight"}:
            stored = program["inputs"][index]["stored"]
            matrix = np.memmap(folder / stored["file"], stored["dtype"], "r+", stored["offset"], tuple(stored["shape"]))
            matrix[:] = matrix.astype(dtype)
            matrix.flush()

    return change


def with_zeros(of_scales):
    """A change that gives every matrix of integers random zero points, and scales of this type and of either sign."""

    def change(folder, program):
        rng, operations, first = np.random.default_rng(0), program["operations"], len(program["inputs"])
        readers = [(each, name) for each in operations for name in each if name.startswith("scales")]
        bits = {each[name]: each["bits"] for each, name in readers}
        for each in operations:  # the results are numbered after the inputs
            each |= {name: each[name] + len(bits) for name in {*OPERANDS, "writer"} & set(each) if each[name] >= first}
        for index, width in bits.items():
            stored = program["inputs"][index]["stored"]
            path, (rows, blocks) = folder / stored["file"], stored["shape"]
            scales = np.fromfile(path, stored["dtype"], rows * blocks, offset=stored["offset"]).reshape(rows, blocks)
            zeros = rng.integers(256, size=(rows, -(-blocks * width // 8)), dtype=np.uint8)
            stored |= appended(path, (scales * rng.choice([-0.5, 0.5], scales.shape)).astype(of_scales))
            program["inputs"].append({"name": f"zeros of {index}", "stored": appended(path, zeros)})
        for each, name in readers:
            each[name.replace("scales", "zeros")] = first + list(bits).index(each[name])

    return change


def appended(path, array):
    """Where a program finds `array`, which this adds to a file of weights."""
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % 16))
        stored = {"file": path.name, "offset": file.tell(), "dtype": array.dtype.name, "shape": array.shape}
        file.write(array.tobytes())
    return stored
