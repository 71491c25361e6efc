"""One shard of a model: its share of each layer by transformers' tensor-parallel plan, and of the vocabulary."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from qsample.errors import ParameterError
from qsample.exporter.quantize.model import Origin, Table
from qsample.exporter.quantize.rounding import Quantized
from qsample.nn.collectives import all_gather, all_reduce

# The styles of transformers' plan. A matrix is [out, in], so "colwise" splits its rows. Other styles split nothing.
BY_OUTPUT, GATHERED, BY_INPUT, SCATTERED = "colwise", "colwise_gather_output", "rowwise", "rowwise_split_input"
_HEADS = ("num_attention_heads", "num_key_value_heads", "num_global_key_value_heads")
_LEAST_BLOCK = 32  # the smallest block of a quantized row


def _planned(model: Any) -> Iterator[tuple[nn.Linear, str]]:
    plan = model.config.base_model_tp_plan or {}
    for path, module in model.base_model.named_modules():
        style = plan.get(re.sub(r"\.\d+\.", ".*.", path))
        if isinstance(module, nn.Linear) and style in (BY_OUTPUT, GATHERED, BY_INPUT, SCATTERED):
            yield module, style


def check_shards(config: Any, count: int) -> None:
    """Refuse a `count` of shards that does not divide the model, judging by the text model's config alone."""
    if count == 1:
        return
    with torch.device("meta"):
        planned = list(_planned(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](config)))
    if not planned:
        message = f"transformers has no tensor_parallel plan for {config.model_type}: use --pipeline-parallel"
        raise ParameterError(message, field="tensor_parallel")
    sizes = {size: name for name in _HEADS if (size := getattr(config, name, None))}
    for module, style in planned:
        sizes.setdefault(module.weight.shape[style in (BY_INPUT, SCATTERED)], "a projection's width")
    for size, name in sizes.items():
        if size % count:
            allowed = [str(each) for each in range(2, min(sizes) + 1) if not any(size % each for size in sizes)]
            advice = f"use {' or '.join(allowed)}" if allowed else "use --pipeline-parallel"
            message = f"tensor_parallel is {count}, which does not divide {name} ({size}): {advice}"
            raise ParameterError(message, field="tensor_parallel")


@contextmanager
def shard_of(model: Any, quantized: Table, index: int, count: int) -> Iterator[Table]:
    """Make `model` shard `index` for the block, and yield its slice of `quantized`, so that all splits round alike."""
    if count == 1:
        yield quantized
        return
    with ExitStack() as undo:
        shard = _Shard(model, dict(quantized), index, count, undo)
        for module, style in _planned(model):
            shard.split_linear(module, style)
        for module in filter(_has_plain_experts, model.modules()):
            shard.split_experts(module)
        shard.split_table(model.get_input_embeddings())
        shard.split_linear(model.get_output_embeddings(), GATHERED)
        yield shard.quantized


def _has_plain_experts(module: Any) -> bool:
    """Whether `module` holds unbiased experts whose first matrix has all the gate's rows and then the others."""
    return hasattr(module, "_apply_gate") and module.has_gate and not (module.has_bias or module.is_transposed)


