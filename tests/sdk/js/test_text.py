"""The package's tokenizer, chat templates and streamed text, against Python's, on seeded inputs."""

import json
import random
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, processors

from qsample import QsampleError, SamplingParams
from qsample.bundle import Bundle
from qsample.runtime.preparation import Preparation
from qsample.text.chat import ChatOptions
from tests.checkpoints import NUM_VALID, TEMPLATE
from tests.images.models import GEMMA_TEMPLATE, LLAVA_TEMPLATE
from tests.sdk.js.bundles import with_files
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
