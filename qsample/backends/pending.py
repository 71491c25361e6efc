"""A step with no control flow leaves some rows to its dense graph (see docs/graph.md)."""

import numpy as np

from qsample.backends import Arrays
from qsample.signature import Signature, Status


def pending_rows(outputs: Arrays) -> np.ndarray:
    return np.flatnonzero((outputs["status"] == Status.PENDING).any(axis=1))


def take_rows(outputs: Arrays, dense: Arrays, rows: np.ndarray) -> None:
    """Replace `rows` of the step's outputs by the dense graph's."""
    for name, array in dense.items():
        outputs[name][rows] = array[rows]


def read_by(signature: Signature, arrays: Arrays) -> Arrays:
    """Those of `arrays` that are inputs of this graph."""
    return {port.name: arrays[port.name] for port in signature.inputs if port.name in arrays}
