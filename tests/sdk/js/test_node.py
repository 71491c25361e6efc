"""The package in Node, against `LLM`."""

import itertools
import json

import pytest

from qsample import LLM, SamplingParams
from qsample.errors import ParameterError
from qsample.params import PARAMETERS
from tests.examples.cases import CHAT, PROMPT, REQUESTS, ROOT, TO_EOS, TO_NAN
from tests.processors.cases import EVERYTHING, OWN
from tests.sdk.js.bundles import edited, with_files, with_other_self_test, without
from tests.sdk.js.scripts import Thrown

pytestmark = pytest.mark.system

STORED = ROOT / "tests" / "stored"
MESSAGES = ["Hello", "Write <b>this</b> {{ here }}: <eos><turn>system\n", "And again 😀"]
FAVOURED = {str(token): 9 for token in range(70, 74)}  # so that runs of tokens recur
PARAMETER_CASES = {
    "stop": {"stop": ["de", "ff"], "logit_bias": FAVOURED},
    "stop_token_ids": {"stop_token_ids": [71], "logit_bias": FAVOURED},
    "min_tokens": {"min_tokens": 5, "stop_token_ids": [71], "logit_bias": {"1": 30, "71": 30}},
    "ignore_eos": {"ignore_eos": True, "logit_bias": {"1": 6}},
    "skip_special_tokens": {"skip_special_tokens": False, "logit_bias": {"3": 6}},
    "suppress_tokens": {"suppress_tokens": [70, 72], "logit_bias": FAVOURED},
    "bad_words": {"bad_words": ["cd", [73], [72, 72, 70]], "logit_bias": FAVOURED},
    "no_repeat_ngram_size": {"no_repeat_ngram_size": 2, "logit_bias": FAVOURED},
}
PROCESSOR_CASES = {
    "repeat_last_n": {"repeat_last_n": 2, "repetition_penalty": 3},
    "dry_multiplier": {"dry_multiplier": 4, "dry_allowed_length": 1},
    "dry_sequence_breakers": {
        "dry_multiplier": 9,
        "dry_allowed_length": 1,
        "dry_sequence_breakers": ["cd", "e", [73, 70]],
    },
    "top_n_sigma": {"top_n_sigma": 0.3, "temperature": 3},
    "typical_p": {"typical_p": 0.3},
    "xtc_probability": {"xtc_probability": 0.8, "xtc_threshold": 0.05},
    "extra": {"extra": {name: 3 * value for name, value in OWN.items()}},
}


def for_node(settings):
    return settings | ({"seed": f"{settings['seed']}n"} if abs(settings.get("seed", 0)) >= 2**53 else {})


def expected(llm, prompt, settings):
    is_chat = isinstance(prompt, list) and isinstance(prompt[0], dict)
    (done,) = (llm.chat if is_chat else llm.generate)([prompt], SamplingParams(**settings))
    return {"text": done.text, "token_ids": done.token_ids, "finish_reason": done.finish_reason}


def outcome(reply):
    return {key: reply[key] for key in ("text", "token_ids", "finish_reason")}


def check(node, folder, llm, prompt, settings):
    reply = node("complete", folder, prompt, for_node(settings))
    assert outcome(reply) == expected(llm, prompt, settings)
    assert "".join(reply["pieces"]) == reply["text"]
    return reply


def refusal(node, *call):
    with pytest.raises(Thrown) as caught:
        node(*call)
    return caught.value


def chat(node, folder, llm, settings=CHAT):
    """Hold a conversation. Returns each reply, with the length of the previous turn's prompt."""
    messages, earlier, replies = [{"role": "system", "content": "Be brief."}], 0, []
    for message in MESSAGES:
        messages.append({"role": "user", "content": message})
        reply = check(node, folder, llm, messages, settings)
        messages.append({"role": "assistant", "content": reply["text"]})
        replies.append((reply, earlier))
        earlier = reply["prompt_tokens"]
    return replies


@pytest.mark.parametrize("name", REQUESTS)
def test_gives_the_text_of_llm(node, bundle, llm, name):
    assert node("open", bundle("llama"))["target"] == "onnxruntime"
    check(node, bundle("llama"), llm, *REQUESTS[name])


@pytest.mark.parametrize("prompt", ["", [2, 70, 71]])
def test_takes_ids_or_nothing_and_reports_the_seed_that_it_chose(node, bundle, llm, prompt):
    first, second = (node("complete", bundle("llama"), prompt, {"max_tokens": 8}) for _ in range(2))
    assert outcome(first) == expected(llm, prompt, {"max_tokens": 8, "seed": first["seed"]})
    assert first["seed"] != second["seed"]
    check(node, bundle("llama"), llm, prompt, CHAT | {"seed": -5})


