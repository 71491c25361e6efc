import asyncio
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import GenerationConfig

from qsample import AutoModelForCausalLM, AutoTokenizer, QsampleError
from qsample.compat import settings
from tests.checkpoints import NUM_VALID, VOCAB
from tests.hub import stand_in_hub

PROMPTS = ["The capital of France", "Hi", "Hi"]
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def batch(tokenizer):
    return tokenizer(PROMPTS, padding=True, return_tensors="pt")


@pytest.fixture(scope="module")
def plain(theirs, batch):
    return theirs.generate(**batch, max_new_tokens=8)


def test_the_example_prints_what_it_does_with_transformers(source, monkeypatch, capsys):
    script, printed = (ROOT / "examples/from_transformers.py").read_text(), []
    monkeypatch.setattr(sys, "argv", ["script", source])
    for library in ("qsample", "transformers"):
        exec(script.replace("from qsample import", f"from {library} import"), {})
        printed.append(capsys.readouterr())
    assert printed[0].out == printed[1].out != ""
    assert "Exporting" not in printed[0].err


def cases(plain, tokenizer):
    """For each honoured field, keywords in which it makes a difference."""
    width = plain.shape[1] - 8
    first, second, third = plain[1, width : width + 3].tolist()
    stop = tokenizer.decode([next(i for i in plain[:, width:].flatten().tolist() if 4 <= i < 98)])
    greedy_again = {"do_sample": True, "temperature": 50.0}
    return {
        "max_new_tokens": {"max_new_tokens": None},
        "max_length": {"max_new_tokens": None, "max_length": width + 3},
        "eos_token_id": {"eos_token_id": [second, 5]},
        "pad_token_id": {"eos_token_id": second, "pad_token_id": 7},
        "min_new_tokens": {"eos_token_id": second, "min_new_tokens": 4},
        "min_length": {"eos_token_id": second, "min_length": width + 4},
        "stop_strings": {"stop_strings": [stop], "tokenizer": tokenizer},
        "sequence_bias": {"sequence_bias": [[[first], -20.0]]},
        "bad_words_ids": {"bad_words_ids": [[second, third]]},
        "suppress_tokens": {"suppress_tokens": [first, *range(NUM_VALID, VOCAB)]},
        "repetition_penalty": {"repetition_penalty": 3.0},
        "no_repeat_ngram_size": {"no_repeat_ngram_size": 1},
        "num_beams": {"num_beams": 3},
        "num_return_sequences": {"num_beams": 3, "num_return_sequences": 2, "eos_token_id": second},
        "length_penalty": {"num_beams": 3, "length_penalty": -2.0, "eos_token_id": second},
        "do_sample": {"do_sample": False, "temperature": 50.0},
        "temperature": {"do_sample": True, "temperature": 1e-5},
        "top_k": greedy_again | {"top_k": 1},
        "top_p": greedy_again | {"top_p": 1e-6},
        "typical_p": {"do_sample": True, "typical_p": 1e-6},  # which leaves the one most typical token
        "min_p": greedy_again | {"min_p": 1.0},
    }


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
@pytest.mark.parametrize("field", settings.FIELDS)
def test_each_field_is_honoured_or_refused_by_name(ours, theirs, tokenizer, batch, plain, field):
    base = {"max_new_tokens": 8}
    if field == "bos_token_id":
        assert torch.equal(ours.generate(bos_token_id=9, **base), theirs.generate(bos_token_id=9, **base))
    elif field == "return_dict_in_generate":
        assert torch.equal(ours.generate(**batch, **base, return_dict_in_generate=True).sequences, plain)
    elif field in settings.HONOURED:
        keywords = base | cases(plain, tokenizer)[field]
        assert ours.generate(**batch, **keywords).tolist() == theirs.generate(**batch, **keywords).tolist()
    elif field in settings.SPEED_ONLY:
        assert torch.equal(ours.generate(**batch, **base, **{field: 3}), plain)
    else:
        with pytest.raises(QsampleError, match=f"^{field} is not supported"):
            ours.generate(**batch, num_beams=2, **{field: 3})
    assert f"`{field}`" in (ROOT / "docs/guide/transformers.md").read_text()


def test_keywords_outrank_a_config_which_outranks_the_models(ours, batch, plain, monkeypatch):
    neutral = GenerationConfig(**GenerationConfig._get_default_generation_params() | {"max_new_tokens": 2})
    monkeypatch.setattr(ours, "generation_config", neutral)
    config = GenerationConfig(max_new_tokens=5)
    assert torch.equal(ours.generate(**batch), plain[:, :-6])
    assert torch.equal(ours.generate(**batch, generation_config=config), plain[:, :-3])
    assert torch.equal(ours.generate(**batch, generation_config=config, max_new_tokens=8), plain)


