"""`qsample chat`, through a real terminal."""

import os
import re
import sys

import pexpect
import pyarrow.parquet
from click.testing import CliRunner

from qsample import SamplingParams
from qsample.cli import main
from tests.server.process import DEADLINE

PACE = r"(\d+) tokens?, [\d.]+ tokens/s, first after [\d.]+ s"
LETTERS = {"regex": "[a-z]{12}", "seed": 0}


def user(text):
    return {"role": "user", "content": text}


def terminal(folder, *flags):
    command = ["-m", "qsample", "chat", "--model", str(folder), "--threads", "1", *flags]
    child = pexpect.spawn(
        sys.executable, command, timeout=DEADLINE, encoding="utf-8", env=os.environ | {"TERM": "xterm"}
    )
    child.expect("> ")
    return child


def test_lines_are_edited_turns_are_kept_and_the_oldest_make_way(bundle, llm):
    child, messages = terminal(bundle("llama"), "--regex", LETTERS["regex"], "--seed", "0", "--system", "Be"), []
    system = {"role": "system", "content": "Be"}

    def say(keys, text, notice=None):
        messages.append(user(text))
        child.sendline(keys)
        if notice:
            child.expect(notice)
        (expected,) = llm.chat([system, *messages], SamplingParams(**LETTERS))
        messages.append({"role": "assistant", "content": expected.text})
        child.expect(expected.text + r"\r\n.*" + PACE + r"(, \d+ of \d+ prompt tokens reused)?")
        reused = child.match[2]
        child.expect("> ")
        return reused

    assert not say("ello\x01H\x05!x\x7f", "Hello!")  # to the start, to the end, and a backspace
    assert say("\x1b[A again", "Hello! again")  # the line before
    say("two\\\nlines", "two\nlines")
    say("a" * 200, "a" * 200)
    del messages[:4]
    say("b" * 140, "b" * 140, notice="dropping the 2 oldest turns")

    child.sendline("c" * 700)
    child.expect("Error: the prompt has .* context of 640")
    child.expect("> ")
    child.sendline("/clear")
    child.expect("> ")
    messages.clear()
    say("Hi", "Hi")
    child.sendeof()
    child.expect(pexpect.EOF)
    assert child.wait() == 0


def test_ctrl_c_stops_the_reply_and_not_the_chat(smollm2):
    child = terminal(smollm2, "--ignore-eos", "--temperature", "0")
    child.sendline("What is the capital of France?")
    child.expect("Paris")
    child.sendintr()
    child.expect(PACE)
    assert int(child.match[1]) < 2000
    child.expect("> ")
    child.sendline("/exit")
    child.expect(pexpect.EOF)
    assert "Traceback" not in child.before and child.wait() == 0


def test_piped_input_gives_only_the_replies(bundle):
    result = CliRunner().invoke(main, ["chat", "--model", str(bundle("llama")), "--choices", "yes"], input="a\n\nb")
    assert (result.exit_code, result.stdout) == (0, "yes\nyes\n")


def test_generate_reports_its_pace_and_a_full_context(bundle):
    def errors(*flags):
        return CliRunner().invoke(main, ["generate", "--model", str(bundle("llama")), "--ignore-eos", *flags]).stderr

    assert re.fullmatch(PACE + "\n", errors("--prompt", "a", "--max-tokens", "5"))[1] == "5"
    assert "The context of 640 tokens ended the output" in errors("--prompt", "a" * 630)
    assert "ended 2 of the 2 outputs" in errors("--prompt", "a" * 630, "-n", "2")
    assert "expected a JSON object" in errors("--prompt", "a", "--chat-template-kwargs", "[]")


def test_a_template_from_a_file_shapes_the_prompt_of_each_command(bundle, llm, tmp_path):
    (tmp_path / "own.jinja").write_text("{{ bos_token }}Q: {{ messages[-1].content }} A:")
    (tmp_path / "prompts.txt").write_text("Hi")
    common = ["--model", str(bundle("llama")), "--chat-template", str(tmp_path / "own.jinja"), "--temperature", "0"]
    common += ["--regex", LETTERS["regex"]]
    (expected,) = llm.generate(
        llm._runner.preparation.tokenizer.encode_plain("<bos>Q: Hi A:"),
        SamplingParams(temperature=0, regex=LETTERS["regex"]),
    )
    assert expected.text != llm.chat([user("Hi")], SamplingParams(temperature=0, regex=LETTERS["regex"]))[0].text
    for command in (["chat"], ["generate", "--chat", "--prompt", "Hi"]):
        assert CliRunner().invoke(main, command + common, input="Hi\n").stdout.strip() == expected.text
    flags = ["--chat", "--input", str(tmp_path / "prompts.txt"), "-o", str(tmp_path / "rows")]
    assert CliRunner().invoke(main, ["dataset", *flags, *common]).exit_code == 0
    (shard,) = (tmp_path / "rows").rglob("*.parquet")
    assert pyarrow.parquet.read_table(shard)["text"].to_pylist() == [expected.text]


def test_a_datasets_row_keeps_its_reasoning_within_the_budget(bundle, tmp_path):
    (tmp_path / "own.jinja").write_text("{{ messages[-1].content }}<think>")
    (tmp_path / "prompts.txt").write_text("Hi")
    flags = ["--model", bundle("llama"), "--chat", "--chat-template", tmp_path / "own.jinja", "-o", tmp_path / "rows"]
    flags += ["--input", tmp_path / "prompts.txt", "--thinking-token-budget", 0, "--max-tokens", 8]
    assert CliRunner().invoke(main, ["dataset", *map(str, flags)]).exit_code == 0
    (shard,) = (tmp_path / "rows").rglob("*.parquet")
    assert pyarrow.parquet.read_table(shard)["text"].to_pylist() == ["</think>"]
