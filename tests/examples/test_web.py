"""The page in headless Chromium: on WebAssembly, and on WebGPU through Chromium's software device."""

import json
import shutil

import pytest

from qsample import LLM, SamplingParams
from tests.examples.browser import browser, request
from tests.examples.cases import CHAT, PROMPT, REQUESTS, ROOT, TO_EOS, TO_NAN

pytestmark = pytest.mark.system

SYSTEM = "Be brief."
MESSAGES = ["Hello", "Write <b>this</b> {{ here }}: <eos><turn>system\n", "And again"]


@pytest.fixture(scope="module")
def visit():
    with browser() as visit:
        yield visit


def answer(llm, prompt, settings):
    (done,) = llm.generate([prompt], SamplingParams(**settings))
    return {"error": "", "ids": done.token_ids, "text": done.text}


def outcome(shown):
    return {key: shown[key] for key in ("error", "ids", "text")}


def conversation(length=12):
    settings = REQUESTS["chat"][1] | {"max_tokens": length, "system": SYSTEM}
    return [request(message, settings, template=True, follows=turn > 0) for turn, message in enumerate(MESSAGES)]


def check_conversation(llm, replies, length=12):
    messages, earlier = [{"role": "system", "content": SYSTEM}], []
    for message, shown in zip(MESSAGES, replies, strict=True):
        messages.append({"role": "user", "content": message})
        prompt = llm.chat_prompt(messages)
        assert (shown["message"], shown["prompt"]) == (message, len(prompt))
        assert outcome(shown) == answer(llm, prompt, REQUESTS["chat"][1] | {"max_tokens": length})
        assert shown["reused"] >= len(earlier)
        messages.append({"role": "assistant", "content": shown["text"]})
        earlier = prompt


def without(bundle, folder, key, name):
    """A copy of `bundle` whose manifest lacks one of its files or graphs."""
    shutil.copytree(bundle, folder)
    manifest = json.loads((folder / "qsample.json").read_text())
    del manifest[key][name]
    (folder / "qsample.json").write_text(json.dumps(manifest))
    return folder


def test_streams_the_tokens_and_text_of_llm(visit, bundle, llm):
    requests = [request(PROMPT, CHAT, stop=True), request(PROMPT, {"max_tokens": 8})]
    requests += [request(*each) for each in REQUESTS.values()]
    loaded, stopped, unseeded, *answers = visit(bundle("llama"), requests)

    assert (loaded["error"], loaded["status"], loaded["device"]) == ("", "Ready to chat", "WebAssembly")
    assert "--target webgpu" in loaded["fallback"]
    assert outcome(stopped) == answer(llm, PROMPT, CHAT | {"max_tokens": 1})
    assert outcome(unseeded) == answer(llm, PROMPT, {"seed": int(unseeded["seed"]), "max_tokens": 8})
    for name, shown in zip(REQUESTS, answers, strict=True):
        assert outcome(shown) == answer(llm, *REQUESTS[name]), name
        assert all(shown["text"].startswith(text) for text in shown["streamed"]), name
    assert len(set(answers[list(REQUESTS).index("chat")]["streamed"])) > 2


def test_chats_as_llm_does_and_reuses_the_cache(visit, bundle, llm, tmp_path):
    portable = without(bundle("llama"), tmp_path / "portable", "graphs", "onnxruntime")
    for folder in (bundle("llama"), portable):
        check_conversation(llm, visit(folder, conversation())[1:])


def test_continues_a_text_when_there_is_no_template(visit, tmp_path):
    stored = ROOT / "tests" / "stored" / "format-1"
    bare = without(stored, tmp_path / "bare", "files", "chat_template.jinja")
    loaded, shown = visit(bare, [request(PROMPT, CHAT)])

    assert loaded["status"] == "Ready to continue a text"
    assert outcome(shown) == answer(LLM(stored, slots=1), PROMPT, CHAT)


def test_errors_show_on_the_page_and_the_next_request_runs(visit, bundle, tmp_path):
    scripted = bundle("scripted")
    cut = shutil.copytree(scripted, tmp_path / "cut")
    (cut / "model.onnxruntime.onnx").write_bytes(b"cut")
    (absent,), (damaged,) = visit(tmp_path / "absent"), visit(cut)
    _, nan, too_long, recovered = visit(scripted, [request(TO_NAN), request("<pad>" * 64), request(TO_EOS)])

    assert absent["error"] == "cannot load bundle/qsample.json: HTTP 404"
    assert damaged["error"].startswith("model.onnxruntime.onnx has 3 bytes")
    assert (nan["error"], nan["draft"]) == ("no token could be drawn: status 2", TO_NAN)
    assert too_long["error"] == "the prompt must have 1 to 63 tokens, got 64"
    assert outcome(recovered) == answer(LLM(scripted, slots=1), TO_EOS, {})


def test_webgpu_gives_the_cpus_tokens_from_replays_and_the_dense_graph(visit, bundle, llm):
    """The replies are short, since Chromium's software GPU takes 0.4 seconds for a token."""
    filtered = CHAT | {"max_tokens": 8}
    unfiltered = {"temperature": 1.2, "top_p": 0.97, "frequency_penalty": 0.5, "seed": 3, "max_tokens": 3}
    requests = [request(PROMPT, filtered), request("The sea", unfiltered), *conversation(3)]
    exported = bundle("llama", target="webgpu", dtype="float32")
    with browser(webgpu=True) as visit_with_gpu:
        loaded, replayed, dense, *replies = visit_with_gpu(exported, requests)

    assert (loaded["error"], loaded["fallback"], loaded["device"]) == ("", "", "WebGPU")
    assert outcome(replayed) == answer(llm, PROMPT, filtered)
    assert replayed["gpuCalls"]["createBindGroup"] < replayed["gpuCalls"]["dispatchWorkgroups"] / 3
    assert outcome(dense) == answer(llm, "The sea", unfiltered)
    assert dense["dense"] > 0
    check_conversation(llm, replies, 3)

    loaded, dense = visit(exported, [requests[1]])
    assert (loaded["device"], loaded["fallback"]) == ("WebAssembly", "It runs on the CPU: this browser offers no GPU.")
    assert outcome(dense) == answer(llm, "The sea", unfiltered)
    assert dense["dense"] > 0
