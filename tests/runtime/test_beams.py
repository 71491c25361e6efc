from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from qsample import LLM, QsampleError, SamplingParams
from tests.checkpoints import NUM_VALID, PIECES, VOCAB
from tests.runtime.test_llm import Gate, mixed_requests

STOPS = list(range(100, 260, 12))  # so that beams end at many lengths
CASES = [
    {"num_beams": 2},
    {"num_beams": 4, "n": 4},
    {"num_beams": 3, "n": 2, "length_penalty": 0.0},
    {"num_beams": 5, "length_penalty": 2.0, "min_tokens": 4},
    {"num_beams": 3, "length_penalty": -1.0, "no_repeat_ngram_size": 1},
    {"num_beams": 8, "n": 3},
]


def test_searches_among_other_requests_give_transformers_sequences(checkpoint, llm):
    source, rng = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("llama")), np.random.default_rng(0)
    prompts = [rng.integers(4, NUM_VALID, length).tolist() for length in (1, 5, 30) for _ in CASES]
    params = [SamplingParams(max_tokens=14, stop_token_ids=STOPS, logprobs=0, **case) for case in CASES] * 3
    others = mixed_requests(4)
    done = llm.generate(others[0] + prompts, others[1] + params)
    assert done[:4] == llm.generate(*others)
    assert {each.finish_reason for each in done[4:]} == {"stop", "length"}
    ours = iter(done[4:])
    for prompt, own in zip(prompts, params, strict=True):
        expected = source.generate(
            torch.tensor([prompt]),
            num_beams=own.num_beams,
            num_return_sequences=own.n,
            length_penalty=(penalty := 1.0 if own.length_penalty is None else own.length_penalty),
            no_repeat_ngram_size=own.no_repeat_ngram_size,
            min_new_tokens=own.min_tokens,
            max_new_tokens=14,
            eos_token_id=[1, *STOPS],
            pad_token_id=VOCAB - 1,
            suppress_tokens=list(range(NUM_VALID, VOCAB)),
            return_dict_in_generate=True,
            output_scores=True,
        )
        for sequence, score in zip(
            expected.sequences[:, len(prompt) :].tolist(), expected.sequences_scores, strict=True
        ):
            each = next(ours)
            assert each.token_ids == [token for token in sequence if token != VOCAB - 1]
            assert sum(each.logprobs) / len(each.logprobs) ** penalty == pytest.approx(score.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"length_penalty": 2}, "length_penalty needs num_beams"),
        ({"num_beams": 2, "n": 3}, r"n \(3\) must not exceed num_beams"),
        ({"num_beams": 9}, r"must not exceed slots \(8\)"),
        ({"num_beams": 17}, "between 1 and 16"),
        *(
            ({"num_beams": 2, name: value}, f"{name} cannot be combined with num_beams")
            for name, value in {
                "temperature": 0.7,
                "top_k": 5,
                "repetition_penalty": 1.2,
                "logit_bias": {1: 1},
                "stop": "a",
                "regex": "a",
            }.items()
        ),
    ],
)
def test_a_senseless_search_is_refused(llm, values, message):
    with pytest.raises(ValueError, match=message):
        llm.generate("a", SamplingParams(**values))


def test_a_search_that_cannot_be_exact_fails(llm):
    params = SamplingParams(num_beams=4, max_tokens=3, suppress_tokens=range(5, NUM_VALID))
    (done,) = llm.generate("a", params)
    assert done.finish_reason == "error"
    assert "too many of them were forbidden" in done.error


def test_a_failed_or_cancelled_search_frees_its_slots(bundle):
    llm, params = LLM(bundle("scripted"), slots=2), SamplingParams(num_beams=2, max_tokens=3)
    failed, after = llm.generate([[PIECES.index("C")], [7]], params)
    assert (failed.finish_reason, after.token_ids) == ("error", [10, 11, 12])
    gate = Gate(llm)
    with llm.stream([3], replace(params, max_tokens=50, ignore_eos=True)) as stream:
        gate.permits.release(2)
    gate.permits.release(12)
    assert stream.completion.finish_reason == "cancelled"
    assert llm.generate([7], params)[0].token_ids == [10, 11, 12]


def test_a_search_holds_no_slot_once_it_has_ended_or_the_back_end_has_failed(bundle, monkeypatch):
    llm, params = LLM(bundle("scripted"), slots=2), SamplingParams(num_beams=2, n=2, max_tokens=3)
    worker = llm._runner.worker
    expected = llm.generate([[7], [7]], params)
    assert worker.load() == (0, 0)
    with monkeypatch.context() as patch:
        patch.setattr(worker.engine.batch, "run", lambda *_, **__: 1 / 0)
        with pytest.raises(QsampleError, match="the back end failed"):
            llm.generate([[7], [7]], params)
    assert worker.load() == (0, 0)
    assert [done.token_ids for done in llm.generate([[7], [7]], params)] == [done.token_ids for done in expected]