class _Shard:
    def __init__(self, model: Any, quantized: Table, index: int, count: int, undo: ExitStack) -> None:
        self.quantized, self._index, self._count, self._undo = quantized, index, count, undo
        self._names = list(model.named_parameters(remove_duplicate=False))
        self._parts: dict[Tensor, nn.Parameter] = {}  # a tied matrix stays tied

    def split_linear(self, module: Any, style: str) -> None:
        (rows, columns), count = module.weight.shape, self._count
        if style in (BY_OUTPUT, GATHERED):
            for name in ("weight", "bias"):
                self._keep_rows(module, name, self._share(rows))
            if style == GATHERED:
                self._wrap(module, lambda forward, x: _first(all_gather(forward(x), count), rows))
            return
        own = self._share(columns)
        self._keep_columns(module, "weight", own)

        def summed(_: Any, x: Tensor) -> Tensor:
            x = x[..., own.start : own.stop] if style == SCATTERED else x
            total = all_reduce(nn.functional.linear(x, module.weight), count)
            return total if module.bias is None else total + module.bias

        self._wrap(module, summed)

    def split_experts(self, module: Any) -> None:
        width = module.down_proj.shape[2]
        if width % self._count == 0:
            own = self._share(width)
            self._keep_rows(module, "gate_up_proj", own, range(width + own.start, width + own.stop))
            self._keep_columns(module, "down_proj", own)
            self._wrap(module, lambda forward, *args, **kwargs: all_reduce(forward(*args, **kwargs), self._count))

    def split_table(self, module: Any) -> None:
        """Split an embedding table by token. A shard gives zeros for the other shards' tokens."""
        own = self._share(len(module.weight))
        self._keep_rows(module, "weight", own)
        self._set(module, "padding_idx", None)

        def look_up(forward: Any, ids: Tensor) -> Tensor:
            places = (ids - own.start).clamp(0, len(own) - 1)
            return all_reduce(torch.where((places + own.start == ids)[..., None], forward(places), 0), self._count)

        self._wrap(module, look_up)

    def _share(self, size: int) -> range:
        """This shard's range of `size` rows or columns. The last shard's may pass the end of a vocabulary."""
        each = -(-size // self._count)
        return range(self._index * each, (self._index + 1) * each)

    def _keep_rows(self, module: nn.Module, name: str, *spans: range) -> None:
        def take(x: Tensor) -> Tensor:
            axis = max(x.ndim - 2, 0)
            rows = torch.tensor([row for span in spans for row in span]).clamp(max=x.shape[axis] - 1)
            return x.index_select(axis, rows)

        self._keep(module, name, take, lambda whole: whole.with_blocks(take(whole.values), take))

    def _keep_columns(self, module: nn.Module, name: str, own: range) -> None:
        def take(x: Tensor) -> Tensor:
            return x[..., own.start : own.stop].contiguous()

        def of_quantized(whole: Quantized) -> Quantized | None:
            if whole.values.dtype != torch.int8:  # fp8 has a scale for each row
                return whole._replace(values=take(whole.values))
            block = whole.block if len(own) % whole.block == 0 else _LEAST_BLOCK
            if len(own) % block:  # it keeps its rounded values, at full width
                return None
            blocks = torch.arange(own.start, own.stop, block) // whole.block
            return whole.with_blocks(take(whole.values), lambda by_block: by_block[:, blocks])

        self._keep(module, name, take, of_quantized)

    def _keep(
        self,
        module: nn.Module,
        name: str,
        take: Callable[[Tensor], Tensor],
        of_quantized: Callable[[Quantized], Quantized | None],
    ) -> None:
        if (whole := getattr(module, name)) is None:
            return
        if whole not in self._parts:
            self._parts[whole] = nn.Parameter(take(whole), requires_grad=False)
            names = [path for path, parameter in self._names if parameter is whole]
            for expert in range(len(whole)) if whole.ndim == 3 else [None]:
                origins = [Origin(path, expert) for path in names]
                found = [self.quantized.pop(origin) for origin in origins if origin in self.quantized]
                if found and (part := of_quantized(found[0])) is not None:
                    self.quantized |= dict.fromkeys(origins, part)
        self._set(module, name, self._parts[whole])

    def _set(self, module: nn.Module, name: str, value: Any) -> None:
        self._undo.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, value)

    def _wrap(self, module: nn.Module, wrapper: Callable[..., Tensor]) -> None:
        forward = module.forward
        module.forward = lambda *args, **kwargs: wrapper(forward, *args, **kwargs)
        self._undo.callback(delattr, module, "forward")


def _first(x: Tensor, columns: int) -> Tensor:
    return x if x.shape[-1] == columns else x[..., :columns]
