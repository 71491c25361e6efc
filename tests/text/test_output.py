import functools

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from qsample import LLM, SamplingParams
from qsample.bundle import Bundle
from qsample.runtime.request import Request
from qsample.text.output import Output
from qsample.text.tokenizer import Tokenizer
from tests.checkpoints import NUM_VALID, PIECES, SPECIAL
from tests.text.tokenizers_of_each_kind import KINDS, core_of, in_transformers


@pytest.fixture(scope="module")
def scripted(bundle):
    return LLM(bundle("scripted"))


def test_every_eos_id_stops(scripted):
    done = scripted.generate([[4], [20], [21]])
    assert [(d.token_ids, d.text, d.finish_reason) for d in done] == [
        ([5, 9], "five", "stop"),
        ([8], "", "stop"),
        ([1], "", "stop"),
    ]


def test_min_tokens_blocks_every_eos_id(scripted):
    done = scripted.generate([[4], [20], [21]], SamplingParams(min_tokens=2, max_tokens=2))
    assert [d.token_ids for d in done] == [[5, 3], [3, 3], [3, 3]]
    assert scripted.generate([4], SamplingParams(min_tokens=1))[0].token_ids == [5, 9]


def test_ignore_eos_ignores_every_eos_id_but_not_stop_token_ids(scripted):
    done = scripted.generate([[4], [20], [21]], SamplingParams(ignore_eos=True, max_tokens=3))
    assert [d.token_ids for d in done] == [[5, 9, 6], [8, 3, 3], [1, 3, 3]]
    assert scripted.generate([4], SamplingParams(ignore_eos=True, stop_token_ids=[6]))[0].token_ids == [5, 9, 6]


def test_a_stop_string_across_pieces_is_never_streamed(scripted):
    stream = scripted.stream([7], SamplingParams(stop="END"))
    assert list(stream) == ["x "]
    assert (stream.completion.text, stream.completion.finish_reason) == ("x ", "stop")
    assert stream.completion.token_ids == [10, 11, 12]


def test_held_text_is_released_at_eos(scripted):
    eos_after_n = SamplingParams(stop="END", min_tokens=2, logit_bias={1: 100})
    stream = scripted.stream([7], eos_after_n)
    assert list(stream) == ["x ", "EN"]
    assert stream.completion.token_ids == [10, 11, 1]


def test_a_character_split_over_byte_tokens_is_streamed_whole(scripted):
    assert list(scripted.stream([15])) == ["€!"]


@functools.cache
def tokenizers(bundle, checkpoint):
    return Tokenizer(Bundle(bundle)), transformers.AutoTokenizer.from_pretrained(checkpoint)


@pytest.mark.parametrize("model", ["llama", "scripted"])
@given(data=st.data())
def test_the_joined_stream_equals_decoding_at_once(bundle, checkpoint, model, data):
    ours, theirs = tokenizers(bundle(model), checkpoint(model))
    single = st.integers(0, (NUM_VALID if model == "llama" else len(PIECES)) - 1).map(lambda token: [token])
    whole = st.sampled_from(["é", "€", "😀", "ab"]).map(ours.encode) if model == "llama" else st.just([16, 17, 18])
    ids = [token for run in data.draw(st.lists(single | whole, min_size=1, max_size=12)) for token in run]
    request = Request([2], 1, SamplingParams(), 0, frozenset(), 1 + len(ids))
    text, pieces = Output(ours, request, continues=False), []
    for token in ids:
        request.append(token)
        pieces.append(text.advance().text)
    assert "".join(pieces) == text.whole.text == theirs.decode(ids, skip_special_tokens=True)


def follow(llm, ids, continues=False, **values):
    request = Request([2], 1, SamplingParams(**values), 0, frozenset(), 1 + len(ids))
    output, pieces = Output(llm._runner.preparation.tokenizer, request, continues), []
    while not request.finish_reason:
        request.append(ids[request.generated])
        pieces.append(output.advance().text)
    assert "".join(pieces) == output.whole.text
    return output.whole.text, request.generated, request.finish_reason


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data())
def test_any_ids_give_transformers_text_alone_and_after_a_prompt(llm_with, kind, data):
    theirs = in_transformers(kind)
    ids = data.draw(st.lists(st.integers(0, len(theirs) - 1) | st.integers(0, 3), min_size=1, max_size=10))
    assert follow(llm_with(kind), ids)[0] == theirs.decode(ids, skip_special_tokens=True)
    assert "a" + follow(llm_with(kind), ids, continues=True)[0] == theirs.decode([*theirs("a").input_ids, *ids], True)


PARTS = ["a", "b", "<", "eos>", "<think>", *SPECIAL[1:3]]


@given(
    st.lists(st.sampled_from(PARTS), min_size=1, max_size=10),
    st.lists(st.lists(st.sampled_from(PARTS), min_size=1, max_size=3).map("".join), min_size=1, max_size=2),
)
def test_a_stop_string_ends_the_text_at_the_first_token_that_completes_it(llm_with, parts, stops):
    core = core_of("byte-level")
    ids = [token for part in parts for token in core.encode(part).ids]
    forms = ([core.decode(ids[:end], skip) for skip in (False, True)] for end in range(1, len(ids) + 1))
    ends = [end for end, both in enumerate(forms, 1) if any(stop in form for stop in stops for form in both)]
    text, generated, reason = follow(llm_with("byte-level"), ids, stop=stops)
    assert (generated, reason) == ((ends[0], "stop") if ends else (len(ids), "length"))
    assert core.decode(ids).startswith(text) and not any(stop in text for stop in stops)
