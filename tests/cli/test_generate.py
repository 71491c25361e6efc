import json
import os
import subprocess
import sys
from dataclasses import asdict, fields

import pytest
from click.testing import CliRunner

from qsample import Completion, SamplingParams
from qsample.cli import main
from qsample.params import NAMES


@pytest.fixture
def generate(bundle):
    def run(*arguments, **options):
        command = ["generate", "--model", bundle("llama"), "--max-tokens", 6, "--seed", 1, *arguments]
        return CliRunner().invoke(main, list(map(str, command)), catch_exceptions=False, **options)

    return run


def objects(result):
    assert result.exit_code == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


PARAMS = SamplingParams(seed=1, max_tokens=6)


def test_every_parameter_has_a_flag_of_its_name():
    flags = {flag for option in main.commands["generate"].params for flag in option.opts}
    assert {f"--{name.replace('_', '-')}" for name in NAMES} <= flags


def test_a_prompt_is_streamed_raw_or_through_the_template(generate, llm):
    assert generate("--prompt", "Hi").stdout_bytes.decode() == llm.generate("Hi", PARAMS)[0].text + "\n"
    (chat,) = objects(generate("--prompt", "Hi", "--chat", "--json"))
    assert chat == asdict(llm.chat([{"role": "user", "content": "Hi"}], PARAMS)[0])
    assert list(chat) == [field.name for field in fields(Completion)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\n \r\n\r\n"])
def test_how_a_file_was_saved_changes_nothing(generate, llm, tmp_path, encoding, ending):
    prompts = ["Héllo", " {not json}", "one\u2028line"]
    (tmp_path / "in.txt").write_bytes((ending + ending.join(prompts)).encode(encoding))
    assert objects(generate("--input", tmp_path / "in.txt", "--json")) == list(
        map(asdict, llm.generate(prompts, PARAMS))
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\xef\xbb\xbfa\r\n\r\n\xe9!", "line 3: not valid UTF-8"),
        ("a\rb\r\ud800c".encode("utf-16", "surrogatepass"), "line 3: not valid UTF-16"),
        (b"one\ntwo\0", "line 2: a NUL character"),
        ("Да\nHi".encode("utf-16-le"), "line 2: a NUL character"),  # no mark, and no Latin letter first
    ],
    ids=["utf-8-sig", "utf-16", "binary", "unmarked"],
)
def test_bytes_that_cannot_be_read_as_text_are_refused_by_line(generate, tmp_path, data, message):
    (tmp_path / "in.txt").write_bytes(data)
    result = generate("--input", tmp_path / "in.txt", "--json")
    assert (result.exit_code, result.stdout) == (1, "")
    assert f"in.txt, {message}" in result.stderr


def test_json_lines_carry_their_own_parameters_and_keep_their_order(generate, llm):
    messages = [{"role": "user", "content": "Hi"}]
    lines = [
        {"prompt": "a", "max_tokens": 30.0, "seed": 9},
        {"prompt": [5, 6], "n": 2},
        {"messages": messages, "seed": None},
    ]
    expected = llm.generate(
        ["a", [5, 6], llm.chat_prompt(messages)],
        [SamplingParams(max_tokens=30, seed=9), SamplingParams(max_tokens=6, seed=1, n=2), PARAMS],
    )
    result = generate("--input", "-", "--json", input="\n".join(map(json.dumps, lines)))
    assert objects(result) == list(map(asdict, expected))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "a", "top_p": 2}', "top_p must be between 0 and 1, got 2"),
        (b'{"prompt": "a", "temperature": NaN}', "temperature must be finite"),
        (b'{"prompt": "a", "temprature": 1}', "did you mean 'temperature'"),
        (b'{"prompt": "a", "prompt": "b"}', "'prompt' is given twice"),
        (b'{"prompt": [9999]}', "outside the vocabulary"),
        (b'{"prompt": "%s"}' % (b"a" * 700), "700 tokens"),
        (b'{"messages": [{"role": "user"}]}', "messages[0].content"),
        (b'{"seed": 1}', "no column named prompt"),
        (b'{"prompt": "a", "messages": []}', "exactly one of"),
        (b"1", "a prompt must be"),
        (b'{"prompt": "caf\xe9"}', "not valid UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_named_before_work_starts(generate, tmp_path, line, message):
    (tmp_path / "in.jsonl").write_bytes(b'{"prompt": "fine"}\n\n' + line)
    result = generate("--input", tmp_path / "in.jsonl", "--json")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "in.jsonl, line 3: " in result.stderr
    assert message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "exactly one of --prompt and --input"),
        (["--prompt", "a", "--temperature", "nan"], "temperature must be finite"),
        (["--prompt", "a", "--logit-bias", "5"], "ID=BIAS"),
        (["--prompt", "a", "--slots", "0"], "slots must be between"),
        (["--input", "missing.txt"], "cannot read missing.txt"),
    ],
)
def test_bad_arguments_get_one_message(generate, arguments, message):
    result = generate(*arguments)
    assert result.exit_code != 0
    assert message in result.stderr.splitlines()[-1]


def test_a_failed_request_is_reported_and_the_others_are_printed(bundle):
    command = ["generate", "--model", str(bundle("scripted")), "--input", "-", "--json"]
    result = CliRunner().invoke(main, command, input='{"prompt": "A"}\n{"prompt": "C"}')
    assert [json.loads(line)["finish_reason"] for line in result.stdout.splitlines()] == ["stop", "error"]
    assert result.exit_code == 1
    assert "line 2: the logits hold NaN" in result.stderr


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("in.csv", "id,prompt,seed\n1,Hi,1", "column 'prompt'"),
        ("-", '[\n {"text": "Hi"}\n]', "key 'text'"),
        ("in", '{"id": 7, "text": "Hi"}', "ignored: id"),
    ],
)
def test_it_reads_what_dataset_reads_and_says_what_it_took(generate, llm, tmp_path, name, content, said):
    (tmp_path / name).write_text(content)
    result = generate("--input", name if name == "-" else tmp_path / name, "--json", input=content)
    assert objects(result) == [asdict(llm.generate("Hi", PARAMS)[0])]
    assert said in result.stderr


def test_a_huge_line_is_refused_before_the_model_is_looked_for():
    result = CliRunner().invoke(main, ["generate", "--model", "./none", "--input", "-"], input=b"a" * 100_000_000)
    assert "line 1: a prompt may have 16777216 characters" in result.stderr


def test_output_that_the_terminal_cannot_show_is_escaped(bundle):
    command = ["generate", "--model", str(bundle("llama")), "--prompt", "a", "--regex", "é東"]
    assert CliRunner(charset="cp1252").invoke(main, command).stdout_bytes == b"\xe9\\u6771\n"


def test_the_hubs_progress_bars_are_off_when_standard_error_is_not_a_terminal(monkeypatch):
    name, seen = "HF_HUB_DISABLE_PROGRESS_BARS", []
    monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(main.commands["push"], "callback", lambda **_: seen.append(os.environ.get(name)))
    CliRunner().invoke(main, ["push", "--model", "any", "any/repo"], catch_exceptions=False)
    assert seen == ["1"] and name not in os.environ


def test_help_imports_nothing_heavy():
    script = "import sys, qsample.cli; print({'numpy', 'torch', 'onnxruntime'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
