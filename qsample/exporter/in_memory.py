"""Save a transformers model that is in memory as a checkpoint, and check that saving lost nothing of its behaviour."""

import copy
import warnings
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from qsample.errors import ParameterError, QsampleError, first_line
from qsample.exporter import source
from qsample.exporter.checkpoints.adapter import copy_shared_weights
from qsample.exporter.reference import InFloat32
from qsample.store import checkpoint as checkpoints
from qsample.store.checkpoint import Checkpoint
from qsample.store.recipe import Recipe

# The error of a position's logits, as a share of their spread. `model.half()` also rounds the rotary frequencies,
# which a checkpoint does not hold.
_ERROR, _ERROR_IN_HALF = 1e-3, 0.05
_OWN_DECODER = "To export a torch decoder as it is, use qsample.attach."


def saved(model: Any, tokenizer: Any, folder: Path, recipe: Recipe | None) -> Checkpoint:
    """Write `model` to `folder`, and leave it as it was."""
    model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    is_adapted = isinstance(model, nn.Module) and hasattr(type(model), "get_base_model")
    base = model.get_base_model() if is_adapted else model
    _check_model(base)
    name, tokenizer = f"{type(base).__name__} in memory", source.own_tokenizer(tokenizer)
    if is_adapted and not hasattr(model, "merge_and_unload"):
        raise QsampleError(f"{name} has a PEFT adapter of a type that cannot be merged into its weights")
    try:
        with source.quiet(), warnings.catch_warnings(action="ignore"):
            dtype = _save(_merged(model) if is_adapted else model, folder)
    except Exception as error:
        raise QsampleError(f"cannot save {name} beside the output: {first_line(error)}") from error
    checkpoint = replace(checkpoints.find(folder, recipe=recipe), name=name, in_memory=True, tokenizer=tokenizer)
    with warnings.catch_warnings(action="ignore"):  # the export gives the same warnings
        source.load_config(checkpoint)
        _compare(base, source.load_whole(checkpoint, dtype), name)
    if tokenizer is None and not checkpoint.is_speech:
        warnings.warn("no tokenizer= was given, so the bundle takes and gives token ids only", stacklevel=3)
    return checkpoint


def _check_model(model: Any) -> None:
    kind = type(model).__name__
    if not isinstance(model, transformers.PreTrainedModel):
        hint = f". {_OWN_DECODER}" if isinstance(model, nn.Module) else ""
        raise ParameterError(f"model must be a name, a folder or a transformers model, got {kind}{hint}", field="model")
    if model.config.model_type not in transformers.CONFIG_MAPPING:
        raise QsampleError(f"transformers has no architecture {model.config.model_type!r} for {kind}. {_OWN_DECODER}")
    if model.get_output_embeddings() is None:
        raise QsampleError(f"{kind} has no language-model head. Load the model with AutoModelForCausalLM.")
    if getattr(model, "_hf_peft_config_loaded", False):  # it would save the adapter alone
        raise QsampleError(f"{kind} holds an adapter that it cannot merge. Load the adapter with peft.PeftModel.")
    if absent := [name for name, weight in model.named_parameters() if weight.is_meta]:
        raise QsampleError(f"{kind} has weights on the meta device, such as {absent[0]}. Load it without offloading.")


def _merged(adapted: Any) -> Any:
    """Merge a PEFT model's adapter into a float32 copy on the CPU, where the sum is not rounded."""
    copies = {id(x): nn.Parameter(x.detach().to("cpu", torch.float32, copy=True)) for x in adapted.parameters()}
    adapted = copy.deepcopy(adapted, copies).cpu()
    copy_shared_weights(adapted)
    model = adapted.merge_and_unload()
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    if torch.equal(table.weight, head.weight):
        head.weight = table.weight
    return model


def _save(model: Any, folder: Path) -> str:
    """Save a model, and return the type that holds all its weights exactly."""
    twin = copy.copy(model)  # it shares the weights, and takes the edits that `save_pretrained` makes to the config
    twin.config = copy.deepcopy(model.config)
    twin.config.tie_word_embeddings = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    twin.generation_config = transformers.GenerationConfig()  # transformers runs some settings that it will not save
    twin.save_pretrained(folder)
    if settings := getattr(model, "generation_config", None):
        settings.to_json_file(folder / "generation_config.json")
    dtype, *others = {str(weight.dtype).removeprefix("torch.") for weight in model.parameters()}
    return "float32" if others else dtype


def _compare(model: Any, loaded: Any, name: str) -> None:
    try:
        expected = _probe(model)
    except Exception as error:
        raise QsampleError(f"{name} does not run on token ids: {first_line(error)}") from error
    if not expected.isfinite().all():
        raise QsampleError(f"the logits of {name} are not finite; its weights may be damaged")
    found, is_half = _probe(loaded), any(weight.element_size() < 4 for weight in model.parameters())
    difference = found - expected if found.shape == expected.shape else torch.full_like(expected, torch.inf)
    errors = difference.square().mean(-1).sqrt() / (expected.std(-1) + 1e-6)
    worst, limit = (errors.median(), _ERROR_IN_HALF) if is_half else (errors.max(), _ERROR)
    if not worst <= limit:
        raise QsampleError(
            f"{name} does something that its weights and config do not say, as a subclass, a hook or a replaced "
            f"layer may: saved and loaded again, it gives other logits (relative error {worst:.2g}, limit {limit:g}). "
            f"{_OWN_DECODER}"
        )


@torch.no_grad()
def _probe(model: Any) -> Tensor:
    """The model's logits [S, V] on fixed tokens, in float32, without dropout or fused kernels. Speech is silence."""
    config = model.config.get_text_config()
    length = min(16, getattr(config, "max_position_embeddings", 16))
    ids = torch.randint(config.vocab_size // 2, (1, length), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids}
    if model.config.is_encoder_decoder:
        silence = torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions)
        inputs = {"decoder_input_ids": ids, "input_features": silence}
    with ExitStack() as undo, source.quiet():

        def change(owner: Any, name: str, value: Any) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        for module in model.modules():
            change(module, "training", False)
            for name in ("_attn_implementation_internal", "_experts_implementation_internal"):
                kernel = getattr(getattr(module, "config", None), name, None) or ""
                if any(known in kernel for known in ("sdpa", "flash", "flex", "_mm")):
                    change(module.config, name, "eager")
        undo.enter_context(InFloat32())
        inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
        return model(**inputs, use_cache=False, return_dict=True).logits[0].float().cpu()
