"""Merge a PEFT LoRA adapter into its base."""

import json
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from qsample.errors import QsampleError
from qsample.store.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Checkpoint

# A whole embedding table or head among an adapter's tensors.
_TABLE = re.compile(
    r"\.(embed_tokens|embed_in|wte|word_embeddings|lm_head|embed_out|proj_out)(\.(?!lora_)\w+)*\.weight$"
)
# What rounding may cost a merge: the error of a position's logits, as a share of their spread.
# A sound merge into SmolLM2-135M costs 4e-6 in float32, and 0.11 in bfloat16.
_MERGE_ERROR, _MERGE_ERROR_IN_HALF = 1e-3, 0.5


def check_adapter(checkpoint: Checkpoint) -> None:
    if checkpoint.adapter is None:
        return
    kind = checkpoint.read_json(ADAPTER_CONFIG).get("peft_type")
    if kind != "LORA":
        raise QsampleError(f"{checkpoint.name} has an adapter of the type {kind!r:.40}, and only LoRA can be merged")
    if find_spec("peft") is None:
        raise QsampleError(f"{checkpoint.name} has a LoRA adapter, and merging it needs peft: install the extra `lora`")


@contextmanager
def without_adapter(checkpoint: Checkpoint) -> Iterator[Path]:
    """The base model's folder, with any adapter hidden: transformers would load one if peft is installed."""
    if checkpoint.adapter != checkpoint.folder:
        yield checkpoint.folder
        return
    with tempfile.TemporaryDirectory() as links:
        for path in checkpoint.folder.iterdir():
            if path.name not in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
                (Path(links) / path.name).symlink_to(path)
        yield Path(links)


def adapt_config(config: Any, folder: Path) -> None:
    """Make a text model's config that of the merged model: an adapter may add tokens and repeat layers."""
    config.vocab_size = _vocab_size(folder) or config.vocab_size
    _repeat_layers(config, folder)


@torch.no_grad()
def merged(model: Any, folder: Path) -> Any:
    """Merge the adapter in `folder` into `model`. Raises ValueError unless the result matches PEFT's unmerged model."""
    import peft

    was_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    if (size := _vocab_size(folder)) and size != model.get_input_embeddings().num_embeddings:
        _resize(model, size)
    _repeat_layers(model.config.get_text_config(), folder)
    adapted = peft.PeftModel(model, peft.LoraConfig.from_pretrained(str(folder)))
    report = adapted.load_adapter(str(folder), "default", torch_device="cpu")
    saved = peft.get_peft_model_state_dict(adapted, save_embedding_layers=True)  # PEFT saves some twice, and reads one
    if strays := [*report.missing_keys, *(key for key in report.unexpected_keys if key not in saved)]:
        raise ValueError(f"its adapter does not fit its base in {len(strays)} weights, such as {strays[0]}")
    expected = _probe(adapted.eval().get_base_model())

    copy_shared_weights(adapted)
    with warnings.catch_warnings(action="ignore"):  # PEFT warns about tied weights, and none is tied now
        model = adapted.merge_and_unload()
    config = model.config.get_text_config()
    for module in model.modules():
        if type(getattr(module, "config", None)) is type(config):  # a repeated layer was given a copy of it
            module.config = config
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    if table.weight.isnan().any() or head.weight.isnan().any():
        raise ValueError(
            "its adapter adds tokens without all their embeddings: save it with save_embedding_layers=True"
        )
    if was_tied and torch.equal(table.weight, head.weight):
        head.weight = table.weight
    config.tie_word_embeddings = head.weight is table.weight

    error = ((_probe(model) - expected).square().mean(-1).sqrt() / expected.std(-1)).median()
    if not error <= (_MERGE_ERROR if model.dtype == torch.float32 else _MERGE_ERROR_IN_HALF):
        raise ValueError("its adapter cannot be merged: the merged model's logits are not those of PEFT's unmerged one")
    return model


def _vocab_size(folder: Path) -> int | None:
    """The rows of the embedding tables that were saved with the adapter, if any were."""
    with safe_open(folder / ADAPTER_WEIGHTS, "pt") as file:
        return max((file.get_slice(key).get_shape()[0] for key in filter(_TABLE.search, file.keys())), default=None)


def _resize(model: Any, size: int) -> None:
    """Resize the embedding and the head. New rows are NaN, so that one which the adapter does not fill is noticed."""
    before = model.get_input_embeddings().num_embeddings
    model.resize_token_embeddings(size, mean_resizing=False)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight[before:] = torch.nan


def _repeat_layers(config: Any, folder: Path) -> None:
    """Update `config` for an adapter that repeats layers. PEFT leaves the list of their types as it was."""
    if ranges := json.loads((folder / ADAPTER_CONFIG).read_bytes()).get("layer_replication"):
        layers = [layer for start, end in ranges for layer in range(start, end)]
        if types := getattr(config, "layer_types", None):
            config.layer_types = [types[layer] for layer in layers]
        config.num_hidden_layers = len(layers)


def copy_shared_weights(model: nn.Module) -> None:
    """Give each module its own copy of a shared weight, so that a merge into a tied head or layer changes no other."""
    seen = set()
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.data_ptr() in seen:
                module.register_parameter(name, nn.Parameter(weight.clone(), requires_grad=False))
            seen.add(weight.data_ptr())


def _probe(model: Any) -> Tensor:
    """The model's logits after a few fixed tokens. A speech model is given silence."""
    config = model.config.get_text_config()
    ids = torch.randint(config.vocab_size // 2, (1, 16), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids}
    if model.config.is_encoder_decoder:
        silence = torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions, dtype=model.dtype)
        inputs = {"decoder_input_ids": ids, "input_features": silence}
    return model(**inputs, use_cache=False).logits[0].float()  # [16, V]
