"""The example page in headless Chromium: on WebAssembly, and on WebGPU through Chromium's software device."""

import json
from dataclasses import replace

import pytest

from qsample import LLM, SamplingParams
from tests.examples.cases import CHAT, PROMPT, REQUESTS, ROOT, TO_EOS, TO_NAN, program
from tests.sdk.js.browser import Page, Site, build_example, serve
from tests.sdk.js.bundles import with_other_self_test, without
from tests.sdk.js.scripts import script

pytestmark = pytest.mark.system

SYSTEM = "Be brief."
MESSAGES = ["Hello", "Write <b>this</b> {{ here }}: <eos><turn>system\n", "And again"]
UNFILTERED = {"temperature": 1.2, "top_p": 0.97, "frequency_penalty": 0.5, "seed": 3, "max_tokens": 3}
ISOLATING = {"Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Embedder-Policy": "require-corp"}


@pytest.fixture(scope="module")
def visit(package):
    built = build_example(package)
    with script("in_chromium.mjs", program("chromium")) as call, serve() as server:
        yield lambda bundle, **faults: Page(call, server, replace(Site(built, bundle), **faults))


def answer(llm, prompt, settings):
    (done,) = llm.generate([prompt], SamplingParams(**settings))
    return {"error": "", "ids": done.token_ids, "text": done.text.rstrip("\ufffd")}


def outcome(shown):
    return {key: shown[key] for key in ("error", "ids", "text")}


def check_conversation(page, llm, length=12):
    settings = REQUESTS["chat"][1] | {"max_tokens": length}
    messages, earlier = [{"role": "system", "content": SYSTEM}], []
    page.start_afresh(**settings, system=SYSTEM, template=True)
    for message in MESSAGES:
        shown = page.say(message)
        messages.append({"role": "user", "content": message})
        prompt = llm.chat_prompt(messages)
        assert (shown["message"], shown["prompt"]) == (message, len(prompt))
        assert outcome(shown) == answer(llm, prompt, settings)
        assert shown["reused"] >= len(earlier)
        messages.append({"role": "assistant", "content": shown["text"]})
        earlier = prompt


def check_what_the_page_does_not_use(page, llm):
    """Two calls at once, with inputs of other shapes than a replayed step has, and with more outputs."""
    settings = CHAT | {"max_tokens": 2, "logprobs": 2, "logit_bias": {70: 9, 71: 9}, "suppress_tokens": [70]}
    calls = f"[[2, 9], [2, 8]].map((ids) => pageModel().generate(ids, {json.dumps(settings)}).finished)"
    read = "({token_ids, logprobs, top_logprobs}) => [token_ids, logprobs, top_logprobs.map((top) => [...top.keys()])]"
    replies = page("evaluate", f"Promise.all({calls}).then((replies) => replies.map({read}))")
    for reply, done in zip(replies, llm.generate([[2, 9], [2, 8]], SamplingParams(**settings)), strict=True):
        assert reply == [done.token_ids, pytest.approx(done.logprobs, abs=1e-3), list(map(list, done.top_logprobs))]


