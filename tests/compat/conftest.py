import shutil

import pytest
import transformers

import qsample
from qsample.store.locate import locate
from tests.checkpoints import IDS, NUM_VALID, VOCAB


@pytest.fixture(scope="session")
def source(checkpoint, bundle, tmp_path_factory):
    """A checkpoint whose export is in the cache already."""
    folder = shutil.copytree(checkpoint("llama"), tmp_path_factory.mktemp("compat") / "llama")
    # The head is wider than the tokenizer. qsample never samples the excess, and transformers must be told.
    transformers.GenerationConfig(**IDS, suppress_tokens=list(range(NUM_VALID, VOCAB))).save_pretrained(folder)
    ready = bundle("llama")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("qsample.exporter.pipeline.export", lambda _, output, **__: shutil.copytree(ready, output))
        locate(folder)
    return str(folder)


@pytest.fixture(scope="session")
def ours(source):
    return qsample.AutoModelForCausalLM.from_pretrained(source, threads=1)


@pytest.fixture(scope="session")
def theirs(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source)


@pytest.fixture(scope="session")
def tokenizer(source):
    return transformers.AutoTokenizer.from_pretrained(source, padding_side="left")
