"""The options of quantized bundles, and changed copies of exported ones."""

import json
import shutil

import numpy as np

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
