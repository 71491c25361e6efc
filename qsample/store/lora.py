"""Read a LoRA adapter as PEFT saves it, with neither PEFT nor torch. Whatever is more than plain LoRA is refused."""

import math
import os
import re
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import ml_dtypes  # noqa: F401 (teaches numpy "bfloat16")
import msgspec
import numpy as np

from qsample.backends import MERGE_INSTEAD
from qsample.backends.adapters import Factors
from qsample.bundle import CHAT_TEMPLATE
from qsample.errors import QsampleError, first_line
from qsample.limits import MAX_LORA_RANK
from qsample.store.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from qsample.store.hub.download import download_checkpoint

# The settings that make an adapter more than a sum of two products. So may any other `use_` or `_config` of PEFT's.
_REFUSED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules that were trained",
    "trainable_token_indices": "embeddings that were trained",
    "lora_bias": "biases of its own",
    "alora_invocation_tokens": "aLoRA",
    "target_parameters": "LoRA on bare parameters, such as experts",
    "layer_replication": "repeated layers",
}
_HARMLESS = ("use_rslora", "eva_config", "velora_config")  # the last two concern only training
_KEEPING_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")  # of the ways to initialize
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_TABLE = re.compile(r"(.+?)(?:\.base_layer)?\.weight")
_FLOATS = ("F32", "F16", "BF16", "F64")
_Rank = Annotated[int, msgspec.Meta(ge=1)]


class Config(msgspec.Struct):
    """What matters of adapter_config.json, with PEFT's defaults."""

    base_model_name_or_path: str | None = None
    r: _Rank = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool | None = False
    ensure_weight_tying: bool | None = False


class Saved(NamedTuple):
    source: str  # a folder or a hub id, as it was given
    folder: Path
    config: Config


class Tensors(NamedTuple):
    """An adapter's tensors, by the path of their module."""

    factors: dict[str, Factors]
    tables: dict[str, np.ndarray]  # whole weights, which PEFT saves of an embedding or a head


def find_lora(source: str) -> Saved:
    """The adapter in a folder or on the Hub, once its settings have been checked."""
    folder = Path(source).expanduser()
    if os.path.isfile(folder):
        raise QsampleError(f"{source} is a file. Name the folder that has {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}.")
    if not os.path.isdir(folder):
        if source.count("/") != 1 or source.startswith((".", "/", "~")):
            raise QsampleError(f"{source} is neither a folder nor a hub id")
        folder = download_checkpoint(source, None, [ADAPTER_CONFIG, ADAPTER_WEIGHTS, CHAT_TEMPLATE], [])
    if not os.path.isfile(path := folder / ADAPTER_CONFIG):
        raise QsampleError(f"{source} is not a PEFT adapter: it has no {ADAPTER_CONFIG}")
    try:
        settings = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        _check_is_plain(settings)
        config = msgspec.convert(settings, Config)
        for pattern in (*(config.rank_pattern or ()), *(config.alpha_pattern or ())):
            _compiled(pattern)
    except (OSError, msgspec.DecodeError, re.error, RecursionError, UnicodeError) as error:
        raise QsampleError(f"cannot read {path}: {first_line(error)}") from error
    if (rank := max([config.r, *(config.rank_pattern or {}).values()])) > MAX_LORA_RANK:
        raise QsampleError(f"the rank may be at most {MAX_LORA_RANK}, and it is {rank}. {MERGE_INSTEAD}")
    if not os.path.isfile(folder / ADAPTER_WEIGHTS):
        raise QsampleError(
            f"{source} has no {ADAPTER_WEIGHTS}. Other formats can run code when loaded, so qsample does not open "
            "them; if you trust the adapter, load it with PEFT and call save_pretrained."
        )
    return Saved(source, folder, config)


