import subprocess
import sys
from pathlib import Path

from qsample import SamplingParams

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *arguments):
    return subprocess.check_output([sys.executable, EXAMPLES / name, *arguments]).decode()


def test_generate(bundle, llm):
    (expected,) = llm.generate("Once upon a time", SamplingParams(top_p=0.9, seed=7, max_tokens=16))
    assert repr(expected.text) in run("generate.py", bundle("llama"))


def test_own_model():
    greedy = [int(line.split()[0]) for line in run("own_model.py").splitlines()]
    assert len(set(greedy)) == 8
