import runpy
import subprocess
import sys
from pathlib import Path

import torch

from qsample import LLM, LogitsSampler, SamplingParams

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *arguments):
    return subprocess.check_output([sys.executable, EXAMPLES / name, *arguments]).decode()


def test_generate(bundle, llm):
    (expected,) = llm.generate("Once upon a time", SamplingParams(top_p=0.9, seed=7, max_tokens=16))
    assert repr(expected.text) in run("generate.py", bundle("llama"))


def test_own_model_draws_what_the_sampler_alone_draws_from_the_eager_decoder(tmp_path, capsys, sampler_bundle):
    example = runpy.run_path(str(EXAMPLES / "own_model.py"))
    example["main"](tmp_path / "out")
    assert len(capsys.readouterr().out.split()) == 16
    torch.manual_seed(0)
    decoder = example["Decoder"]().requires_grad_(False)

    params = SamplingParams(temperature=0.05, seed=3, frequency_penalty=0.05, repetition_penalty=1.05, max_tokens=50)
    sampler, ids = LogitsSampler(sampler_bundle(256), slots=1), [5, 9, 2]
    sampler.admit(0, params, prompt_ids=ids)
    for _ in range(50):
        ids = [*ids, int(sampler.step(decoder(torch.tensor([ids]))[:, -1].numpy())[0])]
    llm = LLM(tmp_path / "out", slots=2)
    for _ in range(2):  # the second time, the slots hold the prompts already
        assert list(llm.generate([[7], ids[:3]], params)[1].token_ids) == ids[3:]
