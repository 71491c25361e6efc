import json
import subprocess
import sys

import pytest

from qsample import LLM, SamplingParams
from tests.examples.cases import CHAT, EXAMPLES, PROMPT, REQUESTS, TO_EOS, TO_NAN, arguments

# None in sys.modules makes an import fail.
WITHOUT_QSAMPLE = """
import runpy, sys
sys.modules.update(qsample=None, torch=None, transformers=None)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def run(bundle, prompt, *settings):
    command = [sys.executable, "-c", WITHOUT_QSAMPLE, EXAMPLES / "embed_python" / "generate.py", bundle, prompt]
    return subprocess.run([*command, *settings], capture_output=True, text=True, timeout=120)


def check(llm, bundle, prompt, settings, *extra):
    (expected,) = llm.generate(prompt, SamplingParams(**settings))
    result = run(bundle, prompt, *arguments(settings), *extra)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {"token_ids": expected.token_ids, "text": expected.text}
    return expected


@pytest.mark.parametrize("name", REQUESTS)
def test_gives_the_tokens_and_text_of_llm(bundle, llm, name):
    check(llm, bundle("llama"), *REQUESTS[name])


def test_the_onnxruntime_graph_takes_the_same_code(bundle, llm):
    check(llm, bundle("llama"), *REQUESTS["chat"], "graph=onnxruntime")


def test_smollm2(smollm2):
    check(LLM(smollm2, slots=1), smollm2, PROMPT, CHAT | {"max_tokens": 6})


def test_takes_the_checkpoints_defaults_and_stops_at_eos(bundle):
    scripted = bundle("scripted")
    assert check(LLM(scripted, slots=1), scripted, TO_EOS, {}).finish_reason == "stop"


@pytest.mark.parametrize(
    ("given", "message"),
    [([TO_NAN], "status 2"), ([""], "the prompt must have 1 to"), ([TO_EOS, "topp=1"], "no input topp")],
)
def test_errors(bundle, given, message):
    result = run(bundle("scripted"), *given)
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]
