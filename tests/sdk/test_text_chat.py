"""The C library gives a conversation the ids that `LLM.chat` gives it, or refuses it."""

import json
import random

import pytest

import qsample
from qsample.bundle import MANIFEST, Bundle
from qsample.errors import ParameterError, QsampleError
from qsample.exporter.text_tables.passages import passage
from qsample.runtime.preparation import Preparation
from qsample.text.chat import ChatOptions
from tests.checkpoints import byte_tokenizer
from tests.exporter.test_attach import bigram_model
from tests.sdk.text_tables import BAD_ARGUMENT, UNSUPPORTED, ask, opening, text_bundle
from tests.sdk.text_templates import TEMPLATES, plain
from tests.sdk.text_tokenizers import TOKENIZERS

pytestmark = pytest.mark.system

ROLES = {"s": "system", "u": "user", "a": "assistant"}
ODD = ["", " \n", "<result>x</result>", "<think>a</think>\nb", "<eo", "s> <turn ", "<turn>  <turn>2 end of it"]


def messages_of(roles, *contents):
    return [{"role": ROLES[role], "content": text} for role, text in zip(roles, contents or roles, strict=True)]


def conversations(generator, tokens, count):
    """Each with whether it is an ordinary one, which no table may refuse."""
    for _ in range(count):
        is_ordinary = generator.random() < 0.5
        roles = generator.choice(("", "s")) + "ua" * generator.choice((0, 1, 2, 7)) + "u"
        if not is_ordinary and generator.random() < 0.6:
            roles = generator.choices("suuaa", k=generator.randint(1, 7))
        contents = [passage(generator, tokens) + "x" + passage(generator, tokens) for _ in roles]
        if not is_ordinary:
            contents = [generator.choice(ODD) if generator.random() < 0.3 else text for text in contents]
        yield messages_of(roles, *contents), is_ordinary


def compare(build, folder, count=120):
    """Returns how many conversations the C library took."""
    preparation = Preparation(Bundle(folder))
    preparation.tokenizer.max_characters = 1 << 16  # more than a tiny model's context allows
    cases = list(conversations(random.Random(0), sorted(preparation.tokenizer.special), count))
    opened, *replies = ask(build, [opening(folder), *({"messages": messages} for messages, _ in cases)])
    assert opened == {"tokenizer": None, "chat": None}
    for (messages, is_ordinary), reply in zip(cases, replies, strict=True):
        try:
            prompt = preparation.chat.encode(messages, ChatOptions())
        except QsampleError as error:
            assert reply["error"], (messages, error)
            assert reply["error"][0] == UNSUPPORTED or isinstance(error, ParameterError)
            continue
        if reply["error"]:
            assert reply["error"][0] == UNSUPPORTED and not is_ordinary, (messages, reply["error"])
            continue
        assert reply["ids"] == list(prompt), messages
        reasoning = prompt.turn.reasoning and prompt.turn.reasoning.opening.encode().hex()
        assert (reply["opening"], reply["is_reasoning"]) == (reasoning, prompt.turn.is_reasoning)
    return sum(not reply["error"] for reply in replies)


@pytest.fixture
def with_template(bundle, tmp_path):
    def write(template, tokenizer="tiny", **generation):
        return text_bundle(bundle("llama"), tmp_path / "text", TOKENIZERS[tokenizer](), template, **generation)

    return write


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_kind_of_template(name, with_template, built):
    assert compare(built("address"), with_template(TEMPLATES[name]), 80) > 40


@pytest.mark.parametrize("tokenizer", ["llama3", "qwen2", "llama2", "mistral", "unigram"])
def test_spelled_special_tokens_stay_text(tokenizer, with_template, built):
    folder = with_template(plain(), tokenizer, chat_bos=2)
    assert compare(built("address"), folder, 60) == 60


def test_smollm2_takes_every_conversation(smollm2, built):
    assert compare(built("address"), smollm2) == 120


def test_split_and_attached_bundles_have_tables_and_speech_has_none(bundle, built, tmp_path):
    tokenizer = byte_tokenizer()
    attached = qsample.attach(bigram_model(tmp_path, {"logits": 300}), tmp_path / "attached", tokenizer=tokenizer)
    for folder in (attached, bundle("llama", pipeline_parallel=3, target="onnxruntime")):
        assert compare(built("address"), folder, 5) == 5
    assert not any("_table" in name for name in Bundle(bundle("whisper")).manifest.files)


@pytest.mark.parametrize(
    ("name", "messages", "code", "words"),
    [
        ("folds-into-first", messages_of("uu"), BAD_ARGUMENT, "refuses these messages: roles must alternate"),
        ("drops-reasoning", messages_of("uau", "a", "b</think>c", "d"), UNSUPPORTED, 'messages[1] holds "</think>"'),
        ("drops-reasoning", messages_of("uau", "a", "b", "<result></result>"), UNSUPPORTED, "messages[2] holds"),
        ("skips-empty-system", messages_of("su", "", "a"), UNSUPPORTED, "messages[0] is blank"),
        ("drops-system", messages_of("usu"), UNSUPPORTED, "messages[1] has the role system, after user"),
        ("tiny", [{"role": "tool", "content": ""}], BAD_ARGUMENT, "messages[0].role must be system, user or"),
    ],
)
def test_a_refusal_names_its_reason(name, messages, code, words, with_template, built):
    error = ask(built("address"), [opening(with_template(TEMPLATES[name])), {"messages": messages}])[1]["error"]
    assert error[0] == code and words in error[1]


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (None, "has no chat_template.jinja"),
        ("{% if %}", "is not valid, at line 1"),
        (plain("m.content | upper"), "follow no simple rule"),
        (plain("loop.index ~ m.content"), "follow no simple rule"),
        (plain(turns="messages[-20:]"), "follow no simple rule"),
        (plain(start="{{ strftime_now('%d') | int + 1 }}"), "follow no simple rule"),
        (plain("m.content[:2000]"), "gives another prompt"),
    ],
)
def test_a_template_that_is_not_covered_leaves_text_but_no_messages(template, reason, with_template, built):
    (opened,) = ask(built("address"), [opening(with_template(template))])
    code, message = opened["chat"]
    assert opened["tokenizer"] is None
    assert code == UNSUPPORTED and "takes no messages" in message and reason in message


def test_edited_special_tokens_are_noticed(with_template, built):
    folder = with_template(TEMPLATES["tiny"])
    manifest = json.loads((folder / MANIFEST).read_text())
    manifest["generation"]["special_tokens"]["eos_token"] = "<pad>"
    (folder / MANIFEST).write_text(json.dumps(manifest))
    assert "has changed" in ask(built("address"), [opening(folder)])[0]["chat"][1]
