"""The model that Triton loads keeps callers' prompts apart. Triton itself reports no count, so this asks the jobs."""

import importlib
import json
import re
import sys
from types import ModuleType

import pytest

from qsample import QsampleError
from tests.triton.test_repository import asked, write

START = "The PIN of this account is "


@pytest.fixture
def load(bundle, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", ModuleType("unused"))

    def load(*flags):
        assert write("--model", bundle("llama"), "-o", tmp_path, *flags).exit_code == 0
        written = re.findall(
            r'key: "(\w+)" value { string_value: "(\w+)"', (tmp_path / "qsample/config.pbtxt").read_text()
        )
        config = json.dumps({"parameters": {key: {"string_value": value} for key, value in written}})
        model = importlib.import_module("qsample.triton.model").TritonPythonModel()
        model.initialize({"model_repository": tmp_path / "qsample", "model_version": "1", "model_config": config})
        return model

    return load


@pytest.mark.parametrize(
    ("flags", "fields", "reused"),
    [([], {}, 0), ([], {"cache_salt": "ours"}, len(START)), (["--share-prefixes"], {}, len(START))],
)
def test_a_guess_reuses_nothing_unless_callers_share(load, flags, fields, reused):
    model = load(*flags)
    for text in (f"{START}7391.", f"{START}0"):
        with model._runner.running(model._jobs(asked(text_input=text, max_tokens=1, **fields))) as (job,):
            job.result.result()
    assert job.request.reused == reused


def test_a_reply_with_too_many_entries_is_refused(load):
    with pytest.raises(QsampleError, match="1048576 log-probabilities"):
        load()._jobs(asked(text_input="a" * 600, prompt_logprobs=20, num_return_sequences=128))
