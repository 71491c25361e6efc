"""A checkpoint's generation settings are applied, harmless, or refused with a way forward."""

import json
import shutil
from dataclasses import asdict

import pytest
import torch
import transformers

import qsample
from qsample import LLM, QsampleError, SamplingParams, export
from qsample.exporter import assets, source
from qsample.params import with_defaults
from qsample.store import checkpoint as checkpoints
from qsample.store import recipe
from tests.checkpoints import NUM_VALID, VOCAB
from tests.exporter.test_checkpoints import edit
from tests.exporter.test_targets import edit_manifest

PROMPT = [5, 9, 30, 7]
GREEDY = {"do_sample": False, "max_new_tokens": 12}


@pytest.fixture
def copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama"), tmp_path / "checkpoint")


def generation_of(folder, own=None):
    found = checkpoints.find(folder, recipe=own)
    return assets.generation(found, source.load_config(found), source.load_tokenizer(found))


def bundle_of(folder, bundle, place):
    """The bundle that an export of `folder` would give, without the export."""
    shutil.copytree(bundle("llama"), place)
    edit_manifest(place, lambda manifest: manifest.update(generation=asdict(generation_of(folder))))
    return place


def from_transformers(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    unspelled = lambda _, scores: scores.index_fill(1, torch.arange(NUM_VALID, VOCAB), -torch.inf)  # noqa: E731
    return model.generate(torch.tensor([PROMPT]), logits_processor=[unspelled])[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize(
    "rule",
    [
        lambda plain: {"suppress_tokens": [plain[0], VOCAB + 5]},
        lambda plain: {"bad_words_ids": [plain[:2]]},
        lambda plain: {"sequence_bias": [[[plain[0]], -50.0]]},
        lambda plain: {"no_repeat_ngram_size": 1, "sequence_bias": [[[plain[1]], 50.0]]},
    ],
    ids=["suppress_tokens", "bad_words_ids", "sequence_bias", "no_repeat_ngram_size"],
)
def test_a_checkpoints_bans_apply_in_later_runs(copy, bundle, tmp_path, rule):
    edit(copy / "generation_config.json", **GREEDY)
    plain = from_transformers(copy)
    edit(copy / "generation_config.json", **rule(plain))
    expected, folder = from_transformers(copy), bundle_of(copy, bundle, tmp_path / "bundle")
    assert LLM(folder).generate(PROMPT)[0].token_ids == expected != plain

    model = qsample.AutoModelForCausalLM.from_pretrained(folder)
    assert model.generate([PROMPT]) == [PROMPT + expected]
    assert model.generate([PROMPT], **dict.fromkeys(rule(plain))) == [PROMPT + plain]


def test_an_export_carries_bans_and_stop_strings(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("scripted"), tmp_path / "checkpoint")
    edit(folder / "generation_config.json", bad_words_ids=[[4, 5]], stop_strings=["N"])
    llm = LLM(export(folder, tmp_path / "out", target="onnxruntime"))
    assert [done.text for done in llm.generate([[4], [7]], SamplingParams(max_tokens=3))] == ["zzz", "x E"]
    assert llm.generate([4], SamplingParams(max_tokens=1, bad_words=[]))[0].text == "five"


def test_beams_take_the_bans_and_a_document_no_rule_that_would_break_it():
    rules = {"suppress_tokens": [7], "no_repeat_ngram_size": 2, "stop": ["}"]}
    expected = SamplingParams(num_beams=2, suppress_tokens=[7], no_repeat_ngram_size=2)
    assert with_defaults(SamplingParams(num_beams=2), rules) == expected
    assert with_defaults(SamplingParams(regex="a+"), rules) == SamplingParams(regex="a+", suppress_tokens=[7])


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("generation_config.json", {"epsilon_cutoff": 0.01, "do_sample": True}),
        ("generation_config.json", {"begin_suppress_tokens": [7]}),
        ("generation_config.json", {"sequence_bias": [[[5, 6], -1.0]]}),
        ("generation_config.json", {"watermarking_config": {"bias": 2.0}}),
        ("tokenizer_config.json", {"split_special_tokens": True}),
    ],
    ids=lambda value: "" if isinstance(value, str) else next(iter(value)),
)
def test_a_setting_that_cannot_be_applied_is_refused_with_a_recipe_that_works(copy, tmp_path, file, settings):
    edit(copy / file, **settings)
    with pytest.raises(QsampleError, match=f"cannot apply {next(iter(settings))}") as refusal:
        export(copy, tmp_path / "out")
    (tmp_path / "mine.toml").write_text(str(refusal.value).partition("--recipe with ")[2].rstrip("."))
    assert generation_of(copy, recipe.read(tmp_path / "mine.toml")).defaults == {}


def test_settings_that_change_no_token_are_passed_over(copy):
    settings = {"max_length": 20, "num_beams": 4, "typical_p": 0.5, "min_length": 0, "suppress_tokens": []}
    (copy / "generation_config.json").write_text(json.dumps(settings))
    assert generation_of(copy).defaults == {}


@pytest.mark.parametrize("settings", [{"temperature": 0.7}, {"do_sample": True}], ids=str)
def test_a_bundle_samples_in_transformers_place_only_if_its_checkpoint_does(copy, bundle, tmp_path, settings):
    edit(copy / "generation_config.json", **settings)
    model = qsample.AutoModelForCausalLM.from_pretrained(bundle_of(copy, bundle, tmp_path / "bundle"))
    assert model.generation_config.do_sample == settings.get("do_sample", False)
