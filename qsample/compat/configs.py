"""Find the GenerationConfig that belongs to a model."""

import json
from typing import Any

from transformers import GenerationConfig

from qsample.bundle import TOKENIZER, Bundle
from qsample.compat.settings import FIELDS
from qsample.exporter.source import loading
from qsample.params import TRANSFORMERS_NAMES
from qsample.store.checkpoint import Checkpoint
from qsample.text.tokenizer import Tokenizer

GENERATION_CONFIG = "generation_config.json"
_FILTERS = ("temperature", "top_k", "top_p", "min_p")


def generation_config(bundle: Bundle, checkpoint: Checkpoint | None) -> Any:
    """The checkpoint's GenerationConfig, or else the one saved with the bundle, or else one made of its defaults."""
    with loading(f"the generation settings of {checkpoint.name if checkpoint else bundle.path}"):
        if checkpoint:
            model = checkpoint.read_json("config.json")
            values = checkpoint.read_json(GENERATION_CONFIG) or model.get("text_config", {}) | model
        elif GENERATION_CONFIG in bundle.manifest.files:
            values = json.loads(bundle.file(GENERATION_CONFIG).read_bytes())
        else:
            values = _from_manifest(bundle)
        return GenerationConfig(**{name: value for name, value in values.items() if name in FIELDS})


def _from_manifest(bundle: Bundle) -> dict[str, Any]:
    generation = bundle.manifest.generation
    values: dict[str, Any] = {TRANSFORMERS_NAMES.get(name, name): value for name, value in generation.defaults.items()}
    filters: dict[str, Any] = {name: values.pop(name) for name in _FILTERS if name in values}
    if biases := values.get("sequence_bias"):
        values["sequence_bias"] = [[[int(token)], bias] for token, bias in biases.items()]
    if filters.get("temperature") == 0:
        values["do_sample"] = False
    elif filters or generation.do_sample:
        values |= {"do_sample": generation.do_sample is not False, **filters}
    if (pad := generation.special_tokens.get("pad_token")) and TOKENIZER in bundle.manifest.files:
        values["pad_token_id"] = Tokenizer(bundle).vocabulary().get(pad)
    return values | {"eos_token_id": list(generation.eos_token_ids) or None, "bos_token_id": generation.bos_token_id}
