"""The npu target, as far as a CPU can tell. test_npu_qnn.py gives it to Qualcomm's compiler and simulator."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from qsample import LLM, QsampleError, export
from qsample.errors import ParameterError
from qsample.nn import Sampler, half_noise
from qsample.nn.half import HalfSampler
from qsample.signature import Status
from tests.graph import operators, seed_bytes

TINY = {"target": "npu", "max_context": 64, "prefill_length": 8, "batch_size": 2, "speculative_tokens": 2}


def hard_inputs(vocab, rows, seed):
    """Mostly ordinary rows, of which some have a value that float16 rounds badly or cannot hold."""
    rng = np.random.default_rng(seed)

    def mix(usual, rare, width=1):
        return np.where(rng.random((rows, width)) < 0.06, *(rng.choice(each, (rows, width)) for each in (rare, usual)))

    logits = rng.standard_normal((rows, vocab)) * mix([1, 2, 4], [1e-3, 300, 1e5]) + mix([0, 15], [-100, 400, 3e4])
    best = np.argsort(-logits)[:, :8]
    logits[:, -1:] += mix([0], [0, np.nan, np.inf, -np.inf])
    counts = np.zeros((rows, vocab), int)
    np.put_along_axis(counts, best, rng.integers(3, size=best.shape) * mix([1], [1000, 70_000]), 1)
    has_bias = rng.random((rows, 1)) < 0.3
    given = {
        "logits": logits[:, None],
        "num_tokens": 1,
        "start_position": mix([20], [70_000, 2**24 - 3]),
        "seed": seed_bytes(rng.integers(2**64, size=rows, dtype=np.uint64)),
        "temperature": mix([0, 0.3, 0.8, 1, 1.7], [1e-9, 1e-3, 0.016, 7.9, 100, 1e6]),
        "top_k": mix([0, 2, 5, 40, 100], [1, 128, 300]),
        "top_p": mix([1, 0.5, 0.9, 0.95], [0, 1e-6, 0.999]),
        "min_p": mix([0, 0, 0.05], [1e-9, 1e-5, 1]),
        "repetition_penalty": mix([1, 1.1, 1.5], [1e-6, 0.3, 0.9, 1.0003, 3.9, 1e6]),
        "presence_penalty": mix([0, 0.7], [-1, 1e6, -1e6]),
        "frequency_penalty": mix([0, 0.3], [-0.01, 1e-5, 1e6]),
        "min_tokens": mix([0], [100]),
        "stop_token_ids": best[:, :1],
        "logit_bias_ids": np.where(has_bias, best[:, 1:4], -1),
        "logit_bias_values": np.where(has_bias, mix([-3, 0.5], [-np.inf, -1e5, -900, 100, 1e5], 3), 0),
        "logprobs": True,
        "token_masks": rng.random((rows, vocab)) < mix([0.7], [0, 0.01]),
        "mask_index": np.where(rng.random((rows, 1)) < 0.2, np.arange(rows)[:, None], -1),
        "repetition_state": counts > 0,
        "presence_state": counts > 0,
        "frequency_state": counts,
    }
    inputs = {}
    for port in Sampler(vocab).signature.graph_inputs:
        value = np.asarray(given.get(port.name, port.neutral), port.dtype)
        inputs[port.name] = value if value.ndim else np.full((rows, 1), value)
    return inputs


def in_float32(inputs):
    tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
    return {name: tensor.numpy() for name, tensor in Sampler(inputs["logits"].shape[-1])(tensors).items()}


def assert_agree(found, expected):
    """Returns the share of rows that the step drew itself."""
    drawn = found["status"] == Status.OK
    assert (drawn | (found["status"] == Status.PENDING)).all()
    np.testing.assert_array_equal(found["tokens"][drawn], expected["tokens"][drawn])
    for name in ("repetition_state_out", "presence_state_out", "frequency_state_out"):
        np.testing.assert_array_equal(found[name], expected[name])
    # Logits near 400 are a quarter apart in float16, and most are far nearer.
    errors = np.abs(found["token_logprobs"][drawn] - expected["token_logprobs"][drawn])
    assert errors.max() < 0.5 and np.median(errors) < 0.01
    return drawn.mean()


class InFloat16(TorchFunctionMode):
    """Rounds the operands and the result of every operation, with IEEE's infinities."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def rounded(nest):
            return pytree.tree_map_only(torch.Tensor, lambda x: x.half().float() if x.is_floating_point() else x, nest)

        return rounded(function(*rounded(args), **rounded(kwargs or {})))


@pytest.mark.parametrize(("vocab", "rows"), [(12, 4000), (700, 4000), (17_000, 300)])
def test_a_token_drawn_in_float16_is_that_of_float32(vocab, rows):
    inputs, sampler = hard_inputs(vocab, rows, seed=vocab), HalfSampler(vocab)
    half_noise.gumbel(torch.zeros(1, dtype=torch.int32))  # its tables are made in full precision
    with InFloat16():
        found = sampler({name: torch.from_numpy(array) for name, array in inputs.items()})
    assert assert_agree({name: tensor.numpy() for name, tensor in found.items()}, in_float32(inputs)) > 0.3


def test_the_tables_bound_every_value_of_the_noise():
    bits = torch.arange(2**24, dtype=torch.int32)
    low, high = (bound.half().numpy() for bound in half_noise.gumbel(bits))
    exact = -np.log(-np.log((bits.float() + 1).mul((1 - 2**-24) / 2**24).double().numpy()))
    assert (low < exact).all() and (exact < high).all()
    assert np.median(high - low) < 0.01 and (high - low)[exact > 0].max() < 0.1


@pytest.mark.parametrize("file", ["model.npu.onnx", "model.npu.decode.onnx"])
def test_a_step_is_static_and_has_nothing_that_an_npu_gets_wrong(bundle, file):
    model = ir.load(bundle("llama", **TINY) / file)
    assert all(value.shape.is_static() for value in [*model.graph.inputs, *model.graph.outputs])
    unsafe = {"If", "Loop", "Mod", "Sin", "Cos", "Pow", "TensorScatter", "ScatterElements", "Shape", "IsNaN"}
    assert not unsafe & {node.op_type for node in model.graph}
    found = operators(bundle("llama", **TINY) / file)
    assert [found[name] for name in ("RMSNormalization", "Softmax", "ScatterND")] == [9, 4, 8 + 6]  # caches and history


def test_the_cpu_is_told_which_target_to_export(bundle):
    with pytest.raises(QsampleError, match="--target onnxruntime"):
        LLM(bundle("llama", **TINY), backend="onnxruntime")


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"dtype": "float32"}, "use --dtype float16"),
        ({"quantize": "fp8"}, "quantize to int8 or int4"),
        ({"quantize": "int4", "coarse_head": True}, "leave out --coarse-head"),
        ({"return_probs": True}, "leave out --return-probs"),
        ({"opset": 18}, "--opset 24"),
    ],
)
def test_what_it_cannot_do_is_refused(checkpoint, tmp_path, options, advice):
    with pytest.raises(ParameterError, match=advice):
        export(checkpoint("llama"), tmp_path / "out", target="npu", **options)
