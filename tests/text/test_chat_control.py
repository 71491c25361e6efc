"""Template variables, continuing a message, special tokens in the text, and reasoning."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qsample import QsampleError, SamplingParams
from tests.checkpoints import TEMPLATE
from tests.text.test_chat import specials, user
from tests.text.test_output import follow
from tests.text.test_tools import THOUGHTS, replay, shown, spelled
from tests.text.tokenizers_of_each_kind import KINDS, core_of, in_transformers


def test_variables_reach_the_template_as_text(llm_with, llm_in):
    assert shown(llm_in("qwen3"), user("Hi"), chat_template_kwargs={"enable_thinking": False})[0].endswith("</think>")
    llm = llm_with("byte-level", "<turn>{{ note.a }}")
    assert specials(llm.chat_prompt(user("Hi"), chat_template_kwargs={"note": {"a": "<eos>"}})) == ["<turn>"]


@pytest.mark.parametrize(
    "template", [TEMPLATE, TEMPLATE.replace("m.content", "m.content | trim")], ids=["as is", "trims"]
)
@pytest.mark.parametrize("begun", ["Hello", "Hello ", ""])
def test_a_final_message_is_continued_as_in_transformers(llm_with, template, begun):
    messages = [*user("Hello"), {"role": "assistant", "content": begun}]
    theirs = in_transformers("sentencepiece", template)
    expected = theirs.apply_chat_template(messages, continue_final_message=True, return_dict=False)
    assert llm_with("sentencepiece", template).chat_prompt(messages, continue_final_message=True) == expected


def test_a_continuation_keeps_its_first_space(llm_with):
    params = SamplingParams(max_tokens=1, logit_bias={core_of("sentencepiece").token_to_id("▁there"): 200})
    messages = [*user("a"), {"role": "assistant", "content": "Hello"}]
    assert llm_with("sentencepiece").chat(messages, params, continue_final_message=True)[0].text == " there"
    with pytest.raises(QsampleError, match="leaves that message out"):
        llm_with("sentencepiece", "{{ messages[0].content }}").chat(messages, continue_final_message=True)


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data())
def test_special_tokens_are_kept_as_transformers_keeps_them(llm_with, kind, data):
    theirs = in_transformers(kind)
    ids = data.draw(st.lists(st.integers(0, len(theirs) - 1) | st.integers(0, 3), min_size=1, max_size=10))
    assert follow(llm_with(kind), ids, skip_special_tokens=False)[0] == theirs.decode(ids)


@pytest.mark.parametrize(("stop", "text"), [("bc", "a<bos>"), ("<bos>", "a"), ("a<bos>b", ""), ("<eos>", "a<bos>bc")])
def test_a_kept_special_token_and_a_stop_string(llm_with, stop, text):
    ids = core_of("byte-level").encode("a<bos>bc").ids
    assert follow(llm_with("byte-level"), ids, skip_special_tokens=False, stop=stop)[0] == text


@pytest.mark.parametrize("name", THOUGHTS)
def test_reasoning_is_apart_from_the_answer_wherever_the_stream_is_split(llm_in, name):
    ids = spelled(name, THOUGHTS[name].format("One.\n\n</thin Two é") + "Three <think>\n<eos>")
    for cuts in (None, *([cut] for cut in range(len(ids)))):
        done = replay(llm_in(name), ids, cuts)
        assert (done.reasoning, done.text) == ("One.\n\n</thin Two é", "Three <think>\n")


@pytest.mark.parametrize(
    ("name", "output", "reasoning", "text"),
    [
        ("qwen3", "<think>Cut sho", "Cut sho", ""),
        ("qwen3", "<thin", None, "<thin"),
        ("qwen3", "\n<think>a</think>b", "a", "b"),
        ("qwen3", " No <think>a</think>", None, " No <think>a</think>"),
        ("hermes", "<think>a</think>b", None, "<think>a</think>b"),  # its template knows nothing of reasoning
    ],
)
def test_what_is_not_a_whole_thought(llm_in, name, output, reasoning, text):
    done = replay(llm_in(name), spelled(name, output + "<eos>"))
    assert (done.reasoning, done.text) == (reasoning, text)


def test_a_stream_gives_the_answer_alone(llm_in):
    llm = llm_in("opens-thinking")
    stream = llm.stream(llm.chat_prompt(user("Hi")), SamplingParams(max_tokens=5, logit_bias={70: 100}))
    assert list(stream) == [] and len(stream.completion.reasoning) == 5
