"""A GGUF file's tensors, under transformers' names and in its layout."""

import math
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from qsample.errors import QsampleError
from qsample.exporter.checkpoints.matrix import Matrix, in_blocks
from qsample.exporter.checkpoints.packing import signed, unpack
from qsample.exporter.checkpoints.stored import StoredWeights
from qsample.store.gguf.header import FLOAT_TYPES, Entry, Header

ROPE_FACTORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")  # they go in the config
_OUTSIDE = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_A_LAYER = {f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "qkv")}
_IN_A_LAYER |= {f"attn_{x}_norm": f"self_attn.{x}_norm" for x in ("q", "k")}
_IN_A_LAYER |= {f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")}
_IN_A_LAYER |= {f"ffn_{x}_exps": f"mlp.experts.{{}}.{x}_proj" for x in ("gate", "up", "down")}
_IN_A_LAYER |= {"attn_output": "self_attn.o_proj", "ffn_gate_inp": "mlp.gate"}
_IN_A_LAYER |= {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_FOUR_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_MIXTRAL = {f"ffn_{x}_exps": f"block_sparse_moe.experts.{{}}.w{n}" for n, x in enumerate(("gate", "down", "up"), 1)}
_OF_MODEL_TYPE = {
    "gemma2": _FOUR_NORMS,
    "gemma3_text": _FOUR_NORMS,
    "mixtral": _MIXTRAL | {"ffn_gate_inp": "block_sparse_moe.gate"},
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
}


def read_tensors(header: Header) -> StoredWeights:
    matrices: dict[str, Callable[[], Matrix]] = {}
    others: dict[str, Callable[[], Tensor]] = {}
    sizes: Counter[str] = Counter()
    for name, entry in header.tensors.items():
        _check(name, entry)
        if name in ROPE_FACTORS:
            continue
        theirs = _their_name(header, name)
        is_stack = "{}" in theirs and len(entry.shape) == 3
        for expert in range(entry.shape[0] if is_stack else 1):
            own = _expert(entry, expert) if is_stack else entry
            order = _row_order(header, name, own.shape[0])
            if entry.type in FLOAT_TYPES or len(own.shape) != 2:
                is_shifted = header.architecture.startswith("gemma") and name.endswith("norm.weight")
                others[theirs.format(expert)] = partial(_plain, own, order, is_shifted)
            else:
                matrices[theirs.format(expert)] = partial(_matrix, own, order)
                sizes[_type_name(entry)] += name.startswith("blk.") * math.prod(own.shape)
    return StoredWeights(f"GGUF {', '.join(kind for kind, _ in sizes.most_common())}", matrices, others)


def floats(entry: Entry) -> Tensor:
    gguf = _gguf()
    wide = gguf.dequantize(_bytes(entry).numpy(), gguf.GGMLQuantizationType(entry.type))
    return torch.from_numpy(wide).reshape(entry.shape)


def _gguf() -> ModuleType:
    try:
        import gguf
    except ModuleNotFoundError as error:
        raise QsampleError("reading a GGUF file needs the package gguf: install the extra `gguf`") from error
    return gguf


def _type_name(entry: Entry) -> str:
    return _gguf().GGMLQuantizationType(entry.type).name


def _size(entry: Entry) -> int:
    block, size = _gguf().GGML_QUANT_SIZES[entry.type]
    return math.prod(entry.shape) // block * size


def _check(name: str, entry: Entry) -> None:
    gguf = _gguf()
    known = entry.type in gguf.GGML_QUANT_SIZES
    if not known or not (_type_name(entry) in ("F32", "F16") or hasattr(gguf.quants, _type_name(entry))):
        kind = _type_name(entry) if known else f"number {entry.type}"
        raise QsampleError(f"{entry.path} stores {name:.80} in the type {kind}, which the package gguf does not read")
    if not entry.shape or not all(entry.shape) or entry.shape[-1] % gguf.GGML_QUANT_SIZES[entry.type][0]:
        raise QsampleError(f"{entry.path} is damaged: {name:.80} has the shape {list(entry.shape)!r:.80}")
    if entry.offset + _size(entry) > entry.path.stat().st_size:
        raise QsampleError(f"{entry.path} is damaged or cut short: {name:.80} runs past the end of the file")


def _their_name(header: Header, name: str) -> str:
    """transformers' name for a tensor. That of a stack of experts has a place for the expert's number."""
    if found := re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name):
        layer, part, end = found.groups()
        known = _OUTSIDE if layer is None else _IN_A_LAYER | _OF_MODEL_TYPE.get(header.model_type, {})
        if part in known:
            return f"{'' if layer is None else f'model.layers.{layer}.'}{known[part]}.{end}"
    raise QsampleError(f"{header.paths[0]} has a tensor that {header.model_type} has no place for: {name:.80}")


def _expert(stack: Entry, number: int) -> Entry:
    one = stack._replace(shape=stack.shape[1:])
    return one._replace(offset=one.offset + number * _size(one))


def _row_order(header: Header, name: str, rows: int) -> Tensor | None:
    """llama.cpp's Llama rotates neighbouring rows of a head together, where transformers' pairs its two halves."""
    if header.architecture != "llama" or not re.search(r"\.attn_[qk]\.", name):
        return None
    heads = header.metadata.get("llama.attention.head_count")
    heads = header.metadata.get("llama.attention.head_count_kv", heads) if ".attn_k." in name else heads
    if not isinstance(heads, int) or heads < 1 or rows % (2 * heads):
        raise QsampleError(f"{header.paths[0]} is damaged: the rows of {name} are not those of {heads!r:.20} heads")
    return torch.arange(rows).view(heads, -1, 2).transpose(1, 2).flatten()


def _bytes(entry: Entry) -> Tensor:
    data = np.fromfile(entry.path, np.uint8, _size(entry), offset=entry.offset)
    return torch.from_numpy(data).view(*entry.shape[:-1], -1)


def _plain(entry: Entry, order: Tensor | None, is_shifted: bool) -> Tensor:
    """Gemma's norms are stored with the one that transformers adds to them."""
    half = {"F16": torch.float16, "BF16": torch.bfloat16}.get(_type_name(entry))
    tensor = floats(entry) if half is None else _bytes(entry).view(half)
    tensor = tensor if order is None else tensor[order]
    return tensor.float() - 1 if is_shifted else tensor


def _matrix(entry: Entry, order: Tensor | None) -> Matrix:
    kind = _type_name(entry)
    matrix = _integers(entry, kind) if kind in ("Q4_0", "Q5_0", "Q8_0") else Matrix.of_floats(kind, floats(entry))
    return matrix if order is None else matrix.with_rows(order)


def _integers(entry: Entry, kind: str) -> Matrix:
    """A block of 32 weights begins with a float16 scale. A byte's two halves lie 16 weights apart."""
    bits, blocks = int(kind[1]), _bytes(entry).view(entry.shape[0], entry.shape[1] // 32, -1)
    if bits == 8:
        values = blocks[..., 2:].view(torch.int8)
    else:
        fields = torch.cat([blocks[..., -16:] & 15, blocks[..., -16:] >> 4], -1)
        values = signed(fields | unpack(blocks[..., 2:6], 1) << 4 if bits == 5 else fields, bits)
    return in_blocks(kind, values.flatten(1), blocks[..., :2].contiguous().view(torch.float16)[..., 0], bits=bits)
