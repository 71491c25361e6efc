import numpy as np
import pytest
import torch

from qsample import LogitsSampler, SamplingParams
from qsample.nn import filters, noise

P = np.log([0.5, 0.25, 0.15, 0.10])


def test_a_seed_gives_the_same_tokens_in_any_slot_company_and_order(small):
    def run(slots, slot, others=(), delay=0):
        sampler = small(slots)
        for other, params in enumerate(others):
            sampler.admit(other, params, [1])
        for _ in range(delay):
            sampler.step(P)
        sampler.admit(slot, SamplingParams(seed=42), [0])
        return [sampler.step(P)[slot] for _ in range(64)]

    alone = run(1, 0)
    company = [SamplingParams(), SamplingParams(temperature=0), SamplingParams(top_p=0.9)]
    assert len(set(alone)) > 2
    assert run(4, 3) == run(4, 3, company) == run(4, 3, company, delay=5) == alone


def flat_sequences(bundle, seeds, steps=16):
    sampler = LogitsSampler(bundle, slots=len(seeds))
    for slot, seed in enumerate(seeds):
        sampler.admit(slot, SamplingParams(seed=seed))
    logits = np.zeros((len(seeds), sampler.vocab_size), np.float32)
    return [tuple(row) for row in np.transpose([sampler.step(logits) for _ in range(steps)]).tolist()]


def test_seeds_and_not_slots_tell_sequences_apart(sampler_bundle):
    assert len(set(flat_sequences(sampler_bundle(256), [1, 2, 3, 4, 5]))) == 5
    assert len(set(flat_sequences(sampler_bundle(256), [7] * 5))) == 1


def test_every_bit_of_the_seed_counts(sampler_bundle):
    assert len(set(flat_sequences(sampler_bundle(256), [0, *(1 << bit for bit in range(64))]))) == 65


def test_the_noise_advances(sampler_bundle):
    (tokens,) = flat_sequences(sampler_bundle(4), [3], steps=1000)
    assert np.abs(np.bincount(tokens) - 250).max() <= 70


def test_zero_is_a_seed_and_none_is_not(sampler_bundle):
    zero, again, fresh, another = flat_sequences(sampler_bundle(256), [0, 0, None, None])
    assert zero == again
    assert len({zero, fresh, another}) == 3


@pytest.mark.parametrize("allowed_bits", [0, 2**24 - 1])
@pytest.mark.parametrize("other_bits", [0, 2**24 - 1])
def test_extreme_noise_never_beats_a_mask(allowed_bits, other_bits):
    draw = noise.exponential(torch.tensor([other_bits, other_bits, allowed_bits, other_bits]))
    assert draw.isfinite().all()
    assert (draw > 0).all()
    sampling = filters.Filters(torch.tensor(False), *[None] * 4)
    assert filters.race(torch.tensor([0.0, 0, 1, 0]), torch.arange(4), draw, sampling).item() == 2


@pytest.mark.parametrize("vocab", [4, 20000])
@pytest.mark.parametrize("bits", [0, 2**24 - 1])
def test_the_graph_keeps_a_mask_at_the_generators_extremes(tmp_path, monkeypatch, vocab, bits):
    from qsample import export_sampler

    real = noise.random_bits
    monkeypatch.setattr(noise, "random_bits", lambda *args: real(*args) * 0 + bits)
    sampler = LogitsSampler(export_sampler(vocab, tmp_path / "stuck", target="portable"))
    logits = np.full((1, vocab), -np.inf if vocab == 4 else -1e4, np.float32)
    logits[0, 2] = 0
    sampler.admit(0, SamplingParams(seed=1))
    assert sampler.step(logits).tolist() == [2]
