"""The package's tokenizer, chat templates and streamed text, against Python's, on seeded inputs."""

import json
import random
from datetime import datetime
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, processors

from qsample import QsampleError, SamplingParams
from qsample.bundle import Bundle
from qsample.exporter.text_tables.writing import write_text_tables
from qsample.runtime.preparation import Preparation
from qsample.text import template
from qsample.text.chat import ChatOptions
from tests.checkpoints import NUM_VALID, TEMPLATE
from tests.images.models import GEMMA_TEMPLATE, LLAVA_TEMPLATE
from tests.sdk.js.bundles import edited, with_files
from tests.sdk.js.scripts import Thrown, script
from tests.text.templates import FORMATS, tokenizer_of
from tests.text.tokenizers_of_each_kind import KINDS, core_of

pytestmark = pytest.mark.system

WORDS = [
    "Hello",
    " there",
    " a",
    "the",
    "'s",
    "'LL",
    "1234",
    "7",
    "٣",
    "²",
    "!",
    "!!",
    "...",
    "$",
    "-",
    "▁",
    "é",
    "e\u0301",
]
WORDS += [
    " ",
    "  ",
    "\n",
    "\n\n",
    "\r\n",
    "\t",
    "\x04",
    "\x1c",
    "\x85",
    "\xa0",
    "\u2003",
    "\ufeff",
    "\ufffd",
    "€",
    "東",
]
WORDS += [
    "😀",
    "👩\u200d👧",
    "\U00080000",
    "<",
    "<e",
    "os>",
    "<eos>",
    "<turn>",
    "<pad>",
    "<think>",
    "</think>",
    "<|im_end|>",
]
LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
LLAMA3 += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
# What to change in a tokenizer of some kind, to make it like a family's.
VARIANTS = {
    "llama3": ("smollm2", {"pre_tokenizer": [pre_tokenizers.Split(Regex(LLAMA3), "isolated"), BYTES]}),
    "qwen": ("byte-level", {"normalizer": normalizers.NFC()}),
    "falcon": (
        "smollm2",
        {"pre_tokenizer": [pre_tokenizers.Punctuation("contiguous"), pre_tokenizers.Digits(), BYTES]},
    ),
    "prefix-space": ("byte-level", {"pre_tokenizer": [pre_tokenizers.Punctuation(), pre_tokenizers.ByteLevel()]}),
    "unsplit-gemma": ("sentencepiece", {"pre_tokenizer": [pre_tokenizers.Split("l", "merged_with_previous")]}),
    "llama2": (
        "sentencepiece",
        {
            "normalizer": normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
            "pre_tokenizer": [],
            "post_processor": processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)]),
        },
    ),
}
# These use what the library's Jinja does otherwise than Python's, and what real templates use.
TEMPLATES = {
    "plain": TEMPLATE,
    "gemma": GEMMA_TEMPLATE,
    "only-parts": LLAVA_TEMPLATE,
    "one-system": FORMATS["qwen3.5"][0],
    "joins": "{% for m in messages %}{{ m.content | trim }}{% endfor %}os>",
    "strips": """{%- set state = namespace(last=0) %}\r
{%- for m in messages[::-1] %}{% if m.role == 'user' and not state.last %}{% set state.last = loop.index %}{% endif %}
{%- endfor %}
{%- for m in messages %}
    {%- if m.role == 'developer' %}{{ raise_exception('no such role') }}{% endif %}
    {%- set said = m.content.split('</think>')[-1].lstrip('\\n') %}
    {% generation %}<turn>{{ m.role | upper }} {{ said.rstrip() }}|{{ m.content.strip('\\n ') }}{% endgeneration %}
    {{- m.reasoning_content | trim }}{{ m | tojson }}{{ state.last }}
{% endfor %}
{{ '<think></think>' if enable_thinking is defined and not enable_thinking }}{{ note }}
""",
}