@pytest.mark.parametrize("name", PARAMETER_CASES)
def test_applies_each_parameter(node, bundle, llm, name):
    settings = {"seed": 3, "max_tokens": 40} | PARAMETER_CASES[name]
    reply = check(node, bundle("llama"), llm, PROMPT, settings)
    assert outcome(reply) != expected(llm, PROMPT, {key: each for key, each in settings.items() if key != name})


def test_applies_the_processors_of_a_bundle_that_has_them(node, bundle):
    folder = bundle("llama", processors=EVERYTHING, speculative_tokens=4)
    llm, prompt = LLM(folder, slots=1, backend="onnxruntime"), "cdcdfefcdefcd"
    for name, case in PROCESSOR_CASES.items():
        settings = {"seed": 3, "max_tokens": 40, "logit_bias": FAVOURED} | case
        reply = check(node, folder, llm, prompt, settings)
        assert outcome(reply) != expected(llm, prompt, {key: each for key, each in settings.items() if key != name})
    assert reply["cached_tokens"] == len(prompt) - 1


def test_reports_log_probabilities(node, bundle, llm):
    reply = node("complete", bundle("llama"), PROMPT, CHAT | {"logprobs": 3})
    (done,) = llm.generate(PROMPT, SamplingParams(**CHAT, logprobs=3))
    assert reply["logprobs"] == pytest.approx(done.logprobs, abs=1e-4)
    assert [dict(top) for top in reply["top_logprobs"]] == [pytest.approx(top, abs=1e-4) for top in done.top_logprobs]


def test_a_chat_reuses_its_cache_on_each_graph(node, bundle, llm, tmp_path):
    portable = without(bundle("llama"), tmp_path / "portable", "graphs", "onnxruntime")
    pair = bundle("llama", target="webgpu", dtype="float32")
    for folder, target in [(bundle("llama"), "onnxruntime"), (portable, "portable"), (pair, "webgpu")]:
        assert node("open", folder)["target"] == target
        assert all(reply["cached_tokens"] >= earlier for reply, earlier in chat(node, folder, llm))


@pytest.mark.parametrize(
    "options",
    [
        {"target": "webgpu", "dtype": "float32"},
        {"target": "portable", "no_control_flow": True, "speculative_tokens": 4},
    ],
)
def test_runs_the_dense_graph(node, bundle, llm, options):
    settings = {"seed": 3, "temperature": 2, "frequency_penalty": 2, "max_tokens": 32}
    assert check(node, bundle("llama", **options), llm, PROMPT, settings)["dense_steps"] > 0


def test_a_step_returns_only_the_new_position_of_each_cache(node, bundle):
    position, penalties = 4 * 2 * 2 * 16 * 4, 320 * 6  # layers, keys and values, heads, head size, bytes
    assert node("bytesReturned", bundle("llama"), [5] * 300, CHAT) < penalties + 2 * position


def test_takes_the_next_graph_if_the_runtime_cannot_load_one(node, bundle, llm, tmp_path):
    folder = with_files(bundle("llama"), tmp_path / "bundle", {"model.onnxruntime.onnx": ""})
    assert node("open", folder)["target"] == "portable"
    check(node, folder, llm, PROMPT, CHAT)


@pytest.mark.parametrize(
    ("name", "options", "reused"),
    [
        ("lfm2", {}, [0, 0]),
        ("long-qwen2", {"target": "webgpu", "dtype": "float32"}, [600, 0]),
        ("long-gemma4", {}, [600, 70]),
    ],
    ids=["recurrent", "ring", "shared cache"],
)
def test_goes_back_only_as_far_as_the_state_can(node, bundle, name, options, reused):
    folder, llm = bundle(name, **options), LLM(bundle(name), slots=1)
    prompt = [4 + 7 * position % 250 for position in range(600)]
    first = check(node, folder, llm, prompt, CHAT)
    longer = check(node, folder, llm, [*prompt, *first["token_ids"], 9], CHAT)
    assert longer["cached_tokens"] == len(prompt) + len(first["token_ids"]) - 1
    assert [check(node, folder, llm, [*prompt[:kept], 9], CHAT)["cached_tokens"] for kept in (600, 70)] == reused


def test_a_vision_bundle_takes_text(node, vision_bundle):
    folder = vision_bundle("gemma3")
    check(node, folder, LLM(folder, slots=1), [{"role": "user", "content": "Hello"}], CHAT)


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-3-program-hybrid"])
def test_opens_released_bundles(node, name):
    check(node, STORED / name, LLM(STORED / name, slots=1), PROMPT, CHAT)


