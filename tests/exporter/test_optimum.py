"""Optimum's own export, attached. Optimum needs an older transformers, so it is installed in a folder of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from click.testing import CliRunner

from qsample.cli import main

MODEL, PROMPT = "distilbert/distilgpt2", "The quick brown fox"
TASK = "text-generation-with-past"  # what Optimum chooses when it can ask the Hub


@pytest.mark.system
def test_distilgpt2_gives_its_greedy_text(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    command = [sys.executable, "-m", "optimum.exporters.onnx", "--model", MODEL, "--task", TASK, tmp_path / "theirs"]
    environment = {"PYTHONPATH": str(Path(os.environ["TOX_ENV_DIR"]) / "optimum")}
    environment["HF_HUB_OFFLINE"] = "1"  # the files have just been fetched, and it would ask the Hub about each again
    subprocess.run(command, env=os.environ | environment, check=True)
    assert CliRunner().invoke(main, ["attach", str(tmp_path / "theirs"), "-o", str(tmp_path / "ours")]).exit_code == 0
    flags = ["--prompt", PROMPT, "--temperature", "0", "--max-tokens", "40"]
    result = CliRunner().invoke(main, ["generate", "--model", str(tmp_path / "ours"), *flags])

    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    expected = model.generate(ids, do_sample=False, max_new_tokens=40)
    assert result.stdout == tokenizer.decode(expected[0, ids.shape[1] :]) + "\n"
