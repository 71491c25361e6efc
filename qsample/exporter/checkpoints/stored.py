"""A checkpoint whose weights transformers does not read itself, and the model that is made from them."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
import xxhash
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from qsample.exporter.checkpoints.matrix import Matrix

_KEY_ROWS = 8


@dataclass
class StoredWeights:
    """The tensors of a checkpoint, by the names that they would have if it were not quantized. Each is read on use."""

    scheme: str
    matrices: Mapping[str, Callable[[], Matrix]]
    others: Mapping[str, Callable[[], Tensor]]
    rounds_activations: bool = False  # whether it has settings for activations or the cache, which no bundle applies
    _names: dict[bytes, list[str]] = field(default_factory=dict, init=False)  # of the matrices, by their first rows
    _floats: set[bytes] = field(default_factory=set, init=False)  # the first rows of the matrices among the others

    def load(self, loader: Any, config: Any, dtype: torch.dtype) -> tuple[Any, dict[str, Any]]:
        """The dequantized model that the auto class `loader` stands for, and transformers' report on loading it."""
        kind, config = loader._model_mapping[type(config)], copy.deepcopy(config)
        for each in (config, config.get_text_config()):
            vars(each).pop("quantization_config", None)
        if kind.config_class is type(config.get_text_config()):
            config = config.get_text_config()
        with torch.device("meta"):
            empty = kind(copy.deepcopy(config))
        tensors = self._tensors(empty, dtype)
        zero_biases = {name for name, x in tensors.items() if name.endswith(".bias") and not x.any()}
        if empty.num_parameters() > 2 * sum(x.numel() for x in tensors.values()):  # transformers would allocate them
            raise ValueError("its settings describe a far larger model than its tensors make")
        model, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=dtype,
            attn_implementation="eager",
            generation_config=transformers.GenerationConfig(),
            ignore_mismatched_sizes=True,  # or its error would point to a report that is not shown
            output_loading_info=True,
        )
        for name, found, wanted in sorted(report["mismatched_keys"]):
            raise ValueError(f"{name} has the shape {list(found)}, where its settings imply {list(wanted)}")
        # AutoGPTQ gave every layer a bias, even where the model has none.
        return model, report | {"unexpected_keys": set(report["unexpected_keys"]) - zero_biases}

    def _tensors(self, model: Any, dtype: torch.dtype) -> dict[str, Tensor]:
        """Every tensor in floats. GPT-2's projections are [in, out], and were quantized as [out, in] like any other."""
        transposed = {name.rpartition(".")[2] for name, each in model.named_modules() if isinstance(each, Conv1D)}
        tensors = {name: read() for name, read in self.others.items()}
        for stack in (x if x.ndim == 3 else x[None] for x in tensors.values() if x.ndim in (2, 3)):
            self._floats |= {_key(x[:_KEY_ROWS].to(dtype)) for x in (*stack, *stack.mT) if min(x.shape) > 1}
        for name, read in self.matrices.items():
            weights = read().floats().to(dtype)
            self._names.setdefault(_key(weights), []).append(name)
            tensors[name] = weights.T.contiguous() if name.split(".")[-2] in transposed else weights
        return tensors

    def was_quantized(self, weight: Tensor) -> bool:
        """Whether a matrix of the loaded model begins as one of the quantized ones does."""
        return _key(weight) in self._names

    def was_floats(self, weight: Tensor) -> bool:
        return _key(weight) in self._floats

    def parts_of(self, weight: Tensor) -> list[Matrix]:
        """The stored matrices that give exactly `weight` when they are put on top of each other, or none.

        They are found by content, because transformers renames, stacks and joins tensors as it loads them.
        """
        parts: list[Matrix] = []
        while len(weight):
            found = (self.matrices[name]() for name in self._names.get(_key(weight), ()))
            part = next((x for x in found if torch.equal(x.floats().to(weight.dtype), weight[: len(x.values)])), None)
            if part is None:
                return []
            parts.append(part)
            weight = weight[len(part.values) :]
        return parts


def _key(weight: Tensor) -> bytes:
    return xxhash.xxh3_128_digest(weight[:_KEY_ROWS].detach().float().numpy().tobytes())
