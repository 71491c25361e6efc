import functools

import pytest

from qsample import LLM
from tests.checkpoints import TEMPLATE
from tests.text.templates import with_format
from tests.text.tokenizers_of_each_kind import with_tokenizer


@pytest.fixture(scope="session")
def llm_with(bundle, tmp_path_factory):
    @functools.cache
    def make(kind=None, template=TEMPLATE):
        return LLM(with_tokenizer(bundle("llama"), tmp_path_factory.mktemp("text") / "bundle", kind, template))

    return make


@pytest.fixture(scope="session")
def llm_in(bundle, tmp_path_factory):
    """By the name of a tool format."""

    @functools.cache
    def make(name):
        return LLM(with_format(bundle("llama"), tmp_path_factory.mktemp("format") / "bundle", name), slots=16)

    return make
