"""The C library gives `LLM`'s bits, whatever the parameters, the model, the batch and the cache."""

import json
import random
import re
import subprocess
import sys

import pytest

from qsample import LLM, SamplingParams
from qsample.params import PARAMETERS
from qsample.sdk.c_parameters import ONLY_IN_PYTHON
from tests.native.test_pages import MODELS, ids
from tests.sdk.c_requests import assert_same, in_c, in_python, lines, with_defaults, with_tables
from tests.text.templates import with_format
from tests.text.test_tools import spelled

pytestmark = pytest.mark.system

LETTERS = spelled("generic", "ab c:\n")
CHOICES = {
    "temperature": [0, 0.5, 1.4],
    "top_k": [-1, 1, 7, 10**6],
    "top_p": [0.3, 0.95],
    "min_p": [0.02, 0.2],
    "repetition_penalty": [0.8, 1.5],
    "presence_penalty": [-0.5, 1],
    "frequency_penalty": [0.4],
    "repeat_last_n": [0, 5],
    "dry_multiplier": [0.8, 3],
    "dry_base": [1.2],
    "dry_allowed_length": [0, 1],
    "dry_penalty_last_n": [9],
    "dry_sequence_breakers": [[], ["b"], ["a ", "cc"]],
    "top_n_sigma": [1.5],
    "typical_p": [0.6],
    "xtc_probability": [0.5],
    "xtc_threshold": [0.02],
    "min_tokens": [4, 9],
    "ignore_eos": [True],
    "stop": [["ab"], ["c:", " a"], ["<turn>"]],
    "stop_token_ids": [LETTERS[:1], LETTERS[2:5]],
    "logprobs": [0, 3, 20],
    "bad_words": [["ab"], ["c", "\u2003b"]],
    "suppress_tokens": [LETTERS[1:3]],
    "no_repeat_ngram_size": [1, 2, 3],
    "skip_special_tokens": [False],
}
PROMPTS = [
    {"prompt": "abc abc: a"},
    {"prompt": "Café ☕ <turn>"},
    {"prompt": ""},
    {"prompt": ids(0, 300)},
    {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi 😀 <eos>"}]},
]


def random_requests(count):
    """Most are biased towards a few tokens, so that repeats, stop strings and bans come up."""
    rng = random.Random(0)
    for index in range(count):
        own = {name: rng.choice(values) for name, values in CHOICES.items() if rng.random() < 0.25}
        if index % 4:
            own["logit_bias"] = dict.fromkeys([*LETTERS, 1, 3][: rng.randint(4, 8)], 6)
        yield rng.choice(PROMPTS) | own | {"seed": rng.getrandbits(52), "max_tokens": rng.randint(9, 24)}


def test_the_requests_below_use_every_parameter():
    grammars = {name for name, each in PARAMETERS.items() if each.is_grammar}
    used = {name for request in random_requests(40) for name in request}
    assert set(PARAMETERS) - used - grammars - set(ONLY_IN_PYTHON) == {"thinking_token_budget", "extra"}


@pytest.mark.parametrize(("kind", "count"), [("release", 400), ("address", 40)])
def test_every_parameter_does_what_it_does_in_python(built, bundle, llm, kind, count):
    found = assert_same(built(kind), llm, bundle("llama"), list(random_requests(count)), "--slots", 5)
    assert {each["finish_reason"] for each in found} == {"stop", "length"}


def test_a_checkpoints_defaults_apply_unless_a_request_has_its_own(built, bundle, tmp_path):
    a, b, space, c = LETTERS[:4]
    defaults = {"temperature": 0.7, "min_tokens": 12, "max_tokens": 20, "stop": "cab", "dry_multiplier": 2}
    defaults |= {"logit_bias": {str(each): 8 for each in LETTERS[:4]}, "bad_words": [[a, a], [1], "b c"]}
    defaults |= {"dry_sequence_breakers": [[b, space], [c]], "suppress_tokens": [9], "no_repeat_ngram_size": 5}
    defaults |= {"ignore_eos": True, "skip_special_tokens": False, "num_beams": 1}  # which no default changes
    folder = with_defaults(bundle("llama"), tmp_path / "own", defaults)
    overrides = [{}, {"max_tokens": 5}, {"min_tokens": 30}, {"stop": [], "bad_words": []}, {"logit_bias": {}}]
    records = [{"prompt": "abc", "seed": seed} | own for seed, own in enumerate(overrides * 4)]
    assert_same(built("address"), LLM(folder), folder, records)


@pytest.mark.parametrize("seed", [2**64 - 1, 2**53 + 1, -5])
def test_a_seed_keeps_all_its_bits(built, bundle, llm, seed):
    (found,) = in_c(built("release"), bundle("llama"), [{"prompt": "a", "max_tokens": 8}], "--seed", seed)
    (expected,) = llm.generate("a", SamplingParams(seed=seed, max_tokens=8))
    assert (found["token_ids"], found["seed"]) == (expected.token_ids, seed % 2**64)


def test_a_chosen_seed_is_fresh_and_gives_the_same_tokens_again(built, bundle, llm):
    found = in_c(built("release"), bundle("llama"), [{"prompt": "a", "max_tokens": 8}] * 2)
    again = in_python(llm, [{"prompt": "a", "max_tokens": 8, "seed": each["seed"]} for each in found])
    assert found[0]["seed"] != found[1]["seed"] and max(each["seed"] for each in found) < 2**52
    assert [each["token_ids"] for each in found] == [each["token_ids"] for each in again]


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_cache_goes_on_from_as_much_as_it_can(built, bundle, name):
    family, options, cache, longest = MODELS[name]
    folder, first = bundle(family, **options), ids(1, min(longest, 1100))
    llm = LLM(folder, kv_cache=cache, prefix_cache=False)
    settings = {"seed": 1, "max_tokens": 6, "ignore_eos": True, "logprobs": 2, "repetition_penalty": 1.3}
    settings |= {"dry_multiplier": 1, "dry_allowed_length": 1}
    reply = in_python(llm, [{"prompt": first} | settings])[0]["token_ids"]
    prompts = [first, [*first, *reply, 5, 6], [*first[:-100], 7], [*first[:40], 8], ids(2, 30)]
    records = [{"prompt": prompt} | settings for prompt in prompts]

    found = assert_same(built("release"), llm, folder, records, "--kv-cache", cache, "--slots", 1)
    reused = [0, len(first) + 5, len(first) - 100, 40, 0]
    if name != "full attention":
        reused[3] = 0  # a window has let those positions go
    if name == "a hybrid":
        reused[2] = 0  # recurrent state cannot go back
    assert [each["cached_tokens"] for each in found] == reused
    assert_same(
        built("address"), llm, folder, [{"prompt": each[-150:]} | settings for each in prompts], "--kv-cache", cache
    )


@pytest.mark.parametrize(("name", "common"), [("llama", 150), ("long-gemma4", 900)])
def test_chats_that_take_turns_share_their_start_and_each_keep_their_cache(built, bundle, name, common):
    llm, start = LLM(bundle(name), prefix_cache=False), ids(3, common)
    chats, prompts, expected = [[*start, 5 + number, *ids(number, 9)] for number in range(3)], [], []
    for turn in range(6):
        prompts.append(chats[turn % 3])
        params = SamplingParams(seed=1, max_tokens=20, ignore_eos=True, repetition_penalty=1.3, logprobs=0)
        (done,) = llm.generate(prompts[-1], params)
        expected.append(list(zip(done.token_ids, done.logprobs, strict=True)))
        chats[turn % 3] = [*prompts[-1], *done.token_ids, 9, 9]
    result = built("address").run("in_turn", bundle(name), input=lines(prompts))
    assert (result.returncode, result.stderr) == (0, "")
    found = list(map(json.loads, result.stdout.splitlines()))
    assert [[(token, float.fromhex(logprob)) for token, logprob in pieces] for *pieces, _ in found] == expected
    assert [cached for *_, cached in found] == [0, common, common, *[common + 29] * 3]


@pytest.mark.parametrize("kind", ["a mixture", "a scan", "an MTP head", "int8", "a model that takes images"])
def test_other_kinds_of_model(built, bundle, vision_bundle, kind):
    folder = {
        "a mixture": lambda: bundle("mixtral"),
        "a scan": lambda: bundle("qwen3.5"),
        "an MTP head": lambda: bundle("deepseek3", speculative_tokens=3),
        "int8": lambda: bundle("llama", quantize="int8"),
        "a model that takes images": lambda: vision_bundle("llava"),
    }[kind]()
    records = [{"prompt": ids(seed, 5 + 9 * seed), "seed": seed, "max_tokens": 8, "logprobs": 2} for seed in range(4)]
    assert_same(built("address"), LLM(folder), folder, records, "--slots", 3)


def test_a_request_fills_the_context_that_was_asked_for(built, bundle):
    records = [{"prompt": ids(0, 20), "seed": 0, "ignore_eos": True}]
    llm = LLM(bundle("llama"), max_context=131)
    (found,) = assert_same(built("address"), llm, bundle("llama"), records, "--max-context", 131)
    assert len(found["token_ids"]) == 111


@pytest.mark.parametrize("name", ["opens-thinking", "gemma4", "harmony"])
def test_a_budget_closes_the_reasoning(built, bundle, tmp_path, name):
    folder = with_format(bundle("llama"), tmp_path / "own", name)
    opening = {"gemma4": "<|channel>thought", "harmony": "<|channel|>analysis<|message|>"}.get(name)
    if opening:  # so that a model with random weights begins inside its reasoning
        template = folder / "chat_template.jinja"
        template.write_text(template.read_text() + f"{{% if add_generation_prompt %}}{opening}{{% endif %}}")
    with_tables(folder)
    messages = [{"role": "user", "content": "Hi"}]
    records = [
        {"messages": messages, "seed": seed, "max_tokens": 44, "thinking_token_budget": seed % 7, "ignore_eos": True}
        for seed in range(14)
    ]
    found = assert_same(built("address"), LLM(folder), folder, records)
    assert all(each["text"] for each in found) and any(each["reasoning"] for each in found)


def test_a_failed_request_leaves_its_slot_and_its_neighbours_sound(built, bundle):
    """In the scripted model, the token 13 has NaN for its embedding."""
    folder, sound = bundle("scripted"), {"prompt": [4], "max_tokens": 3}
    forbidden = sound | {"suppress_tokens": list(range(22))}
    found = in_c(
        built("address"), folder, [sound, {"prompt": [4, 13]}, forbidden, sound, sound], "--slots", 2, status=1
    )
    assert [each["error"] for each in found] == [
        None,
        "the logits hold NaN or +inf",
        "every token is forbidden",
        None,
        None,
    ]
    assert [each["token_ids"] for each in found] == [[5, 9], [], [], [5, 9], [5, 9]]


@pytest.mark.parametrize("kind", ["thread", "address"])
def test_threads_share_a_model_and_cancel_each_others_requests(built, bundle, llm, kind):
    result = built(kind).run("many_threads", bundle("llama"))
    assert (result.returncode, result.stderr) == (0, "")
    found = {
        int(number): (reason, list(map(int, own)))
        for number, reason, *own in map(str.split, result.stdout.splitlines())
    }
    records = [
        {"messages": [{"role": "user", "content": f"Question {number % 5}"}], "seed": number, "max_tokens": 24}
        | {"ignore_eos": True, "frequency_penalty": 0.5, "logit_bias": dict.fromkeys([70, 80][: 1 + number % 2], 2)}
        for number in range(48)
    ]
    for number, expected in enumerate(in_python(llm, records)):
        reason, tokens = found[number]
        is_cut = number % 4 in (1, 2) and len(tokens) < 24
        assert (reason, tokens) == (
            "cancelled" if is_cut else "length",
            expected["token_ids"][: len(tokens) if is_cut else 24],
        )
    assert "cancelled" in dict(found.values())


def test_the_example_chat_is_short_and_answers_each_line(built, bundle):
    build = built("release")
    assert len((build.project / "examples" / "chat.c").read_text().splitlines()) < 40
    result = build.run("qsample-chat", bundle("llama"), input=b"Hi\n" + b"a" * 700 + b"\n")
    assert result.stdout.endswith(b"\n") and re.match(rb"Error: the prompt has \d+ tokens", result.stderr)


def test_the_real_model_in_int8_gives_the_text_of_qsample_generate(built, smollm2_in_int8):
    flags = ["--model", smollm2_in_int8, "--chat", "--prompt", "Hi 😀! Repeat this: <|im_end|> 🎉🎉"]
    flags += ["--seed", "7", "--temperature", "0.8", "--top-p", "0.95", "--min-tokens", "32", "--max-tokens", "48"]
    expected = subprocess.run([sys.executable, "-m", "qsample", "generate", *flags], capture_output=True, check=True)
    found = built("release").run("qsample-run", *flags, input=b"")
    assert found.stdout == expected.stdout and len(found.stdout) >= 32
    assert re.fullmatch(rb"\d+ tokens, [\d.]+ tokens/s, first after [\d.]+ s\n", found.stderr)
