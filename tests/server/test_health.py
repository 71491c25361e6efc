"""Only a token shows that a back end works again."""

from tests.runtime.test_isolation import raising
from tests.server.process import NAME
from tests.server.test_cases import TEXT, in_process


def test_a_request_that_runs_nothing_does_not_clear_a_failure(bundle, monkeypatch):
    runner, http = in_process(bundle("llama"))
    monkeypatch.setattr(runner.worker.engine.batch, "run", raising(RuntimeError("gone")))
    for max_tokens, status in [(1, 500), (0, 200)]:
        assert http.post(TEXT, json={"model": NAME, "prompt": "a", "max_tokens": max_tokens}).status_code == status
        assert http.get("/health").status_code == 503