@pytest.fixture(scope="module")
def call(package):
    with script("in_text.mjs", package) as call:
        yield call


def text_from(generator, longest=12):
    return "".join(generator.choices(WORDS, k=generator.randrange(longest)))


def tokenizer_like(name):
    kind, changes = VARIANTS.get(name, (name, {}))
    if kind == "smollm2":
        core = Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    else:
        core = Tokenizer.from_str(core_of(kind).to_str())
        core.add_tokens([AddedToken("...", lstrip=True, normalized=False)])
    for part, value in changes.items():
        setattr(core, part, pre_tokenizers.Sequence(value) if isinstance(value, list) else value)
    return core


@pytest.mark.parametrize("name", ["smollm2", *KINDS, *VARIANTS])
def test_tokenizes_and_decodes_as_python_does(call, name):
    core, generator = tokenizer_like(name), random.Random(0)
    texts = [text_from(generator) for _ in range(1000)] + Path(__file__).read_text("utf-8").split("\n\n")
    wanted = [core.encode(text).ids for text in texts]
    sequences = wanted[:200] + [generator.choices(range(min(core.get_vocab_size() + 2, 400)), k=6) for _ in range(300)]
    encoded, decoded = call("tokenize", core.to_str(), texts, sequences)
    assert [text for text, ours, theirs in zip(texts, encoded, wanted, strict=True) if ours != theirs] == []
    assert decoded == core.decode_batch(sequences, skip_special_tokens=False)


@pytest.mark.parametrize("form", [normalizers.NFC, normalizers.NFKD])
def test_normalizes_by_the_unicode_that_python_does(call, form):
    core = tokenizer_like("byte-level")
    core.normalizer = normalizers.Sequence([form()])
    marked = ["\U00011935\U00011930\U00011938", "a\u1df6\u0316e\u0301", "\u32ff\u32fe\U0001fbf0", "\U000105d2\u0307"]
    assert call("tokenize", core.to_str(), marked, [])[0] == [core.encode(text).ids for text in marked]


@pytest.mark.parametrize(
    ("part", "value", "reason"),
    [
        ("normalizer", normalizers.BertNormalizer(), "its normalizer has BertNormalizer"),
        ("pre_tokenizer", pre_tokenizers.Split("a", "merged_with_next"), "has Split with MergedWithNext"),
        ("pre_tokenizer", pre_tokenizers.Whitespace(), "its pre_tokenizer has Whitespace"),
    ],
)
def test_refuses_a_tokenizer_that_the_library_gets_wrong(call, part, value, reason):
    core = tokenizer_like("byte-level")
    setattr(core, part, value)
    with pytest.raises(Thrown, match=reason):
        call("tokenize", core.to_str(), [], [])


def conversation_from(generator):
    roles = ["user", "assistant"] * generator.randrange(3) + ["user"]
    for _ in range(generator.choice([0, 0, 1, 2])):
        roles.insert(
            generator.choice([0, 0, generator.randrange(len(roles))]), generator.choice(["system", "developer"])
        )
    messages = [{"role": role, "content": text_from(generator, 6)} for role in roles]
    for message in messages:
        if message["role"] == "assistant" and generator.random() < 0.3:
            message["reasoning"] = text_from(generator, 4)
    return messages, generator.choice([{}, {"enable_thinking": False}, {"note": text_from(generator)}])


@pytest.mark.parametrize(
    ("kind", "name"), [*((kind, "plain") for kind in KINDS[1:]), *((KINDS[0], x) for x in TEMPLATES)]
)
def test_renders_conversations_as_python_does(call, bundle, tmp_path, kind, name):
    files = {"tokenizer.json": core_of(kind).to_str(), "chat_template.jinja": TEMPLATES[name]}
    folder = with_files(bundle("llama"), tmp_path / "bundle", files)
    chat, generator = Preparation(Bundle(folder)).chat, random.Random(0)
    conversations = [conversation_from(generator) for _ in range(100)]

    def in_python(messages, variables):
        try:
            return list(chat.encode(messages, ChatOptions(chat_template_kwargs=variables)))
        except QsampleError:
            return "bad_argument"

    wanted = [in_python(*each) for each in conversations]
    rendered = call("render", folder, conversations)
    assert [each for each, ours, theirs in zip(conversations, rendered, wanted, strict=True) if ours != theirs] == []
    assert wanted.count("bad_argument") < len(wanted) / 2