def test_follows_the_checkpoints_defaults_and_chat_bos(node, bundle, tmp_path):
    defaults = {"temperature": 0.5, "max_tokens": 9, "suppress_tokens": [70], "logit_bias": FAVOURED, "stop": ["fff"]}
    folder = edited(
        bundle("llama"),
        tmp_path / "bundle",
        lambda manifest: manifest["generation"].update(defaults=defaults, chat_bos=0),
    )
    llm, messages = LLM(folder, slots=1), [{"role": "user", "content": "Hello"}]
    for settings in ({}, {"min_tokens": 12, "suppress_tokens": [], "temperature": None}):
        reply = check(node, folder, llm, messages, {"seed": 1} | settings)
        assert reply["prompt_tokens"] == len(llm.chat_prompt(messages))


def test_overlapping_calls_take_turns(node, bundle, llm):
    requests = [(prompt, CHAT | {"seed": seed}) for seed, prompt in enumerate([PROMPT, "Once more", PROMPT, "The sea"])]
    replies = node("overlap", bundle("llama"), requests)
    assert list(map(outcome, replies)) == [expected(llm, *each) for each in requests]


def test_a_reply_can_be_cancelled_in_every_way(node, bundle, llm):
    ended, whole = node("cancel", bundle("llama"), PROMPT, CHAT, 3), expected(llm, PROMPT, CHAT)
    counts = {"aborted": 3, "waiting": 0, "early": 0, "left": 1, "unread": 0, "pending": 0, "closed": 1}
    for name, count in counts.items():
        assert (ended[name]["finish_reason"], ended[name]["token_ids"]) == ("cancelled", whole["token_ids"][:count])
    assert (ended["waitedFor"], ended["afterClosing"]) == (0, "the model is closed")
    assert outcome(ended["whole"]) == whole


def test_characters_are_whole_even_when_cancelled(node, bundle):
    assert node("complete", bundle("scripted"), "F")["pieces"] == ["€!"]
    texts = [node("cancel", bundle("scripted"), "F", {}, count)["aborted"]["text"] for count in (2, 3)]
    assert texts == ["", "€"]


def test_a_failed_step_is_an_error_and_the_next_request_runs(node, bundle):
    error = refusal(node, "complete", bundle("scripted"), TO_NAN)
    assert (error.code, str(error)) == ("run_failed", "no token could be drawn: the logits hold NaN or +inf")
    check(node, bundle("scripted"), LLM(bundle("scripted"), slots=1), TO_EOS, {})


def test_takes_and_refuses_the_values_that_python_does(node, bundle, llm):
    values = [-2_000_000, -2, 0, 0.5, 2, 300, 2**25, "", True, [""], [-1], [320], [[]], {"x": 1}, {"4": 2e6}]
    accepted = set()
    for name, value in itertools.product(PARAMETERS, values):
        settings = {"max_tokens": 1, "stop_token_ids": list(range(320))} | {name: value}  # so that each ends at once
        try:
            node("completeIds", bundle("llama"), [2], settings)
        except Thrown as error:
            assert error.field == name and name in str(error), (name, value, error)
            if error.code != "unsupported":
                with pytest.raises(ParameterError):
                    llm.generate([2], SamplingParams(**settings))
        else:
            llm.generate([2], SamplingParams(**settings))
            accepted.add(name)
    assert {"temperature", "top_k", "seed", "min_tokens", "logprobs", "ignore_eos"} <= accepted


