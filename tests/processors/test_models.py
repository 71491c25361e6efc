"""Processors behind a model: through speculation, prefix reuse, the command line and a checkpoint's defaults."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
import transformers
from click.testing import CliRunner

from qsample import LLM, LogitsSampler, QsampleError, SamplingParams, export
from qsample.cli import main
from tests.checkpoints import NUM_VALID
from tests.processors import cases
from tests.runtime.test_speculation import drafting
from tests.server.process import NAME, official_client, serving

# A tiny model's logits are flat, so a few ids get a bias, and runs of them recur.
FEW = {"logit_bias": dict.fromkeys(range(68, 72), 7.0), "max_tokens": 24, "ignore_eos": True}
SHARED = np.resize([68, 69, 70, 68, 71, 69, 70], 40).tolist()


def requests(kinds):
    kinds = [*kinds, {"dry_multiplier": 3, "dry_allowed_length": 1, "dry_sequence_breakers": [[68, 69], [70, 70]]}]
    prompts = [[*SHARED, *range(68, 68 + number % 4)] for number in range(len(kinds))]
    return prompts, [SamplingParams(seed=seed, **kind | FEW) for seed, kind in enumerate(kinds)]


def ids(llm, prompts, params):
    done = llm.generate(prompts, params)
    assert {each.finish_reason for each in done} == {"length"}
    return [each.token_ids for each in done]


@pytest.fixture(scope="module")
def expected(checkpoint):
    """From transformers' logits, the user's modules in plain torch, and the sampler alone."""

    def generate(sampler, prompt, params):
        sampler.admit(0, replace(params, extra=None), prompt)
        sequence = list(prompt)
        for _ in range(params.max_tokens):
            with torch.no_grad():
                row = model(torch.tensor([sequence])).logits[0, -1].numpy()
            row = cases.eagerly(row, sequence, params.extra or {})[:NUM_VALID]
            sequence += sampler.step(row[None]).tolist()
        return sequence[len(prompt) :]

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("llama"))
    return generate


@pytest.mark.parametrize("backend", ["native", "onnxruntime"])
def test_speculation_and_reuse_change_no_token(model_with_everything, sampler_bundle, expected, backend):
    prompts, params = requests(cases.mixed())
    alone = ids(LLM(model_with_everything, backend=backend, slots=1, prefix_cache=False), prompts, params)
    sampler = LogitsSampler(sampler_bundle(NUM_VALID, target="onnxruntime"))
    for number in (0, 2, -1):
        assert alone[number] == expected(sampler, prompts[number], params[number])

    llm = drafting(LLM(model_with_everything, backend=backend, slots=5, speculate=model_with_everything))
    done = llm.generate(prompts, params)
    assert [each.token_ids for each in done] == alone
    assert sum(each.accepted for each in done) > 50
    llm = drafting(LLM(model_with_everything, backend=backend, slots=5, speculate="lookup"))
    done = llm.generate(prompts, params)
    assert [each.token_ids for each in done] == alone
    assert 0 < sum(each.accepted for each in done) < sum(each.drafted for each in done)
    assert ids(llm, prompts, params) == alone


def test_any_program_has_the_built_in_ones(llm, model_with_everything):
    prompts, params = requests(cases.KINDS.values())
    assert ids(llm, prompts, params) == ids(LLM(model_with_everything, backend="onnxruntime"), prompts, params)
    with pytest.raises(QsampleError, match="extra has 'sigma', which is not a setting of this bundle"):
        llm.generate("Hi", SamplingParams(extra={"sigma": 1}))


def test_beam_search_would_ignore_a_processor_and_is_refused(model_with_everything):
    with pytest.raises(QsampleError, match="num_beams cannot be combined with this bundle's processors"):
        LLM(model_with_everything).generate("Hi", SamplingParams(num_beams=2))


def test_the_guide_leads_to_a_running_bundle(checkpoint, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/guide/processors.md").read_text(encoding="utf-8")
    module, commands = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:2]
    monkeypatch.chdir(tmp_path)
    Path("no_echo.py").write_text(module)
    lines = commands.replace("--model smollm2", f"--model {checkpoint('llama')}").splitlines()
    results = [CliRunner().invoke(main, shlex.split(line)[1:]) for line in lines]
    assert [each.exit_code for each in results] == [0, 0, 0]
    content = b"".join(path.read_bytes() for path in Path("smol-no-echo").iterdir())
    assert tmp_path.name.encode() not in content and b"is_recent" not in content
    params = SamplingParams(temperature=0, max_tokens=12, logit_bias={68: 5}, extra={"echo_penalty": 10})
    (tokens,) = ids(LLM("smol-no-echo"), "Hi", params)
    assert np.diff(np.flatnonzero(np.equal(tokens, 68))).tolist() == [5, 5]  # as soon as it has left the window


def test_text_breaks_a_repeat(llm):
    def after(prompt, **more):
        params = SamplingParams(temperature=0, max_tokens=1, logit_bias=bias, dry_multiplier=1e3, **more)
        return llm.generate(prompt, params)[0].text

    tokenizer = llm._runner.preparation.tokenizer
    bias = {tokenizer.encode("Z")[-1]: 100.0}
    assert after("Q:JZ Q:J") == "Z" and after("QXJZ QXJ") != "Z"  # a colon is one of the usual breakers
    assert after("Q:JZ Q:J", dry_sequence_breakers=[]) != "Z"
    assert after("QXJZ QXJ", dry_sequence_breakers=["QX"]) == "Z"
    assert after("QXJZ QXJ", dry_sequence_breakers=["VX"]) != "Z"


def test_the_command_line_gives_settings(model_with_everything):
    flags = ["--seed", "1", "--max-tokens", "9", "--extra", "watermark_bias=5", "--typical-p", "0.5", "--json"]
    result = CliRunner().invoke(main, ["generate", "--model", str(model_with_everything), "--prompt", "Hi", *flags])
    llm, params = LLM(model_with_everything), SamplingParams(seed=1, max_tokens=9, typical_p=0.5)
    marked, plain = llm.generate(["Hi"] * 2, [replace(params, extra={"watermark_bias": 5}), params])
    assert json.loads(result.stdout)["token_ids"] == marked.token_ids != plain.token_ids


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's word for /completions
def test_the_server_takes_settings_and_refuses_unknown_ones(model_with_everything):
    fields = {"seed": 1, "max_tokens": 9, "extra": {"echo_penalty": 3}, "dry_multiplier": 0.8, "xtc_probability": 0.5}
    (expected,) = LLM(model_with_everything).generate("Hi", SamplingParams(**fields))
    with serving(model_with_everything, "--threads", 1) as server, official_client(server) as client:
        assert client.completions.create(model=NAME, prompt="Hi", extra_body=fields).choices[0].text == expected.text
        with pytest.raises(openai.BadRequestError, match="Its settings are watermark_bias, echo_penalty") as caught:
            client.completions.create(model=NAME, prompt="Hi", extra_body={"extra": {"echo": 3}})
        assert caught.value.param == "extra"


def test_a_checkpoints_defaults_apply_on_every_target(checkpoint, llm, tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "checkpoint")
    stated = {"do_sample": True, "typical_p": 0.3}
    (folder / "generation_config.json").write_text(json.dumps(stated))
    own = LLM(export(folder, tmp_path / "bundle", target="portable"))
    params = SamplingParams(seed=0, max_tokens=12, ignore_eos=True, temperature=1, top_k=0, top_p=1)
    params = replace(params, repetition_penalty=1)
    assert ids(own, "Hi", params) == ids(llm, "Hi", replace(params, typical_p=0.3)) != ids(llm, "Hi", params)
    assert ids(own, "Hi", replace(params, typical_p=1)) == ids(llm, "Hi", params)


def test_no_processor_of_ones_own_is_exported_into_the_cache(checkpoint):
    flags = ["--model", str(checkpoint("llama")), "--prompt", "Hi", "--processor", cases.WATERMARK]
    assert (
        "run `qsample export --processor FILE.py:NAME` first" in CliRunner().invoke(main, ["generate", *flags]).output
    )