@pytest.mark.parametrize("now", ["2031-01-05T00:04:05", "2028-12-31T12:30:59"])
def test_has_pythons_jinja(call, now):
    sources = [
        "{{ strftime_now('%a %A %b %B %d %-d %e %H %I %j %m %M %p %S %y %Y %%d') }}",
        "{% for x in m.calls %}a{% else %}b{% endfor %}{% for x in m.calls if x %}c{% endfor %}{{ m.calls | length }}",
        "{{ 5 | trim }} {{ none | trim }} {{ m.no | trim }} {{ true }} {{ none }} {{ 'a' ~ false }} {{ 4 / 2 }}",
        "{{ [] == [] }} {{ [m] != [m] }} {{ '1' == 1 }} {{ m.no == none }} {{ m.no in ['a'] }} {{ 1 not in [true] }}",
        "{{ m.text.split() | join('|') }} {{ m.text.split(none, 1)[1] }} {{ m.text.split(' ', 2) | tojson }}",
        "{{ m.text | length }} {{ 'aB' | capitalize }} {{ '-' * 3 }} {{ [true, 1] | join }} {{ [] | first }}",
        "{{ m is iterable }} {{ none is not iterable }} {{ range(7, 0, -3) | join }} {{ range(100000) | length }}",
        "{% for x in 'abcd' %}{{ x }}{% if x == 'a' %}!{% continue %}{% elif x == 'c' %}{% break %}{% endif %}"
        "{% endfor %}",
        "{% for x in [1, 2] %}{% if x == 1 %}{% set y = 5 %}{% endif %}{{ y }},{% endfor %}",
        "{% macro f(x) %}<{{ x }}>{% endmacro %}{# a #}{% set y %}{{ f(1) }}{% endset %}{{ y }}",
    ]
    variables = {"m": {"text": " a\ufeffb\x1cc 😀 d "}}
    wanted = [template.render_each(each, [variables], datetime.fromisoformat(now), 999)[0] for each in sources]
    assert not any(each.error for each in wanted)
    assert call("renderEach", sources, variables, now) == [each.text for each in wanted]


def test_a_template_that_fails_or_would_not_end_is_an_error(call):
    doubling = "{% set n = namespace(x='a') %}{% for _ in range(99) %}{% set n.x = TWICE %}{% endfor %}{{ n.x|tojson }}"
    cases = {
        "{{ raise_exception('no') }}": ("bad_argument", "refuses these messages: no"),
        "{{ strftime_now('%c') }}": ("unsupported", "no code %c"),
        "{{ [1, 'a'] }}": ("unsupported", "it prints a value"),
        "{{ range(100000000) | length }}": ("unsupported", "at most 100000 numbers"),
        "{% set r = range(9999) %}{% for _ in r %}{% for _ in r if 0 %}{% endfor %}{% endfor %}": (
            "unsupported",
            "steps",
        ),
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": ("unsupported", "call stack"),
        doubling.replace("TWICE", "n.x ~ n.x"): ("unsupported", "longer than"),
        doubling.replace("TWICE", "[n.x, n.x]"): ("unsupported", "steps"),
    }
    for (code, words), found in zip(cases.values(), call("renderEach", list(cases), {}, 0), strict=True):
        assert found[0] == code and words in found[1]