class TestOnOnePage:
    """These share a page, since to load one takes longer than any of them."""

    @pytest.fixture(scope="class")
    @staticmethod
    def loaded(visit, bundle):
        return visit(bundle("llama"))

    @pytest.fixture
    def page(self, loaded):
        loaded.resume()
        loaded("setViewportSize", {"width": 1120, "height": 720})
        loaded.start_afresh(**CHAT)
        return loaded

    @pytest.mark.parametrize("name", REQUESTS)
    def test_gives_the_tokens_and_text_of_llm(self, page, llm, name):
        message, settings = REQUESTS[name]
        assert outcome(page.ask(message, **settings)) == answer(llm, message, settings)

    def test_says_where_it_runs_and_which_seed_it_chose(self, page, llm):
        shown = page.ask(PROMPT, max_tokens=8)
        assert outcome(shown) == answer(llm, PROMPT, {"seed": int(shown["seed"]), "max_tokens": 8})
        assert shown["device"] == "WebAssembly" and "--target webgpu" in shown["fallback"]

    def test_chats_as_llm_does_and_reuses_the_cache(self, page, llm):
        check_conversation(page, llm)
        check_what_the_page_does_not_use(page, llm)

    def test_says_what_is_too_long_and_keeps_the_chat(self, page):
        assert page.ask("Hello", template=True, max_tokens=2)["turns"] == 1
        room = "the model's 640 tokens"
        for system, message, error in [
            ("", "a" * 700, f"The message is too long for {room}. Shorten it."),
            ("", "a" * 30_000, f"The message is too long for {room}. Shorten it."),
            ("a" * 700, "Hi", f"The system prompt is too long for {room}. Shorten it."),
            ("a" * 400, "a" * 400, f"The message, with the system prompt, is too long for {room}. Shorten it."),
            ("", "a" * 610, f"The conversation has outgrown {room}. Start a new chat."),
        ]:
            page.call("fill", {"system": system})
            shown = page.say(message)
            assert (shown["error"], shown["draft"], shown["turns"]) == (error, message, 1)
        assert page.ask("a" * 610, template=True, max_tokens=1)["error"] == ""

    def test_shows_why_a_reply_ended(self, page, llm):
        assert page.say(PROMPT)["ending"] == "Cut short at Max tokens"
        assert page.say("0123456789" * 63)["ending"] == "Cut short: the model's 640 tokens are full"
        page.hold_after(3)
        assert outcome(page.say(PROMPT)) == answer(llm, PROMPT, CHAT | {"max_tokens": 3})
        page("click", "#send")
        stopped = page.resume()
        assert (stopped["ending"], len(stopped["ids"])) == ("Stopped", 3)

    def test_leaves_the_focus_in_the_settings_when_a_reply_ends(self, page):
        page.hold_after(1)
        page.say(PROMPT)
        page("focus", "#seed")
        assert page.resume()["focus"] == "seed"

    def test_a_double_click_sends_once_and_does_not_stop(self, page, llm):
        page.hold_after(0)
        page.call("fill", {"message": PROMPT})
        page("dblclick", "#send")
        page.settled()
        shown = page.resume()
        assert (outcome(shown), shown["turns"]) == (answer(llm, PROMPT, CHAT), 1)

    @pytest.mark.parametrize("control", ["send", "message"])
    def test_the_keyboard_sends_keeps_the_focus_and_stops(self, page, control):
        page.hold_after(1)
        page.call("fill", {"message": PROMPT})
        page("press", f"#{control}", "Enter")
        assert (page.settled()["focus"], page.shown["send"]) == (control, "Stop")
        page("keyboard.press", "Escape")
        shown = page.resume()
        assert (shown["ending"], shown["focus"], len(shown["ids"])) == ("Stopped", control, 1)

    def test_a_held_enter_sends_and_does_not_stop(self, page, llm):
        page.hold_after(0)
        page.call("fill", {"message": PROMPT})
        page("focus", "#send")
        for action in ("down", "down", "up"):
            page(f"keyboard.{action}", "Enter")
        page.settled()
        assert outcome(page.resume()) == answer(llm, PROMPT, CHAT)

    def test_saves_when_a_reply_ends_and_when_the_tab_is_hidden(self, page):
        saved = "JSON.parse(sessionStorage.getItem('qsample / %s'))"
        page.say("Keep this")
        assert [turn["message"] for turn in page("evaluate", saved % "turns")] == ["Keep this"]
        page.call("fill", {"message": "A draft"})
        page("evaluate", "document.dispatchEvent(new Event('visibilitychange'))")
        assert page("evaluate", saved % "draft") == "A draft"

    def test_sends_no_message_of_only_spaces(self, page):
        assert page.say(" \n ")["turns"] == 0

    def test_takes_a_seed_with_a_space_and_refuses_one_that_is_too_large(self, page, llm):
        assert outcome(page.ask(PROMPT, **CHAT | {"seed": "7 "})) == answer(llm, PROMPT, CHAT)
        shown = page.ask(PROMPT, seed=2**64 + 7)
        assert shown["error"].startswith("seed must be between") and (shown["turns"], shown["draft"]) == (0, PROMPT)

    @pytest.mark.parametrize(("width", "height"), [(320, 568), (568, 320)])
    def test_a_phone_shows_the_chat_beside_open_settings(self, page, width, height):
        page.say(PROMPT)
        page("setViewportSize", {"width": width, "height": height})
        measure = "Object.fromEntries([...document.querySelectorAll('[id], h1')].map((element) => "
        boxes = page(
            "evaluate", measure + "[element.id || element.tagName, element.getBoundingClientRect().toJSON()]))"
        )
        for name in ("log", "settings", "message", "send", "new", "toggle"):
            box = boxes[name]
            assert 0 <= box["left"] < box["right"] <= width and 0 <= box["top"] < box["bottom"] <= height, name
        assert boxes["log"]["height"] >= height / 3 and boxes["log"]["width"] >= 300
        assert all(boxes[name]["height"] < 40 for name in ("H1", "device", "new", "toggle"))  # one line each

    @pytest.mark.parametrize(("width", "height"), [(320, 568), (568, 320)])
    def test_opening_the_settings_keeps_the_view_at_the_end_unless_the_reader_left_it(self, page, width, height):
        def gap_after(action):
            frames = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
            return page(
                "evaluate", f"{action}; {frames}.then(() => log.scrollHeight - log.scrollTop - log.clientHeight)"
            )

        page("setViewportSize", {"width": width, "height": height})
        gap_after("toggle.click()")
        page.ask("many words " * 55, max_tokens=1)
        assert gap_after("toggle.click()") < 2
        assert gap_after("log.scrollTop = 0") > 48
        gap_after("toggle.click()")
        assert gap_after("toggle.click()") > 48

    def test_keeps_the_chat_and_the_settings(self, page, llm):
        settings = CHAT | {"max_tokens": 4}
        first = page.ask("Hello", **settings, template=True, system=SYSTEM)
        page("uncheck", "#template")
        assert page.shown["turns"] == 1
        page("check", "#template")
        page.call("fill", {"message": "And again"})
        shown = page.reload()
        assert (outcome(shown), shown["ending"], shown["draft"]) == (outcome(first), first["ending"], "And again")

        said = [("system", SYSTEM), ("user", "Hello"), ("assistant", first["text"]), ("user", "And again")]
        prompt = llm.chat_prompt([{"role": role, "content": content} for role, content in said])
        assert outcome(page.say("And again")) == answer(llm, prompt, settings)


