"""Each kind of step against numpy, and the same bits from every instruction set and count of threads."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from scipy.special import log_softmax

from qsample import QsampleError, kernels
from tests.native import cases, draws, scores


def has(monkeypatch, name):
    monkeypatch.setenv("QSAMPLE_ISA", name)
    try:
        return kernels.instruction_set() == name
    except QsampleError:
        return False


@pytest.fixture
def each_way(monkeypatch):
    """The bytes that `run(threads)` gives on each instruction set of this CPU, the reference first."""

    def results(run):
        sets = (name for name in (kernels.PLAIN, "avx2", "avx512bw", "avx512", "neon") if has(monkeypatch, name))
        return {(name, count): [x.tobytes() for x in run(count)] for name in sets for count in (1, 3)}

    return results


@pytest.mark.parametrize("name", cases.STEPS)
def test_a_step_gives_numpys_values(name):
    case = cases.step(name)
    for found, expected in zip(case.run(), case.expected, strict=True):
        np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("name", cases.STEPS)
def test_a_step_gives_the_references_bits(each_way, name):
    results = each_way(cases.step(name).run)
    assert [way for way, found in results.items() if found != results[kernels.PLAIN, 1]] == []


def test_the_sampler_gives_the_references_bits(each_way):
    model, feeds = draws.model(), draws.feeds()
    results = each_way(lambda threads: cases.session(model, threads).run(None, feeds))
    assert [way for way, found in results.items() if found != results[kernels.PLAIN, 1]] == []


@pytest.mark.parametrize(("vocab", "num_valid"), [(7, 5), (263, 260), (70_001, 70_001)])
def test_the_scorer_gives_numpys_values_and_the_references_bits(each_way, vocab, num_valid):
    model, feeds = scores.model(vocab, num_valid), scores.feeds(vocab)
    feeds["logits"][1, 2, 3] = np.nan
    of_targets, ids, of_ids = cases.session(model).run(None, feeds)
    expected = log_softmax(feeds["logits"].astype(float), -1)
    np.testing.assert_allclose(
        of_targets, np.take_along_axis(expected, feeds["target_ids"][..., None], -1)[..., 0], 2e-5
    )
    best = np.argsort(-expected[0, :, :num_valid])[:, :20]
    assert ids[0].tolist() == np.pad(best, [(0, 0), (0, 20 - best.shape[1])], constant_values=-1).tolist()
    np.testing.assert_allclose(of_ids[0, :, :num_valid], np.take_along_axis(expected[0], best, -1), 2e-5)

    results = each_way(lambda threads: cases.session(model, threads).run(None, feeds))
    assert [way for way, found in results.items() if found != results[kernels.PLAIN, 1]] == []


@pytest.mark.parametrize(
    ("step", "x", "expected"),
    [
        ("log", [0, -1, np.nan], [-np.inf, np.nan, np.nan]),
        ("softplus", [-20, -np.inf, np.nan], [np.exp(-20), 0, np.nan]),  # a gate's rate may be tiny, and still counts
    ],
)
def test_the_logarithms_at_their_edges(step, x, expected):
    case = cases.step(f"{step} of 3")
    case.feeds["x"] = np.array([x], np.float32)
    np.testing.assert_allclose(case.run()[0][0], expected, 1e-6)


@pytest.mark.parametrize("storage", cases.STORAGES)
def test_a_row_has_the_same_bits_alone_as_among_others(storage):
    case = cases.linear(storage, 70)
    x, session = case.feeds["x"], cases.session(case.model())
    alone = [session.run(None, {"x": x[:, [row]]})[0] for row in range(70)]
    assert np.array_equal(np.concatenate(alone, 1), case.run()[0])


@pytest.mark.parametrize("bits", [4, 8])
def test_zeros_are_read_as_matmulnbits_reads_them(bits):
    case = cases.linear(f"int{bits} with zeros", 1)
    constants = case.constants | {"scales": case.constants["scales"].astype(np.float32)}
    operands, sizes = ["x", "weight", "scales", "zeros"], {"K": 96, "N": 70, "bits": bits, "block_size": 32}
    graph = helper.make_graph(
        [helper.make_node("MatMulNBits", operands, ["out"], domain="com.microsoft", **sizes)],
        "stock",
        *([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in ("x", "out")),
        [numpy_helper.from_array(constants[name], name) for name in operands[1:]],
    )
    opsets = [helper.make_opsetid("", 24), helper.make_opsetid("com.microsoft", 1)]
    stock = cases.session(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())
    case.feeds["x"] = np.eye(96, dtype=np.float32)[None]
    np.testing.assert_allclose(case.run()[0], stock.run(None, case.feeds)[0] + constants["bias"], rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sum_of_a_block_is_right_everywhere(each_way, bits, sign):
    case = cases.linear(f"int{bits} with zeros", 2, block=1024)
    for name, value in {"weight": 255 * (sign > 0), "zeros": 255 * (sign < 0), "scales": 1, "bias": 0}.items():
        case.constants[name][:] = value
    case.feeds["x"][:] = 127
    assert (case.run()[0] == np.float32(sign * (2**bits - 1) * 127 * 3 * 1024)).all()
    assert len({found[0] for found in each_way(case.run).values()}) == 1


@pytest.mark.parametrize("storage", ["int8", "int4", "int4 with zeros"])
@pytest.mark.parametrize("spoilt", [np.nan, np.inf])
def test_rounding_to_8_bits_hides_no_nan_and_spreads_none(storage, spoilt):
    case = cases.linear(storage, 3)
    case.feeds["x"][0, 1, 40] = spoilt
    assert np.isnan(case.run()[0][0]).mean(1).tolist() == [0, 1, 0]
