"""Everything in a bundle but the graphs: tokenizer, chat template, generation defaults and licence."""

import re
import shutil
import warnings
from pathlib import Path
from typing import Any

import transformers

from qsample.bundle import CHAT_TEMPLATE, TOKENIZER, Generation, Source
from qsample.errors import ParameterError, QsampleError
from qsample.exporter.checkpoint import LICENSES, Checkpoint
from qsample.exporter.recipe import DEFAULT_NAMES
from qsample.exporter.source import loading
from qsample.params import SamplingParams

_TOKENIZER_FILES = (TOKENIZER, "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")
THEIR_NAMES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
_UNSUPPORTED = {"num_beams": 1, "typical_p": 1, "no_repeat_ngram_size": 0, "bad_words_ids": [], "suppress_tokens": []}


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    """None for a checkpoint without one; its bundle then takes token ids only."""
    if not any((checkpoint.folder / name).is_file() for name in _TOKENIZER_FILES):
        return None
    with loading(f"the tokenizer of {checkpoint.name}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise QsampleError(f"the tokenizer of {checkpoint.name} cannot be written as a tokenizer.json")
    return tokenizer


def write_tokenizer(tokenizer: Any, folder: Path) -> None:
    # As transformers set it up, since it changes what the checkpoint's own file says about BOS and prefix spaces.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    (folder / TOKENIZER).write_text(tokenizer.backend_tokenizer.to_str(), encoding="utf-8")
    template = tokenizer.chat_template
    if template := template.get("default") if isinstance(template, dict) else template:
        (folder / CHAT_TEMPLATE).write_bytes(template.encode())


def generation(checkpoint: Checkpoint, config: Any, tokenizer: Any) -> Generation:
    stated = checkpoint.read_json("generation_config.json")
    defaults: dict[str, Any] = {name: stated.get(THEIR_NAMES.get(name, name)) for name in DEFAULT_NAMES}
    defaults = {name: value for name, value in defaults.items() if value is not None}
    if stated.get("do_sample") is False:
        defaults["temperature"] = 0.0
    defaults |= checkpoint.recipe.defaults
    try:
        SamplingParams(**defaults)
    except ParameterError as error:
        raise QsampleError(f"{checkpoint.folder / 'generation_config.json'}: {error}") from error
    for name, neutral in _UNSUPPORTED.items():
        if stated.get(name) not in (None, neutral):
            warnings.warn(
                f"generation_config.json sets {name}, which the bundle does not apply by default", stacklevel=2
            )

    def ids(name: str) -> list[int]:
        given = [stated.get(name), getattr(config, name, None), getattr(tokenizer, name, None)]
        flat = [i for each in given for i in (each if isinstance(each, list | tuple) else [each])]
        return list(dict.fromkeys(i for i in flat if isinstance(i, int) and 0 <= i < config.vocab_size))

    special = {} if tokenizer is None else tokenizer.special_tokens_map
    return Generation(
        defaults,
        tuple(sorted(ids("eos_token_id"))),
        next(iter(ids("bos_token_id")), None),
        {name: token for name, token in special.items() if isinstance(token, str)},
    )


def write_license(checkpoint: Checkpoint, folder: Path) -> Source:
    """Copy the licence files, and the model card, which is where most checkpoints state their terms."""
    for pattern in LICENSES:
        for path in checkpoint.folder.glob(pattern):
            if path.is_file():
                shutil.copyfile(path, folder / path.name)
    stated = None
    if (card := checkpoint.folder / "README.md").is_file():
        shutil.copyfile(card, folder / "SOURCE_MODEL_CARD.md")
        stated = re.search(r"^license: *[\"']?([\w.+-]+)", card.read_text("utf-8", "replace"), re.MULTILINE)
    return Source(checkpoint.name, checkpoint.revision, checkpoint.model_type, stated[1] if stated else None)