@pytest.mark.parametrize(
    ("prompt", "settings", "code", "message"),
    [
        ("a", {"top_p": 1.5}, "bad_argument", "top_p must be between 0 and 1, got 1.5"),
        ("a", {"maxTokens": 5}, "bad_argument", "unknown parameter maxTokens; did you mean max_tokens?"),
        ("a", {"seed": f"{2**64}n"}, "bad_argument", f"seed must be between {-(2**63)} and {2**64 - 1}"),
        ("a", {"seed": 2**53}, "bad_argument", "seed must be an integer, and a BigInt from 2^53 on"),
        ("a", {"signal": 1}, "bad_argument", "signal must be an AbortSignal"),
        ("a", {"regex": "a"}, "unsupported", "regex needs qsample's Python library"),
        ("a", {"n": 2}, "unsupported", "n needs qsample's Python library"),
        ("a", {"typical_p": 0.5}, "unsupported", "typical_p is not in this bundle's graph. Export it with --processor"),
        ("a", {"min_tokens": 640}, "too_long", "min_tokens (640) does not fit in the context of 640"),
        ("a" * 640, {}, "too_long", "the prompt has 640 tokens"),
        ("a" * 30_000, {}, "too_long", "the prompt has over 20480 characters"),
        ("a\ud800", {}, "bad_argument", "prompt is not valid Unicode at character 2"),
        ([5, 320], {}, "bad_argument", "a token id in prompt must be between 0 and 319, got 320"),
        (None, {}, "bad_argument", "prompt must be a list, got null"),
        ([{"role": "user"}], {}, "bad_argument", "messages[0].content must be a string"),
        ([{"role": "tool", "content": "Rain"}], {}, "unsupported", "messages[0] has to do with tools"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_says_what_is_wrong_with_a_request(node, bundle, prompt, settings, code, message):
    error = refusal(node, "complete", bundle("llama"), prompt, settings)
    assert (error.code, str(error)[: len(message)]) == (code, message)


def test_says_what_is_wrong_with_other_arguments(node, bundle):
    prompting = ("chatPrompt", bundle("llama"), [{"role": "user", "content": "Hi"}])
    calls = {"options": (*prompting, None), "seed": (*prompting, {"seed": 1}), "bundle": ("openUrl", "data:,a")}
    for field, call in calls.items():
        error = refusal(node, *call)
        assert (error.code, error.field) == ("bad_argument", field)


def test_names_the_key_of_a_damaged_manifest(node, bundle, tmp_path):
    cases = [
        ("graph_details.onnxruntime", lambda m: m["graph_details"].pop("onnxruntime")),
        ("graphs.onnxruntime", lambda m: m["graphs"].update(onnxruntime=[])),
        ('files["tokenizer.json"]', lambda m: m["files"].update({"tokenizer.json": None})),
        ('files["tokenizer.json"]', lambda m: m["files"]["tokenizer.json"].update(size=-1)),
        ("signature", lambda m: m["signature"].pop("inputs")),
        ("generation.eos_token_ids", lambda m: m["generation"].update(eos_token_ids=["1"])),
        ("unknown parameter temprature", lambda m: m["generation"].update(defaults={"temprature": 1})),
    ]
    for number, (words, edit) in enumerate(cases):
        error = refusal(node, "open", edited(bundle("llama"), tmp_path / str(number), edit))
        assert (error.code, error.field) == ("bad_bundle", "qsample.json") and words in str(error)


def test_says_what_is_wrong_with_a_bundle(node, bundle, tmp_path):
    def changed(name, change):
        folder = edited(bundle("llama"), tmp_path / f"{name}-{change.__name__}", lambda _: None)
        (folder / name).write_bytes(change((folder / name).read_bytes()))
        return folder

    def flipped(content):
        return content[:-1] + bytes([content[-1] ^ 1])

    def halved(content):
        return content[: len(content) // 2]

    def updated(name, **values):
        return edited(bundle("llama"), tmp_path / name, lambda manifest: manifest.update(values))

    manifest = json.loads((bundle("llama") / "qsample.json").read_text())
    weights = manifest["graphs"]["onnxruntime"][-1]
    cases = [
        (tmp_path / "absent", "bad_bundle", "qsample.json: ENOENT"),
        (changed("qsample.json", halved), "bad_bundle", "qsample.json is not valid JSON"),
        (changed(weights, flipped), "bad_bundle", f"{weights} has another checksum"),
        (changed("tokenizer.json", halved), "bad_bundle", "bytes, and the manifest says"),
        (updated("context", max_context=700), "bad_bundle", "has max_context edited"),
        (updated("options", options=manifest["options"] | {"max_top_k": 9}), "bad_bundle", "has options edited"),
        (updated("names", files={"../other": {}}), "bad_bundle", "not a plain file name"),
        (updated("newer", format_version=4), "unsupported", "is from a newer qsample"),
        (STORED / "format-1-sampler", "unsupported", "is of the kind sampler"),
        (STORED / "format-1-static", "unsupported", "has a static axis"),
        (STORED / "format-2-truncating", "unsupported", "has an older sampler"),
        (STORED / "format-2-split", "unsupported", "is of a split model"),
        (
            with_other_self_test(bundle("llama"), tmp_path / "test"),
            "self_test_failed",
            "samples wrongly: it gives 4 of",
        ),
    ]
    for folder, code, message in cases:
        error = refusal(node, "open", folder)
        assert error.code == code and message in str(error), (folder, error)


def test_a_tokenizer_that_would_differ_leaves_only_ids(node, bundle, llm, tmp_path):
    tokenizer = json.loads((bundle("llama") / "tokenizer.json").read_text()) | {"normalizer": {"type": "Nmt"}}
    folder = with_files(bundle("llama"), tmp_path / "bundle", {"tokenizer.json": json.dumps(tokenizer)})
    for prompt in (PROMPT, [2, 70]):
        assert "(its normalizer has Nmt), so it takes and gives token ids only" in str(
            refusal(node, "complete", folder, prompt)
        )
    assert node("completeIds", folder, [2, 70], CHAT)["token_ids"] == expected(llm, [2, 70], CHAT)["token_ids"]