def test_repeats_the_probes_of_the_tables_that_are_current(call, bundle, tmp_path):
    source = "{{ bos_token }}{{ strftime_now('%a %d %b %Y') }}" + TEMPLATE
    dated = with_files(bundle("llama"), tmp_path / "dated", {"chat_template.jinja": source})
    write_text_tables(dated, Bundle(dated).manifest)
    tables = {name: json.loads((dated / name).read_text()) for name in ("chat_table.json", "tokenizer_table.json")}
    folders, messages = (tmp_path / str(number) for number in range(9)), [{"role": "user", "content": "Hi"}]

    def with_table(name, **changes):
        return with_files(dated, next(folders), {name: json.dumps(tables[name] | changes)})

    assert call("encodeChat", with_table("chat_table.json"), messages)
    for name, words in zip(tables, ["renders the chat template otherwise", "differs from Python on"], strict=True):
        probes = [*tables[name]["probes"][:-1], tables[name]["probes"][-1] | {"ids": [5]}]
        with pytest.raises(Thrown, match=words) as caught:
            call("encodeChat", with_table(name, probes=probes), messages)
        assert caught.value.code == "unsupported"
        assert call("encodeChat", with_table(name, probes=None, refusal="no"), messages)

    def rename(manifest):
        manifest["generation"]["special_tokens"]["bos_token"] = "other"

    assert call("encodeChat", edited(with_table("chat_table.json"), next(folders), rename), messages)


@pytest.mark.parametrize(
    "name", ["sentencepiece", "generic", "qwen3", "opens-thinking", "ministral", "gemma4", "harmony"]
)
def test_streams_text_and_reasoning_as_python_does(call, bundle, tmp_path, name):
    """The model says random runs of its format's marks, of stop strings and of parts of characters."""
    tokenizer = core_of(name).to_str() if name in KINDS else tokenizer_of(name)
    files = {"tokenizer.json": tokenizer, "chat_template.jinja": FORMATS.get(name, [TEMPLATE])[0]}
    folder = with_files(bundle("llama"), tmp_path / "bundle", files)
    preparation, generator, messages = (
        Preparation(Bundle(folder)),
        random.Random(0),
        [{"role": "user", "content": "Hi"}],
    )
    prompt, form = preparation.chat.encode(messages, ChatOptions()), preparation.chat.reasoning
    marks = [form.opening, form.closing, form.closing, *form.answers[:2], form.preamble] if form else []
    texts = ["a", "ab", " ", "\n", "END", "E", "😀", "€", "<turn>", "<eos>", *marks]
    runs = [preparation.tokenizer.encode_plain(text) for text in texts]
    stops = ["END", "b\n", "<turn>", "a<turn>", "€", *marks[1:2]]

    def case():
        chosen = [runs[-len(marks)]] * bool(marks and generator.random() < 0.7) + generator.choices(runs, k=10)
        tokens = [token for run in chosen for token in (run if generator.random() < 0.9 else run[:-1])]
        tokens.append(generator.randrange(NUM_VALID))
        settings = {"max_tokens": len(tokens), "stop": generator.sample(stops, generator.randrange(3))}
        settings |= {"min_tokens": generator.choice([0, 0, 0, len(tokens) // 2])}
        return tokens, settings | {key: generator.random() < 0.6 for key in ("skip_special_tokens", "ignore_eos")}

    def in_python(tokens, settings):
        (job,), pieces = preparation.jobs(prompt, SamplingParams(**settings), 1), []
        while not job.request.finish_reason:
            job.request.append(tokens[job.request.generated])
            piece = job.text.advance()
            pieces.append([piece.text, piece.reasoning])
        return [pieces, job.request.finish_reason]

    cases = [case() for _ in range(300)]
    replayed = call("replay", folder, messages, cases)
    for each, ours in zip(cases, replayed, strict=True):
        assert ours == in_python(*each), json.dumps(each)
    assert any(reasoning for pieces, _ in replayed for _, reasoning in pieces) == bool(form)
