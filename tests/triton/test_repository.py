"""What needs no Triton: the repository's files, and the reading of a request."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

from qsample import QsampleError, SamplingParams
from qsample.bundle import Bundle
from qsample.cli import main
from qsample.triton.protocol import read_request


def write(*arguments):
    return CliRunner().invoke(main, ["triton", *map(str, arguments)], catch_exceptions=False)


def test_writing_again_keeps_other_models_and_added_files(bundle, tmp_path):
    (tmp_path / "other").mkdir()
    assert write("--model", bundle("llama"), "-o", tmp_path, "--slots", 3).exit_code == 0
    (tmp_path / "qsample" / "notes.txt").write_text("mine")
    (tmp_path / "qsample" / "1" / "bundle" / "added").touch()
    assert write("--model", bundle("llama"), "-o", tmp_path).stdout == f"{tmp_path / 'qsample'}\n"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other", "qsample"]
    assert (tmp_path / "qsample" / "notes.txt").read_text() == "mine"
    assert "slots" not in (tmp_path / "qsample" / "config.pbtxt").read_text()
    copy = Bundle(tmp_path / "qsample" / "1" / "bundle")
    assert copy.manifest == Bundle(bundle("llama")).manifest and (copy.path / "added").exists()


@pytest.mark.parametrize(
    ("flags", "reason"),
    [(["--name", "other"], "left alone"), (["--name", "../up"], "name must"), (["--slots", 0], "slots must")],
)
def test_refusals_come_before_the_model_is_looked_for(tmp_path, flags, reason):
    (tmp_path / "other").mkdir()
    result = write("--model", "./missing", "-o", tmp_path, *flags)
    assert result.exit_code == 1 and reason in result.stderr


def asked(**given):
    def tensor(value):
        values = value if isinstance(value, list) else [value]
        is_text = isinstance(values[0], str | bytes)
        return np.array([[v.encode() if isinstance(v, str) else v for v in values]], object if is_text else None)

    return read_request({name: tensor(value) for name, value in given.items()})


def test_nvidias_names_become_our_parameters():
    more = json.dumps({"top_k": 9, "min_p": 0.1, "stop_token_ids": [7]})
    theirs = {"stop_words": ["a", ""], "bad_words": "", "end_id": 5, "pad_id": 0, "random_seed": 3, "top_k": 4}
    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "a+"}
    found = asked(
        text_input="Hi", num_return_sequences=2, return_log_probs=True, sampling_parameters=more, **theirs, **guide
    )
    expected = SamplingParams(stop="a", stop_token_ids=[7, 5], seed=3, top_k=4, min_p=0.1, n=2, logprobs=0, regex="a+")
    assert found.params == expected and not found.stream


@pytest.mark.parametrize(
    "bad",
    [
        {"text_input": b"\xff"},
        {"logit_bias": "{"},
        {"sampling_parameters": "[1]"},
        {"top_p": 2.0},
        {"guided_decoding_guide_type": "ebnf_grammar"},
    ],
    ids=str,
)
def test_a_bad_input_is_named(bad):
    with pytest.raises(QsampleError, match=next(iter(bad))):
        asked(**{"text_input": "Hi"} | bad)
