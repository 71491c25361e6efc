"""transformers' own tokenizer, for every name that `from_pretrained` takes."""

import os
from typing import Any

import transformers

from qsample.bundle import TOKENIZER, Bundle, is_bundle
from qsample.bundle.folder import template_name
from qsample.compat.loading import ACCESS
from qsample.errors import QsampleError
from qsample.exporter.source import loading
from qsample.store.hub.download import hub_access, is_published
from qsample.store.locate import locate_with_source
from qsample.store.recipe import aliases


class AutoTokenizer:
    @staticmethod
    def from_pretrained(pretrained_model_name_or_path: str | os.PathLike[str], **keywords: Any) -> Any:
        """Load a tokenizer as transformers does, or from an alias or a bundle. A checkpoint's code is never run."""
        name, revision = os.fspath(pretrained_model_name_or_path), keywords.pop("revision", None)
        access = {key: keywords.pop(key) for key in ACCESS if key in keywords}
        keywords.pop("trust_remote_code", None)
        with hub_access(access):
            if name in aliases() and not os.path.isdir(name):
                name, revision = str(aliases()[name].hub_id), revision or aliases()[name].revision
            elif is_bundle(name) or (not os.path.isdir(name) and is_published(name, revision)):
                return bundle_tokenizer(locate_with_source(name, {"revision": revision}).bundle, **keywords)
        with loading(f"the tokenizer of {name}"):
            return transformers.AutoTokenizer.from_pretrained(
                name, revision=revision, trust_remote_code=False, **access, **keywords
            )


def bundle_tokenizer(bundle: Bundle, **keywords: Any) -> Any:
    files = bundle.manifest.files
    if TOKENIZER not in files:
        raise QsampleError(f"{bundle.path} came without a tokenizer")
    special = {
        name: text for name, text in bundle.manifest.generation.special_tokens.items() if name.endswith("_token")
    }
    named = {template_name(name): name for name in files}
    templates = {name: bundle.file(file).read_text("utf-8") for name, file in named.items() if name is not None}
    template = templates if templates.keys() - {"default"} else templates.get("default")
    settings = {**special, "chat_template": template, **keywords}
    with loading(f"the tokenizer of {bundle.path}"):
        return transformers.PreTrainedTokenizerFast(tokenizer_file=str(bundle.file(TOKENIZER)), **settings)
