"""Given the same tokens, the C library gives Python's pieces of text: stop strings, reasoning and all."""

import json
import random

import pytest

from qsample import SamplingParams
from qsample.bundle import Bundle
from qsample.runtime.preparation import Preparation
from qsample.text.chat import ChatOptions
from tests.sdk.c_requests import lines, with_tables
from tests.text.templates import with_format
from tests.text.tokenizers_of_each_kind import FOREIGN, KINDS, with_tokenizer

pytestmark = pytest.mark.system

WORDS = [
    *FOREIGN,
    "Hello",
    " there",
    " a",
    "a",
    " ",
    "\n",
    "\n\n",
    "<",
    "<turn>",
    "<bos>",
    "<think>",
    "</think>",
    "</th",
]
STOPS = ["a a", "Hello", "é€", "\n\n", "<turn>", "a<turn>", "urn> t", "</think>", " ", "😀a"]
HARMONY = ["<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"]
MARKUP = {
    "qwen3": ["<think>", "</think>"],
    "opens-thinking": ["</think>"],
    "ministral": ["[THINK]", "[/THINK]"],
    "gemma4": ["<|channel>thought", "<channel|>", "<|channel>"],
    "harmony": [*HARMONY, "<|channel|>commentary<|message|>", "<|channel|>other<|message|>", "<|end|>", "<|channel|>"],
}


def random_case(rng, tokenizer, markup):
    """Markup mostly comes in its usual order, with words between. Some tokens are lost, which breaks characters."""
    parts = []
    for mark in markup[:3] if rng.random() < 0.6 else rng.choices(markup, k=4 * bool(markup)):
        parts += [mark, *rng.choices(WORDS, k=rng.choice([0, 0, 3]))]
    parts = [*rng.choices([" ", "\n", "a"], k=rng.choice([0, 0, 1])), *parts, *rng.choices(WORDS, k=rng.randint(1, 8))]
    ids = [token for part in parts for token in tokenizer.encode_plain(part) if rng.random() > 0.02] or [5]
    ids += [1] * (rng.random() < 0.3)
    parameters = {"max_tokens": len(ids), "stop": rng.sample(STOPS, rng.randint(0, 2))}
    parameters |= {"min_tokens": rng.choice([0, 0, len(ids) // 2]), "skip_special_tokens": rng.random() < 0.7}
    return {"ids": ids, "chat": bool(markup) or rng.random() < 0.3, "prompt": rng.choice(["", "Hello"])}, parameters


def pieces_in_c(build, folder, cases):
    def pairs(parameters):
        scalars = [(name, json.dumps(value)) for name, value in parameters.items() if name != "stop"]
        return [*scalars, *(("stop", each) for each in parameters.get("stop", ()))]

    result = build.run("replay", folder, input=lines(case | {"parameters": pairs(own)} for case, own in cases))
    assert (result.returncode, result.stderr) == (0, "")
    return [
        [
            (bytes.fromhex(text).decode(), bytes.fromhex(reasoning).decode(), reason)
            for text, reasoning, reason in pieces
        ]
        for pieces in map(json.loads, result.stdout.splitlines())
    ]


def pieces_in_python(preparation, chat_prompt, case, parameters):
    prompt = chat_prompt if case["chat"] else case["prompt"]
    (job,) = preparation.jobs(prompt, SamplingParams(**parameters), slots=1)
    for token in case["ids"]:
        job.request.append(token)
        piece = job.text.advance()
        yield piece.text, piece.reasoning, job.request.finish_reason or ""
        if job.request.finish_reason:
            return


@pytest.mark.parametrize("name", [*KINDS, *MARKUP])
def test_each_token_adds_the_piece_that_it_adds_in_python(built, bundle, tmp_path, name):
    make = with_format if name in MARKUP else with_tokenizer
    folder = with_tables(make(bundle("llama"), tmp_path / "own", name))
    preparation, rng = Preparation(Bundle(folder)), random.Random(name)
    chat_prompt = preparation.chat.encode([{"role": "user", "content": "Hi"}], ChatOptions())
    cases = [random_case(rng, preparation.tokenizer, MARKUP.get(name, [])) for _ in range(200)]
    found = pieces_in_c(built("address"), folder, cases)
    for case, pieces in zip(cases, found, strict=True):
        assert pieces == list(pieces_in_python(preparation, chat_prompt, *case)), case
    assert any(reasoning for pieces in found for _, reasoning, _ in pieces) == (name in MARKUP)
    assert any(len(pieces) < len(case["ids"]) for (case, _), pieces in zip(cases, found, strict=True))


def test_cancelling_gives_the_text_that_was_held_back_and_no_half_character(built, bundle):
    ids = Preparation(Bundle(bundle("llama"))).tokenizer.encode_plain("ab😀")[:-1]
    (pieces,) = pieces_in_c(built("address"), bundle("llama"), [({"ids": ids}, {"stop": ["b😀"]})])
    assert pieces == [("a", "", ""), *[("", "", "")] * 4, ("b", "", "cancelled")]
