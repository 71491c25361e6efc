"""The watermark and the built-in processors on a real model's logits."""

import runpy
from unittest.mock import patch

import numpy as np
import pytest

from qsample import LogitsSampler, SamplingParams
from qsample.backends import Setup
from qsample.bundle import Bundle
from qsample.runtime.batch import Batch
from qsample.runtime.request import Request
from qsample.text.tokenizer import Tokenizer
from tests import reference
from tests.graph import seed_bytes
from tests.processors import cases

VOCAB, DRAWS = 49152, 1000
SIGNIFICANCE = 1e-4
PROMPT = "She said that the old road was long. He agreed that the old road was"  # so a repeat is likely
ALONE = {
    "repeat_last_n": {"repeat_last_n": 16, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    "dry": {"dry_multiplier": 1.5},
    "top_n_sigma": {"top_n_sigma": 1.0},
    "typical_p": {"typical_p": 0.5},
    "xtc": {"xtc_probability": 0.7, "xtc_threshold": 0.02},
}
TOGETHER = {key: x for kind in ALONE.values() for key, x in kind.items()} | {"top_n_sigma": 2, "typical_p": 0.9}
KINDS = [*ALONE.values(), TOGETHER, TOGETHER | {"temperature": 1.3, "top_k": 200, "top_p": 0.95, "min_p": 0.01}, {}]


@pytest.fixture(scope="module")
def model(smollm2):
    return Batch("native", Bundle(smollm2), Setup(2, logits=True))


def logits_after(model, chunks, start=False):
    for slot in range(len(chunks)) if start else ():
        model.admit(slot, Request([], 1, SamplingParams(temperature=0), 0, frozenset(), 0))
        model.restart(slot)
    return model.run(range(len(chunks)), chunks)["logits"][:, 0]


def draws(sampler, logits, prompt, count=DRAWS):
    """Tokens [count, slots] at one position, with a new seed for each."""
    for slot, kind in enumerate(KINDS):
        sampler.admit(slot, SamplingParams(**kind), prompt)
    arrays, rows, tokens = sampler._batch.arrays, np.tile(logits, (len(KINDS), 1, 1)), []
    for turn in range(count):
        arrays["seed"][:] = seed_bytes(np.arange(len(KINDS)) + turn * len(KINDS))
        arrays["start_position"][:] = len(prompt) - 1
        outputs = sampler._batch.run(range(len(KINDS)), [prompt[-1:]] * len(KINDS), {"logits": rows})
        tokens.append(outputs["tokens"][:, 0].copy())
    return np.array(tokens)


def test_each_built_in_passes_chi_square_alone_and_together(smollm2, model, sampler_bundle):
    prompt = Tokenizer(Bundle(smollm2)).encode(PROMPT)
    (logits,) = logits_after(model, [prompt], start=True)
    sampler = LogitsSampler(sampler_bundle(VOCAB, target="onnxruntime"), slots=len(KINDS), backend="native")
    found = draws(sampler, logits, prompt).T
    for tokens, kind in zip(found, KINDS, strict=True):
        assert (
            reference.chi_square(tokens, reference.distribution(logits, SamplingParams(**kind), prompt)) > SIGNIFICANCE
        )
    for tokens in found[:-1]:  # so the test would notice one that did nothing
        assert reference.chi_square(tokens, reference.distribution(logits, SamplingParams(), prompt)) < SIGNIFICANCE


def test_the_watermark_is_detected_in_200_tokens_and_not_in_unmarked_text(
    smollm2, model, sampler_bundle, tmp_path, capsys
):
    tokenizer, texts = Tokenizer(Bundle(smollm2)), [[], []]
    folder = sampler_bundle(VOCAB, processors=cases.Named([cases.WATERMARK]), target="onnxruntime")
    sampler, prompt = LogitsSampler(folder, slots=2), tokenizer.encode("Once upon a time")
    for slot, bias in enumerate((2, 0)):
        usual = {"temperature": 0.8, "top_k": 50, "min_tokens": 200, "stop_token_ids": [0, 2]}
        sampler.admit(slot, SamplingParams(seed=0, extra={"watermark_bias": bias}, **usual), prompt)
    chunks = [prompt, prompt]
    for step in range(200):
        chunks = sampler.step(logits_after(model, chunks, start=not step))[:, None].tolist()
        texts = [text + chunk for text, chunk in zip(texts, chunks, strict=True)]

    example = cases.watermark()
    assert example.score(texts[0]) > example.THRESHOLD > abs(example.score(texts[1]))
    (tmp_path / "story.txt").write_text(tokenizer.decode(texts[0]), encoding="utf-8")
    with patch("sys.argv", ["watermark.py", str(smollm2), str(tmp_path / "story.txt")]):
        runpy.run_path(cases.WATERMARK.rpartition(":")[0], run_name="__main__")
    assert capsys.readouterr().out.startswith("marked")
