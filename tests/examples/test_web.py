"""The page, served on loopback and used in headless Chromium."""

import contextlib
import functools
import json
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from qsample import LLM, SamplingParams
from tests.examples.cases import CHAT, EXAMPLES, PROMPT, REQUESTS, TO_EOS, TO_NAN, node_package, program


@contextlib.contextmanager
def serve(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def browse(folder, *visits):
    """For each (bundle, requests), what the page shows once loaded and then after each request."""
    node_package("onnxruntime-web")
    for index, (bundle, _) in enumerate(visits):
        site = folder / str(index)
        site.mkdir()
        for name in ("index.html", "page.js", "model.js", "node_modules"):
            (site / name).symlink_to(EXAMPLES / "web" / name)
        (site / "bundle").symlink_to(bundle)
    with serve(folder) as origin:
        job = {
            "playwright": str(node_package("playwright-core")),
            "chromium": program("chromium"),
            "visits": [{"url": f"{origin}/{i}/", "requests": requests} for i, (_, requests) in enumerate(visits)],
        }
        command = [program("node"), Path(__file__).with_name("browser.mjs")]
        return json.loads(subprocess.check_output(command, input=json.dumps(job).encode(), timeout=300))


def request(prompt, settings=None, **actions):
    return {"fields": {"prompt": prompt} | {name: str(value) for name, value in (settings or {}).items()}, **actions}


def answer(llm, prompt, settings):
    (done,) = llm.generate(prompt, SamplingParams(**settings))
    return {"error": "", "ids": done.token_ids, "text": done.text}


def outcome(shown):
    return {key: shown[key] for key in ("error", "ids", "text")}


def test_streams_the_tokens_and_text_of_llm(bundle, llm, tmp_path):
    requests = [request(PROMPT, CHAT, stop=True), request(PROMPT, {"max_tokens": 8})]
    requests += [request(*each) for each in REQUESTS.values()]
    ((loaded, stopped, unseeded, *answers),) = browse(tmp_path, (bundle("llama"), requests))

    assert (loaded["error"], loaded["status"]) == ("", "Ready")
    assert outcome(stopped) == answer(llm, PROMPT, CHAT | {"max_tokens": 1})
    reported = int(unseeded["status"].rpartition("seed ")[2])
    assert outcome(unseeded) == answer(llm, PROMPT, {"seed": reported, "max_tokens": 8})
    for name, shown in zip(REQUESTS, answers, strict=True):
        assert outcome(shown) == answer(llm, *REQUESTS[name]), name
        assert all(shown["text"].startswith(text) for text in shown["streamed"]), name
    assert len(set(answers[list(REQUESTS).index("chat")]["streamed"])) > 2


def test_errors_show_on_the_page_and_the_next_request_runs(bundle, tmp_path):
    scripted = bundle("scripted")
    visits = (tmp_path / "absent", []), (scripted, [request(TO_NAN), request("<pad>" * 64), request(TO_EOS)])
    (absent,), (_, nan, too_long, recovered) = browse(tmp_path, *visits)

    assert absent["error"] == "cannot load bundle/qsample.json: HTTP 404"
    assert nan["error"] == "no token could be drawn: status 2"
    assert too_long["error"] == "the prompt must have 1 to 63 tokens, got 64"
    assert outcome(recovered) == answer(LLM(scripted, slots=1), TO_EOS, {})
