import functools

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from qsample import LLM, QsampleError, SamplingParams
from qsample.bundle import Bundle
from qsample.runtime.chat import ChatTemplate
from qsample.runtime.request import Request
from qsample.runtime.text import Text
from qsample.runtime.tokenizer import Tokenizer
from tests.checkpoints import NUM_VALID, PIECES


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
    text, pieces = Text(ours, request), []
    for token in ids:
        request.append(token)
        pieces.append(text.advance())
    assert "".join(pieces) == text.text == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("template", ["{{ ''.__class__.__mro__[1].__subclasses__() }}", "{{ messages.clear() }}"])
def test_a_chat_template_runs_in_a_sandbox(template):
    with pytest.raises(QsampleError, match="unsafe"):
        ChatTemplate(template, {}).render([{"role": "user", "content": "Hi"}])
