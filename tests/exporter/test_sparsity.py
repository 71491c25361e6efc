"""`--sparsity 2:4`. Each export has compared its graphs with the pruned model."""

import numpy as np
import onnx_ir as ir
import pytest
import torch

from qsample.bundle import Bundle
from qsample.exporter.quantize import pruning
from qsample.exporter.quantize.rounding import Inputs
from qsample.verify.checks import verify

PLAIN = {"sparsity": "2:4", "target": "portable"}


def projections(folder):
    """As they are stored: [out, in], or [out, blocks, block] if quantized."""
    values = ir.load(folder / "model.onnx").graph.initializers
    matrices = {name: value.const_value.numpy() for name, value in values.items() if len(value.shape) >= 2}
    return [matrix for name, matrix in matrices.items() if "_proj" in name and "scales" not in name]


def zeros_in_each_four(matrix):
    return (matrix.astype(np.float32).reshape(-1, 4) == 0).sum(1)


@pytest.mark.parametrize("calibration", ["none", "self"])
def test_every_group_of_four_has_two_zeros(bundle, calibration):
    found = projections(bundle("llama", calibration=calibration, **PLAIN))
    assert len(found) == 16 and {count for matrix in found for count in zeros_in_each_four(matrix)} == {2}


def test_calibrated_rounding_keeps_them(bundle):
    found = projections(bundle("llama", quantize="int4", **PLAIN))
    assert len(found) == 16 and {matrix.dtype.name for matrix in found} == {"int4", "int8"}
    assert min(zeros_in_each_four(matrix.T).min() for matrix in found) == 2


def test_calibration_beats_magnitude(bundle):
    def kl(calibration):
        report = verify(Bundle(bundle("llama", calibration=calibration, **PLAIN)), tokens=256)
        assert report.passed and "only reported" in report.notes[0]
        return next(check.value for check in report.checks if "KL" in check.name)

    assert 0 < kl("self") < kl("none")
    assert not verify(Bundle(bundle("llama", calibration="none", **PLAIN)), tokens=32, max_kl=0.01).passed


def test_the_smallest_go_or_else_those_whose_inputs_matter_least():
    weight = torch.tensor([[1.0, -4.0, 3.0, -2.0]])
    pruning.by_magnitude(by_size := weight.clone())
    assert by_size.tolist() == [[0, -4, 3, 0]]
    activations = torch.diag(torch.tensor([2, 0.1, 0.1, 2]))[[0, 0, 1, 2, 3, 3]]
    pruning.by_error(weight, Inputs.of(activations, by_energy=False))
    assert weight.tolist() == [[1, 0, 0, -2]]