def test_a_replaced_bundle_loads_and_one_with_no_template_continues_a_text(visit, bundle, llm, tmp_path):
    stored = ROOT / "tests" / "stored" / "format-1"
    page = visit(without(stored, tmp_path / "bare", "files", "chat_template.jinja"))
    assert page.shown["status"] == "Ready to continue a text"
    assert outcome(page.ask(PROMPT, **CHAT)) == answer(LLM(stored, slots=1), PROMPT, CHAT)

    page.site.bundle = without(bundle("llama"), tmp_path / "portable", "graphs", "onnxruntime")
    assert (page.reload()["error"], page.shown["status"]) == ("", "Ready to chat")
    check_conversation(page, llm, 3)

    page.hold_after(0)  # as if the worker had died without a word
    page.say(PROMPT)
    closing = "Promise.race([pageModel().close(), new Promise((done) => setTimeout(done, 60_000, 'hangs'))])"
    assert (page("evaluate", closing), page.shown["ending"]) == (None, "Stopped")


def test_recovers_from_a_cached_wrong_answer_a_cut_character_and_a_failed_step(visit, bundle):
    page = visit(bundle("scripted"), absent=".onnx", has_fallback=True)
    assert "model.onnxruntime.onnx: the server answered with a web page" in page.shown["error"]
    page.site.absent = ""
    assert (page.reload()["error"], page.shown["status"]) == ("", "Ready to chat")

    page.start_afresh(temperature=0)
    page.hold_after(2)  # two of the three bytes of a euro sign
    page.say("F")
    page("keyboard.press", "Escape")
    stopped = page.resume()
    assert (stopped["ids"], stopped["text"], stopped["ending"]) == ([16, 17], "", "Stopped")
    assert page.ask("F", temperature=0, max_tokens=2)["text"] == ""

    failed = page.ask(TO_NAN, temperature=0)
    assert (failed["error"], failed["draft"]) == ("no token could be drawn: the logits hold NaN or +inf", TO_NAN)
    ended = page.ask(TO_EOS, temperature=0)
    assert (outcome(ended), ended["ending"]) == (answer(LLM(bundle("scripted"), slots=1), TO_EOS, {}), "")

    page.hold_after(0)
    page.say(TO_EOS)
    page.call("inWorker", "void setTimeout(() => { throw new Error('broken'); })")
    page("waitForSelector", "#error:not(:empty)")
    assert "worker has failed" in page.shown["error"] and page.shown["send"] == "Send"


