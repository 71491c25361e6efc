"""A bundle's program: what it covers, the choices that are made when it opens, and what becomes of a bad one."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from qsample import LLM, QsampleError, SamplingParams, export
from qsample.backends import Setup
from qsample.bundle import Bundle, write_manifest
from qsample.bundle.program import PROGRAM
from qsample.cli import main
from qsample.exporter import cache_type
from qsample.exporter.targets.native.program.frequencies import frequencies_of
from qsample.options import CACHE_TYPES
from qsample.runtime.batch import Batch
from qsample.runtime.engine import Engine
from tests import checkpoints
from tests.checkpoints import FAMILIES, HYBRIDS, LONG_MODELS
from tests.native.test_chains import PROMPTS, SEEDED
from tests.native.test_pages import ids
from tests.native.test_steps import each_way  # noqa: F401 (a fixture)

SCORED = SamplingParams(seed=0, max_tokens=1, prompt_logprobs=0)
STORED = Path(__file__).parents[1] / "stored"


def scores(llm, prompt):
    return np.array(llm.generate(prompt, SCORED)[0].prompt_logprobs[1:])


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_one_program_with_the_native_graphs_bits(bundle, family):
    opened, params = Bundle(bundle(family)), [replace(each, prompt_logprobs=1) for each in SEEDED]
    assert (opened.manifest.unfused, opened.manifest.program.is_unbounded) == (None, True)
    llm = LLM(opened.path, slots=3)
    expected = llm.generate(PROMPTS, params)
    opened.manifest = replace(opened.manifest, program=None)
    llm._runner.worker.engine = engine = Engine("native", opened, Setup(3))
    assert "step" in engine.batch.backend.sessions
    assert llm.generate(PROMPTS, params) == expected


@pytest.mark.parametrize("kv_cache", CACHE_TYPES)
@pytest.mark.parametrize("family", ["gemma4", "mixtral", *HYBRIDS])
def test_a_model_has_the_same_bits_on_every_instruction_set(bundle, each_way, family, kv_cache):  # noqa: F811
    def run(threads):
        llm = LLM(bundle(family), backend="native", slots=threads, threads=threads, kv_cache=kv_cache)
        return [np.array([list(top.items()) for top in done.top_logprobs]) for done in llm.generate(PROMPTS, SEEDED)]

    results = each_way(run)
    assert [way for way, found in results.items() if found != results["plain", 1]] == []


@pytest.mark.parametrize("name", LONG_MODELS)
def test_a_bundle_opens_with_a_longer_context_than_it_was_exported_for(bundle, name):
    folder, prompt = bundle(name, max_context=7), ids(0, 1500)  # shorter than Llama 4's chunks and periods
    assert len(LLM(folder).generate([5], SamplingParams(ignore_eos=True))[0].token_ids) == 6
    with torch.no_grad():
        logprobs = checkpoints.tiny_model(name)(torch.tensor([prompt])).logits[0].log_softmax(-1)
    expected = logprobs[range(1499), prompt[1:]].numpy()
    np.testing.assert_allclose(scores(LLM(folder, max_context=2048), prompt), expected, atol=1e-4)
    with pytest.raises(QsampleError, match="max_context must be at most 2048 for this bundle, got 2049"):
        LLM(folder, max_context=2049)
    with pytest.raises(QsampleError, match=r"at most 7 for this bundle, got 8\. Export it again"):
        LLM(folder, backend="onnxruntime", max_context=8)


@pytest.mark.parametrize("backend", ["native", "onnxruntime"])
def test_any_bundle_opens_with_a_shorter_context(bundle, backend):
    for folder in (bundle("llama"), STORED / "format-3"):
        command = f"generate --model {folder} --backend {backend} --max-context 12 --prompt abc --ignore-eos --json"
        assert len(json.loads(CliRunner().invoke(main, command, catch_exceptions=False).stdout)["token_ids"]) == 9


def test_a_checkpoint_is_exported_once_for_every_context(checkpoint):
    opened = [LLM(checkpoint("llama"), max_context=context)._runner for context in (None, 100, 640)]
    assert [runner.manifest.max_context for runner in opened] == [640, 100, 640]
    assert len({runner.bundle.path for runner in opened}) == 1


@pytest.mark.parametrize(("kv_cache", "least", "most"), [("float16", 1e-5, 2e-3), ("int8", 1e-3, 5e-2)])
@pytest.mark.parametrize("name", ["llama", "llama-dynamic-rope"])  # the second's heads are not whole groups
def test_a_smaller_cache_only_rounds(bundle, name, kv_cache, least, most):
    prompt = ids(0, 400 if name == "llama" else 60)
    errors = scores(LLM(bundle(name), kv_cache=kv_cache), prompt) - scores(LLM(bundle(name)), prompt)
    assert least < np.sqrt(np.mean(errors**2)) < most


def test_a_value_too_large_for_float16_fails_its_request_and_keeps_a_quantized_bundle_in_float32(tmp_path):
    model = checkpoints.tiny_model("llama")
    with torch.no_grad():
        model.model.layers[1].self_attn.v_proj.weight *= 2**16
        model.model.layers[1].self_attn.o_proj.weight /= 2**8
    model.save_pretrained(tmp_path / "loud")
    folder = export(tmp_path / "loud", tmp_path / "out", target="onnxruntime", quantize="int8")
    assert Bundle(folder).manifest.program.kv_cache == "float32"
    assert LLM(folder).generate([5, 6], SCORED)[0].error is None
    assert "NaN" in LLM(folder, kv_cache="float16").generate([5, 6], SCORED)[0].error


def test_only_a_quantized_bundle_defaults_to_float16_and_only_if_that_costs_little(bundle, tmp_path, monkeypatch):
    assert Bundle(bundle("llama")).manifest.program.kv_cache == "float32"
    quantized = Bundle(shutil.copytree(bundle("llama", quantize="int8"), tmp_path / "copy"))
    assert quantized.manifest.program.kv_cache == "float16"
    assert LLM(quantized.path).generate(PROMPTS, SEEDED) == LLM(quantized.path, kv_cache="float16").generate(
        PROMPTS, SEEDED
    )

    write_manifest(
        quantized.path, replace(quantized.manifest, program=replace(quantized.manifest.program, kv_cache="float32"))
    )
    monkeypatch.setattr(cache_type, "divergence", lambda _, name, __: {"float32": 0.004, "float16": 0.0051}[name])
    cache_type.choose_cache_type(Bundle(quantized.path), None)
    assert Bundle(quantized.path).manifest.program.kv_cache == "float32"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"kv_cache": "int4"}, "kv_cache must be"),
        ({"kv_cache_memory": 0}, "kv_cache_memory must be"),
        ({"max_context": 1}, "max_context must be"),
        ({"kv_cache": "int8", "backend": "onnxruntime"}, "kv_cache needs the native back end"),
        ({"kv_cache_memory": 9, "backend": "onnxruntime"}, "kv_cache_memory needs the native back end"),
    ],
)
def test_a_choice_that_cannot_be_had_is_refused(bundle, settings, reason):
    with pytest.raises(QsampleError, match=reason):
        LLM(bundle("llama"), **settings)


def test_a_layer_with_no_fused_form_still_runs_and_is_named(tmp_path):
    model = checkpoints.tiny_model("llama")
    model.config.hidden_act = "laplace"  # it needs an error function
    model.save_pretrained(tmp_path / "odd")
    model = checkpoints.loader(model.config).from_pretrained(tmp_path / "odd")
    folder = export(tmp_path / "odd", tmp_path / "out", target="onnxruntime")
    with pytest.warns(UserWarning, match=r"model\.layers\.0\..* has a \w+ with no fused form"):
        llm = LLM(folder, backend="native")
    with torch.no_grad():
        expected = model(torch.tensor([PROMPTS[4]])).logits[0].log_softmax(-1)[range(32), PROMPTS[4][1:]]
    np.testing.assert_allclose(scores(llm, PROMPTS[4]), expected, atol=1e-4)


def test_a_rotary_table_that_its_frequencies_do_not_give_back_is_not_extended():
    frequencies = np.float32([1, 0.01, 0])
    angles = np.arange(50, dtype=np.float32)[:, None] * frequencies
    cos, sin = 1.5 * np.cos(angles), 1.5 * np.sin(angles)
    found, scale = frequencies_of(cos, sin, [0.3, 1, float(frequencies[1])])
    assert (found.tolist(), scale) == (frequencies.tolist(), 1.5)
    assert frequencies_of(cos, sin, [1, 0.0100001]) is None


@pytest.fixture(scope="module")
def damageable(bundle, tmp_path_factory):
    """Copies of some bundles, each with its program as it was exported."""
    copies = [
        shutil.copytree(bundle(name), tmp_path_factory.mktemp(name) / "copy") for name in ("gemma4", "qwen3-next")
    ]
    return [(folder, (folder / PROGRAM).read_text()) for folder in copies]


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_program_answers_or_is_refused(damageable, data):
    folder, text = data.draw(st.sampled_from(damageable))
    program = json.loads(text)
    stored = [each["stored"] for each in program["inputs"] if "stored" in each]
    part = data.draw(st.sampled_from([*program["operations"], *stored[::5], program["sampler"]]))
    name = data.draw(st.sampled_from([*part, "parts", "out", "writer", "window"]))
    part[name] = data.draw(st.sampled_from([-1, 0, 1, 2, 3, 16, 60, 128, 4096, 2**31, 0.5, "pick", "top", [2, 2]]))
    (folder / PROGRAM).write_text(json.dumps(program))
    write_manifest(folder, Bundle(folder).manifest)
    try:
        tokens = Batch("native", Bundle(folder), Setup(2, 1)).run(range(2), [[5, 6, 7], [8]])["tokens"]
    except QsampleError:
        return
    assert -1 <= tokens.min() <= tokens.max() < checkpoints.VOCAB
