"""`--adapter` loads adapters, and none is ever left unused in silence."""

import json

import pytest
from click.testing import CliRunner
from fastapi.testclient import TestClient

from qsample import LLM, SamplingParams
from qsample.cli import main
from qsample.server import listener

GREEDY = ["--temperature", 0, "--max-tokens", 6]


@pytest.fixture
def run(bundle):
    def invoke(command, *arguments, **options):
        words = [command, "--model", bundle("llama"), *arguments]
        return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False, **options)

    return invoke


@pytest.fixture(scope="module")
def adapted(bundle, adapters):
    return LLM(bundle("llama"), adapters=adapters, prefix_cache=False)


def greedy(name):
    return SamplingParams(adapter=name, temperature=0, max_tokens=6)


def records(tmp_path, *names):
    (path := tmp_path / "prompts.csv").write_text("prompt,adapter\n" + "".join(f"Hi,{name}\n" for name in names))
    return path


@pytest.mark.parametrize("name", ["", "sql="])
def test_one_adapter_is_for_every_prompt(run, adapters, adapted, name):
    flags = ["--adapter", f"{name}{adapters['all']}", *GREEDY]
    expected, of_the_base = adapted.generate(["Hi"] * 2, [greedy("all"), greedy(None)])
    assert json.loads(run("generate", "--prompt", "Hi", "--json", *flags).stdout)["token_ids"] == expected.token_ids
    assert expected.token_ids != of_the_base.token_ids
    (reply,) = adapted.chat([{"role": "user", "content": "Hi"}], greedy("all"))
    assert run("chat", *flags, input="Hi\n").stdout_bytes.decode() == reply.text + "\n"


def test_a_column_chooses_among_several(run, adapters, adapted, tmp_path):
    flags = [f"--adapter={name}={adapters[name]}" for name in ("all", "qv")]
    result = run("generate", "--input", records(tmp_path, "qv", "", "all"), "--json", *flags, *GREEDY)
    expected = adapted.generate(["Hi"] * 3, [greedy(name) for name in ("qv", None, "all")])
    assert [json.loads(line)["token_ids"] for line in result.stdout.splitlines()] == [
        each.token_ids for each in expected
    ]


def test_serve_loads_them(run, adapters, monkeypatch):
    listed = []

    def ask(app, *_, **__):
        listed.extend(TestClient(app, "http://localhost").get("/v1/models").json()["data"])

    monkeypatch.setattr(listener, "run", ask)
    assert run("serve", "--port", 0, "--served-name", "tiny", "--adapter", f"sql={adapters['qv']}").exit_code == 0
    assert [each["id"] for each in listed] == ["tiny", "sql"]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["generate", "--prompt", "Hi", "--adapter", "a=b", "--adapter", "c=d"], "give one --adapter"),
        (["chat", "--adapter", "a=b", "--adapter", "c=d"], "give one --adapter"),
        (["serve", "--adapter", "a=b", "--adapter", "a=d"], "two adapters are called 'a'"),
        (["serve", "--adapter", "a="], "expected NAME=PATH"),
        (["serve", "--served-name", "a", "--adapter", "a=b"], "the model itself is called 'a'"),
        (["generate", "--input", "FILE"], "has no adapter 'sql'"),
        (["dataset", "--input", "FILE", "-o", "FOLDER"], "a dataset does not take adapter"),
    ],
)
def test_what_is_unclear_is_refused(run, tmp_path, arguments, reason):
    places = {"FILE": records(tmp_path, "sql"), "FOLDER": tmp_path / "dataset"}
    result = run(*(places.get(each, each) for each in arguments))
    assert result.exit_code and reason in result.stderr