def test_padding_on_either_side_and_any_kind_of_array(ours, tokenizer, batch, plain):
    right = tokenizer(PROMPTS, padding=True, padding_side="right", return_tensors="np")
    output = ours.generate(**right, max_new_tokens=8)
    assert isinstance(output, np.ndarray)
    assert output.tolist() == np.hstack([right["input_ids"], plain[:, -8:].numpy()]).tolist()
    assert ours.generate(batch["input_ids"].tolist(), max_new_tokens=8) == plain.tolist()
    assert torch.equal(asyncio.run(ours.agenerate(**batch, max_new_tokens=8)), plain)


def test_torchs_seed_decides_the_samples_and_top_k_is_50(ours, theirs, batch):
    def sample(seed, **keywords):
        torch.manual_seed(seed)
        return ours.generate(**batch, do_sample=True, **keywords).tolist()

    rows = sample(1, num_return_sequences=2)
    assert rows == sample(1, num_return_sequences=2) != sample(2, num_return_sequences=2)
    assert len(set(map(tuple, rows))) == 6
    drawn = {row[-1] for row in sample(1, num_return_sequences=40, max_new_tokens=1, temperature=99.0)[40:]}
    assert drawn <= set(theirs(batch["input_ids"][1:2, -2:]).logits[0, -1, :NUM_VALID].topk(50).indices.tolist())


def test_a_bundles_sampling_defaults_do_not_outrank_the_call(bundle):
    model = AutoModelForCausalLM.from_pretrained(bundle("scripted"))
    assert model.generate([[4], [21]]) == [[4, 5, 9], [21, 1, 0]]
    assert model.generate([[4]], eos_token_id=6) == [[4, 5, 9, 6]]
    rows = model.generate([[4]], do_sample=True, temperature=99.0, num_return_sequences=16, max_new_tokens=1)
    assert len(set(map(tuple, rows))) > 1
    with pytest.raises(QsampleError, match="row 1 failed"):
        model.generate([[4], [13]])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_new_token": 3}, "did you mean 'max_new_tokens'"),
        ({"max_new_tokens": 0}, "max_new_tokens must be at least 1"),
        ({"max_length": 2}, "max_length must be at least 3"),
        ({"streamer": object()}, "streamer is not supported"),
        ({"num_return_sequences": 2}, "needs do_sample or num_beams"),
        ({"num_beams": 2, "do_sample": True}, "do_sample cannot be combined"),
        ({"num_beams": 2, "stop_strings": "a"}, "stop_strings cannot be combined"),
        ({"sequence_bias": [[[4, 5], 1.0]]}, "sequence_bias takes only single ids"),
        ({"attention_mask": [[1]]}, "attention_mask must have the shape"),
        ({"attention_mask": [[0, 0]]}, "no token"),
        ({"input_ids": [[4], [4, 5]]}, "rows of input_ids"),
        ({"input_ids": "text"}, "input_ids must be integers"),
    ],
)
def test_a_bad_argument_is_named(ours, keywords, message):
    with pytest.raises(QsampleError, match=message):
        ours.generate(**{"input_ids": [[4, 5]]} | keywords)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"load_in_4bit": True}, "load_in_4bit is not supported"),
        ({"tp": 3}, "tensor_parallel"),
        ({"quantise": "int8"}, "did you mean 'quantize'"),
        ({"torch_dtype": torch.float16}, "dtype is 'float16', but this bundle"),
        ({"use_fp8": True}, "quantize is 'fp8', but this bundle"),
        ({"device_map": "balanced"}, "device_map must name a device"),
    ],
)
def test_a_loading_keyword_that_cannot_be_honoured_is_named(bundle, keywords, message):
    with pytest.raises(QsampleError, match=message):
        AutoModelForCausalLM.from_pretrained(bundle("llama"), **keywords)


def test_moving_the_model_says_what_it_does_not_do(ours):
    assert ours.to("cpu").to(torch.float32).eval() is ours
    with pytest.warns(UserWarning, match="stays on the CPU"):
        ours.to("cuda")
    with pytest.raises(QsampleError, match="dtype is fixed"):
        ours.to(torch.float16)


def test_a_saved_or_pushed_model_keeps_its_settings_and_tokenizer(ours, plain, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(ours.generation_config, "max_new_tokens", 8)
    ours.save_pretrained(tmp_path / "saved")
    tokenizer(PROMPTS, padding=True)
    tokenizer.save_pretrained(tmp_path / "saved")
    with stand_in_hub() as hub:
        ours.push_to_hub("tester/tiny")
        assert json.loads(hub.repos["model", "tester/tiny"]["generation_config.json"])["max_new_tokens"] == 8
        for name in (shutil.move(tmp_path / "saved", tmp_path / "moved"), "tester/tiny"):
            model = AutoModelForCausalLM.from_pretrained(name, dtype="auto", device_map="auto", max_batch_size=2)
            batch = AutoTokenizer.from_pretrained(name, padding_side="left")(PROMPTS, padding=True, return_tensors="pt")
            assert torch.equal(model.generate(**batch), plain)


def test_an_output_that_the_context_cuts_short_is_an_error(ours):
    with pytest.raises(QsampleError, match=r"row 0 filled the context after 2 new tokens.*larger max_context"):
        ours.generate([[5] * 638], max_new_tokens=8, eos_token_id=None)
