"""Conversations, against transformers."""

from dataclasses import dataclass

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletionMessage

from qsample import QsampleError, SamplingParams, pipeline
from tests.checkpoints import SPECIAL
from tests.text.tokenizers_of_each_kind import ADDED, FOREIGN, KINDS, core_of, in_transformers

WORDS = ["Hello", " there", " ", "\n", "a", "<", ">", *FOREIGN, *ADDED]
SPACED = "{% for m in messages %}<turn> {{ m.content }}<eos>{% endfor %}<turn> "
EVERYTHING = """
{%- for m in messages %}<turn>{{ m.role }}{{ m.reasoning_content }}{{ m.tool_calls | tojson if m.tool_calls }}
{%- if m.content is string %}{{ m.content }}
{%- else %}{% for part in m.content %}{{ part.text | trim }}{% endfor %}{% endif %}
{%- endfor %}"""


def user(content):
    return [{"role": "user", "content": content}]


def specials(ids):
    return [SPECIAL[token] for token in ids if token < len(SPECIAL)]


@pytest.mark.parametrize("kind", KINDS)
@given(texts=st.lists(st.lists(st.sampled_from(WORDS), max_size=6).map("".join), min_size=1, max_size=3))
def test_ordinary_messages_give_transformers_ids(llm_with, kind, texts):
    messages = [{"role": "user", "content": text} for text in texts]
    expected = in_transformers(kind).apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert llm_with(kind).chat_prompt(messages) == expected


@pytest.mark.parametrize("kind", KINDS)
@given(text=st.lists(st.sampled_from([*WORDS, "<eos>", "<bos>", "<eo", "s>"]), max_size=8).map("".join))
def test_a_special_token_in_a_message_is_tokenized_as_other_text_is(llm_with, kind, text):
    core, reference = core_of(kind), in_transformers(kind, SPACED)
    like_it = reference.apply_chat_template(user(text.replace("s", "q")), return_dict=False)
    expected = [core.token_to_id("s") if token == core.token_to_id("q") else token for token in like_it]
    assert llm_with(kind, SPACED).chat_prompt(user(text)) == expected


def test_it_stays_text_at_any_depth_and_across_parts(llm_with):
    call = {"function": {"name": "f", "arguments": {"<eos>": ["<bos>", ("<pad>",)]}}}
    parts = [{"type": "text", "text": text} for text in ("a<e ", "os>")]
    llm = llm_with("byte-level", EVERYTHING)
    ids = llm.chat_prompt([{"role": "assistant", "tool_calls": [call]}, *user(parts)])
    assert specials(ids) == ["<turn>"] * 2
    assert core_of("byte-level").decode(ids).endswith('{"<eos>": ["<bos>", ["<pad>"]]}}}]usera<eos>')


@dataclass
class Said:
    role: str
    content: str


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "content": [{"type": "text", "text": "Hello"}, {"type": "text", "text": "there"}]},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]},
        {"role": "assistant", "content": "a", "reasoning": "Hello"},
        ChatCompletionMessage(role="assistant", content="Hello"),
        Said("user", "Hello"),
    ],
    ids=["parts", "no content", "reasoning", "pydantic", "dataclass"],
)
def test_what_transformers_takes_as_a_message_gives_its_prompt(llm_with, message):
    llm, messages = llm_with("byte-level", EVERYTHING), [*user("a"), message]
    expected = in_transformers("byte-level", EVERYTHING).apply_chat_template(messages, return_dict=False)
    assert llm.chat_prompt(messages) == expected
    assert len(llm.chat([message], SamplingParams(max_tokens=1))) == 1


@pytest.mark.parametrize("template", [EVERYTHING, "{{ 'user: ' + messages[0].content }}"], ids=["parts", "strings"])
def test_parts_give_the_prompt_of_their_text_in_the_pipeline_too(llm_with, template):
    llm, parts = llm_with("byte-level", template), user([{"type": "text", "text": "Hello"}])
    (record,) = pipeline(model=llm._runner.bundle.path)(parts, max_new_tokens=1, return_tensors=True)
    assert record["generated_token_ids"][:-1] == llm.chat_prompt(parts) == llm.chat_prompt(user("Hello"))


def test_a_reply_starts_with_no_space_and_a_completion_keeps_it(llm_with):
    llm, core = llm_with("sentencepiece"), core_of("sentencepiece")
    bias = {core.token_to_id("▁Hello"): 200, core.token_to_id("▁there"): 150}
    params = SamplingParams(max_tokens=2, logit_bias=bias, presence_penalty=100)
    assert (
        llm.chat(user("a"), params)[0].text == "".join(llm.stream(llm.chat_prompt(user("a")), params)) == "Hello there"
    )
    assert llm.generate("a", params)[0].text == " Hello there"


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ ''.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ dict.clear(messages[0]) }}", "has no attribute 'clear'"),
        ("{{ namespace(__class__=dict) }}", "unsafe"),
        ("{% set n = namespace() %}{% set n._x = 1 %}", "unsafe"),
        ("{{ messages[0].live.touch() }}", "has no attribute 'touch'"),
        ("{% for i in range(100000) %}{% for j in range(100000) %}{% endfor %}{% endfor %}", "needs more than"),
        ("{{ 'a' * 2 ** 31 }}", "needs more than"),
        ("{{ 9 ** (9 ** 9) }}", "needs more than"),
        ("{{ 'a' * 2 ** 20 }}", "cannot fit in the context"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% if %}", "not valid, at line 1"),
    ],
)
def test_a_template_is_confined(llm_with, llm, tmp_path, template, reason):
    with pytest.raises(QsampleError, match=reason):
        llm_with(template=template).chat_prompt([{"role": "user", "content": "Hi", "live": tmp_path / "file"}])
    assert not list(tmp_path.iterdir())
    assert specials(llm.chat_prompt(user("Hi"))) == ["<bos>", "<turn>", "<eos>", "<turn>"]


def test_namespaces_and_dicts_still_work(llm_with):
    template = "{% set n = namespace(a=dict(b=1)) %}{% set n.c = dict.fromkeys('d') %}{{ n.a.b }}{{ n.c | first }}"
    assert core_of("byte-level").decode(llm_with("byte-level", template).chat_prompt(user("a"))) == "1d"


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "text", "tool_calls"]), inner | st.just("text"))
    ),
    max_leaves=8,
)


@given(JSON | st.lists(st.fixed_dictionaries({"role": st.just("user"), "content": JSON}), min_size=1, max_size=2))
@example(user("a"))
def test_any_value_as_messages_gives_a_prompt_or_our_error(llm_with, messages):
    try:
        assert specials(llm_with("byte-level", EVERYTHING).chat_prompt(messages)) == ["<turn>"] * len(messages)
    except QsampleError as error:
        assert error.field == "messages" and messages != user("a")