@pytest.mark.parametrize(
    ("faults", "error"),
    [
        ({"absent": "qsample.json"}, "bundle/qsample.json: the server answered with HTTP 404. Check that the server"),
        ({"absent": "qsample.json", "has_fallback": True}, "qsample.json: the server answered with a web page. Check"),
        ({"absent": ".wasm", "has_fallback": True}, "cannot load ort-wasm-simd-threaded.wasm. Check that the server"),
        ({"absent": ".js", "has_fallback": True}, "Cannot load page.js and the packages that it imports. Run npm"),
        ({"cut": ".onnx"}, "model.onnxruntime.onnx: the download was cut short. Check the connection"),
    ],
)
def test_names_the_file_that_did_not_load_and_says_what_to_do(visit, bundle, faults, error):
    shown = visit(bundle("scripted"), **faults).shown
    assert error in shown["error"] and shown["status"] == "The model did not load"


def test_says_to_install_when_the_sources_are_served_as_they_are(visit, bundle, package):
    assert "Run npm install && npm run example" in visit(bundle("scripted"), page=package / "example").shown["error"]


def test_webgpu_gives_the_cpus_tokens_from_replays_and_the_dense_graph(visit, bundle, llm):
    """The replies are short, since Chromium's software GPU takes 0.4 seconds for a token."""
    page, filtered = visit(bundle("llama", target="webgpu", dtype="float32")), CHAT | {"max_tokens": 6}
    assert (page.shown["error"], page.shown["fallback"], page.shown["device"]) == ("", "", "WebGPU")
    page.call("gpuCalls")
    assert outcome(page.ask(PROMPT, **filtered)) == answer(llm, PROMPT, filtered)
    calls = page.call("gpuCalls")
    assert calls["createBindGroup"] < calls["dispatchWorkgroups"] / 3

    dense = page.ask("The sea", **UNFILTERED)
    assert outcome(dense) == answer(llm, "The sea", UNFILTERED) and dense["dense"] > 0
    check_what_the_page_does_not_use(page, llm)
    check_conversation(page, llm, 1)


def test_with_no_gpu_the_webgpu_graphs_run_on_threads_of_the_cpu(visit, bundle, llm):
    machine = (
        "delete WorkerNavigator.prototype.gpu; Object.defineProperty(navigator, 'hardwareConcurrency', {value: 4});"
    )
    page = visit(bundle("llama", target="webgpu", dtype="float32"), before_worker=machine, headers=ISOLATING)
    dense = page.ask("The sea", **UNFILTERED)
    assert (dense["device"], dense["fallback"]) == ("WebAssembly", "It runs on the CPU: this browser offers no GPU.")
    assert outcome(dense) == answer(llm, "The sea", UNFILTERED) and dense["dense"] > 0
    assert page.call("countWorkers") == 2  # the model's, and a second thread's


def test_a_runtime_that_fails_the_self_test_is_an_error(visit, bundle, tmp_path):
    shown = visit(with_other_self_test(bundle("llama"), tmp_path / "bundle")).shown
    assert shown["error"].startswith("onnxruntime-web on WebAssembly samples wrongly")
