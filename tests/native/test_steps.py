"""Each kind of step against numpy, and the same bits from every instruction set and count of threads."""

import numpy as np
import pytest

from qsample import QsampleError, kernels
from tests.native import cases, draws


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


@pytest.mark.parametrize("storage", cases.STORAGES)
def test_a_row_has_the_same_bits_alone_as_among_others(storage):
    case = cases.linear(storage, 70)
    x, session = case.feeds["x"], cases.session(case.model())
    alone = [session.run(None, {"x": x[:, [row]]})[0] for row in range(70)]
    assert np.array_equal(np.concatenate(alone, 1), case.run()[0])


@pytest.mark.parametrize("storage", ["int8", "int4"])
@pytest.mark.parametrize("spoilt", [np.nan, np.inf])
def test_rounding_to_8_bits_hides_no_nan_and_spreads_none(storage, spoilt):
    case = cases.linear(storage, 3)
    case.feeds["x"][0, 1, 40] = spoilt
    assert np.isnan(case.run()[0][0]).mean(1).tolist() == [0, 1, 0]