def _check_is_plain(settings: dict[str, Any]) -> None:
    if (kind := settings.get("peft_type")) != "LORA":
        raise QsampleError(f"its peft_type is {kind!r:.40}, and only LORA is supported")
    start = settings.get("init_lora_weights")
    if isinstance(start, str) and start.lower() not in _KEEPING_THE_BASE:
        raise QsampleError(
            f"its init_lora_weights is {start!r:.40}, which changes the base's own weights. Save it as plain LoRA, "
            f"with PEFT's path_initial_model_for_weight_conversion. Or {MERGE_INSTEAD}"
        )
    for name, value in settings.items():
        is_a_variant = (name.startswith("use_") or name.endswith("_config")) and name not in _HARMLESS
        if (value and (name in _REFUSED or is_a_variant)) or (name == "bias" and value not in ("none", None)):
            what = _REFUSED.get(name, "biases that were trained" if name == "bias" else "a variant of LoRA")
            raise QsampleError(f"it has {name:.40} ({what}), which a slot's adapter cannot have. {MERGE_INSTEAD}")


def read_tensors(saved: Saved) -> Tensors:
    pairs: dict[str, dict[str, np.ndarray]] = {}
    tables, arrays = {}, _read_arrays(saved.folder / ADAPTER_WEIGHTS)
    for key, array in arrays.items():
        name = key.removeprefix("base_model.model.")
        if array.ndim == 2 and (found := _FACTOR.fullmatch(name)):
            pairs.setdefault(found[1], {})[found[2] or found[3]] = array
        elif array.ndim == 2 and ".lora_" not in name and (found := _TABLE.fullmatch(name)):
            tables[found[1]] = array
        elif not (key.endswith(".bias") and key.removesuffix("bias") + "weight" in arrays and ".lora_" not in name):
            raise QsampleError(f"{ADAPTER_WEIGHTS} has {key:.200}, which is no LoRA factor of a matrix")
    if not pairs:
        raise QsampleError(f"{ADAPTER_WEIGHTS} has no LoRA factors")
    return Tensors({module: _factors(module, pair, saved.config) for module, pair in pairs.items()}, tables)


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    from safetensors import SafetensorError, safe_open

    arrays = {}
    try:
        with safe_open(path, "np") as file:
            for key in file.offset_keys():
                if (kind := file.get_slice(key).get_dtype()) not in _FLOATS:
                    raise QsampleError(
                        f"{key:.200} in {ADAPTER_WEIGHTS} is {kind}, and must be floats of 16 bits or more"
                    )
                arrays[key] = file.get_tensor(key)
    except (OSError, SafetensorError) as error:
        raise QsampleError(f"cannot read {path}: {first_line(error)}") from error
    return arrays


def _factors(module: str, pair: dict[str, np.ndarray], config: Config) -> Factors:
    if len(pair) < 2:
        raise QsampleError(f"{module:.200} has only one of lora_A and lora_B")
    rank = _setting_of(module, config.rank_pattern, config.r)
    if (ranks := (pair["A"].shape[0], pair["B"].shape[1])) != (rank, rank):
        message = f"lora_A and lora_B of {module:.200} have the ranks {ranks[0]} and {ranks[1]}"
        raise QsampleError(f"{message}, and {ADAPTER_CONFIG} says {rank}")
    scale = _setting_of(module, config.alpha_pattern, config.lora_alpha) / (
        math.sqrt(rank) if config.use_rslora else rank
    )
    with np.errstate(over="ignore"):
        a, b, scale32 = (np.asarray(each, np.float32) for each in (pair["A"], pair["B"], scale))
    if not all(np.isfinite(each).all() for each in (a, b, scale32)):
        raise QsampleError(f"{module:.200} has a factor or an alpha that is not finite")
    return Factors(a, b, scale)


def _setting_of(module: str, patterns: dict[str, Any] | None, otherwise: float) -> float:
    """As in PEFT, the first pattern that matches the end of the module's path decides."""
    return next((value for pattern, value in (patterns or {}).items() if _compiled(pattern).match(module)), otherwise)


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({pattern})$")
