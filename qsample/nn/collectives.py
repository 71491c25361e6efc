"""The collectives between a layer's shards. In a trace they are markers; run eagerly, they only give the shape."""

import torch
from torch import Tensor

ALL_REDUCE = "AllReduce"  # the sum of the shards' tensors
ALL_GATHER = "AllGather"  # their tensors side by side along the last axis


def all_reduce(x: Tensor, shards: int) -> Tensor:
    if not torch.onnx.is_in_onnx_export():
        return x
    return torch.onnx.ops.symbolic(f"qsample::{ALL_REDUCE}", (x,), {"shards": shards}, dtype=x.dtype, shape=x.shape)


def all_gather(x: Tensor, shards: int) -> Tensor:
    if not torch.onnx.is_in_onnx_export():
        return torch.cat([x] * shards, -1)
    shape = (*x.shape[:-1], shards * x.shape[-1])
    return torch.onnx.ops.symbolic(f"qsample::{ALL_GATHER}", (x,), {"shards": shards}, dtype=x.dtype, shape=shape)
