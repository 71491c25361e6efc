"""Check that every tensor of a checkpoint is used as it was meant, or lies outside the layers that run."""

import re
import warnings
from collections.abc import Collection
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from qsample.errors import QsampleError
from qsample.store.checkpoint import Checkpoint

# Older checkpoints store masks and rotary tables, which a model now computes. Transformer Engine adds its own notes.
_NOT_WEIGHTS = re.compile(r"(\.(attn|attention)\.bias|masked_bias|causal_mask|inv_freq|(cos|sin)_cached|_extra_state)$")


def check_leftovers(checkpoint: Checkpoint, leftovers: Collection[str], loaded: Any, exported: Any) -> None:
    """Refuse `leftovers`, the tensors that `loaded` had no place for, if they belong to layers of `exported`."""
    holders = [module for module in exported.modules() if isinstance(module, PreTrainedModel)]
    holders += [child for module in holders for child in module.children() if isinstance(child, nn.ModuleList)]
    layers = set(exported.modules()) - set(holders)
    weights = sorted(name for name in leftovers if not _NOT_WEIGHTS.search(name))
    if needed := [name for name in weights if layers & _owners(loaded, name)]:
        raise QsampleError(
            f"{checkpoint.name} has tensors that its layers have no place for ({len(needed)}, such as {needed[0]}), "
            "and without them it would be another model. If they are scales, it is quantized in a way that qsample "
            "does not read. Otherwise its config.json does not describe its weights."
        )
    if weights and not getattr(loaded.config, "num_mtp_layers", None):  # that head is loaded apart
        warnings.warn(f"{len(weights)} weights of {checkpoint.name} are not used, such as {weights[0]}", stacklevel=2)


def _owners(model: Any, name: str) -> set[nn.Module]:
    """The modules that a tensor's name may lead to, allowing for a missing or an extra prefix, as GPT-2's has."""
    names = (name, name.replace("language_model.", ""))
    return {_owner(root, each) for root in (model, model.base_model) for each in names}


def _owner(module: nn.Module, name: str) -> nn.Module:
    """The innermost module that a tensor's name leads to."""
    for part in name.split("."):
        if not isinstance(child := getattr(module, part, None), nn.Module):
            break
        module = child
    return module
