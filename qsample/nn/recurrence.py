"""The state of a hybrid's other layers: a short convolution's last inputs, and linear attention's matrix.

transformers keeps each of those recurrences in a function beside the model. These stand in for them during a step.
The state is float32. A row at position 0 starts from zeros, and padding leaves no trace.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qsample.nn.markers import normalize
from qsample.nn.step import Step, current_step
from qsample.signature import Recurrent

CONVOLVE = "Convolve"  # (x [B, S, channels], state, the Conv1d's weight, any bias) -> (result, state)
RECUR = "Recur"  # (query, key, value, decay, state, any rate), each token's flat -> (result, state)
CONVOLUTION, SCANS = "causal_conv1d_forward", ("torch_chunk_gated_delta_rule", "mamba2_scan_forward")


def _zeroed_if_fresh(step: Step, state: Tensor) -> Tensor:
    is_fresh = (step.start == 0) & (step.counts[:, 0] > 0)
    return torch.where(is_fresh.view(-1, *[1] * (state.ndim - 1)), 0, state)


def _marked(name: str, given: list[Tensor], result: Tensor, state: Tensor) -> list[Tensor]:
    shapes, dtypes = [result.shape, state.shape], [torch.float32] * 2
    return list(torch.onnx.ops.symbolic_multi_out(f"qsample::{name}", given, shapes=shapes, dtypes=dtypes))


def _convolve(step: Step, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve each channel of `x` [B, S, channels] with its latest inputs, which the slot's state holds."""
    channels, _, taps = weight.shape
    at = step.claim(Recurrent("conv_state", (taps - 1, channels)), bias is None)
    if step.is_probing:
        return x
    if torch.onnx.is_in_onnx_export():
        given = [x, step.state[at], weight, *([] if bias is None else [bias])]
        result, step.state[at] = _marked(CONVOLVE, given, x, step.state[at])
        return result
    joined = torch.cat([_zeroed_if_fresh(step, step.state[at]), x], 1)
    latest = step.counts.long() + torch.arange(taps - 1, device=x.device)
    step.state[at] = joined.gather(1, latest[..., None].expand(-1, -1, channels))
    result = (joined.unfold(1, taps, 1) * weight[:, 0].float()).sum(-1)
    return result if bias is None else result + bias.float()


def _recur(step: Step, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor | None) -> Tensor:
    """Each token fades its head's matrix by exp(`decay`), adds its key times its value, and reads it by its query.

    With a `rate`, that is the delta rule: what is added is so much of what the matrix fails to recall of the value.
    The first three are [B, S, heads, size], where heads may share a query and a key, and the others [B, S, heads].
    """
    heads, key_heads = value.shape[2], key.shape[2]
    at = step.claim(Recurrent("recurrent_state", (heads, key.shape[3], value.shape[3])), key_heads, rate is None)
    if step.is_probing:
        return value
    if torch.onnx.is_in_onnx_export():
        flat = [each.flatten(2) for each in (query, key, value)]
        given = [*flat, decay, step.state[at], *([] if rate is None else [rate])]
        result, step.state[at] = _marked(RECUR, given, flat[2], step.state[at])
        return result.unflatten(2, (heads, -1))
    query, key = (each.repeat_interleave(heads // key_heads, 2)[..., None] for each in (query, key))
    matrix, results = _zeroed_if_fresh(step, step.state[at]), []
    for token in range(value.shape[1]):
        faded, added = matrix * decay[:, token, :, None, None].exp(), value[:, token, :, None]
        if rate is not None:
            added = rate[:, token, :, None, None] * (added - key[:, token].mT @ faded)
        matrix = torch.where(token < step.counts[..., None, None], faded + key[:, token] * added, matrix)
        results.append((query[:, token].mT @ matrix)[:, :, 0])
    step.state[at] = matrix
    return torch.stack(results, 1)


def _convolution(step: Step, conv: nn.Conv1d, x: Tensor, *_: Any, activation: str | None = None, **__: Any) -> Tensor:
    from transformers.activations import ACT2FN

    result = _convolve(step, x.transpose(1, 2).float(), conv.weight, conv.bias).to(x.dtype)
    return (result if activation is None else ACT2FN[activation](result)).transpose(1, 2)


def _delta_rule(
    step: Step, query: Tensor, key: Tensor, value: Tensor, *, g: Tensor, beta: Tensor, **rest: Any
) -> tuple[Tensor, None]:
    query, key = query.float(), key.float()
    if rest.get("use_qk_l2norm_in_kernel"):
        size = query.shape[-1]  # scaling to a length of 1 is an RMSNorm
        scale = torch.full([size], size**-0.5, device=query.device)
        query, key = (normalize(x, scale, 1e-6 / size) for x in (query, key))
    result = _recur(step, query * query.shape[-1] ** -0.5, key, value.float(), g.float(), beta.float())
    return result.to(value.dtype), None


def _state_space(
    step: Step, mixer: Any, x: Tensor, into: Tensor, out_of: Tensor, dt: Tensor, *_: Any, **__: Any
) -> Tensor:
    """Mamba-2's scan is linear attention whose query and key are its matrices C and B."""
    dt = nn.functional.softplus(dt.float() + mixer.dt_bias.float())
    if tuple(mixer.time_step_limit) != (0, float("inf")):
        dt = dt.clamp(*mixer.time_step_limit)
    x = x.float().unflatten(2, (mixer.num_heads, -1))
    query, key = (each.float().unflatten(2, (mixer.n_groups, -1)) for each in (out_of, into))
    result = _recur(step, query, key, x * dt[..., None], dt * -mixer.A_log.float().exp(), None)
    return (result + x * mixer.D.float()[:, None]).flatten(2)


def use_slot_state(model: nn.Module) -> None:
    """Make the model's recurrences use each slot's state during a step. Outside one, transformers' own still run."""
    ours: dict[str, Callable[..., Any]] = {CONVOLUTION: _convolution, SCANS[0]: _delta_rule, SCANS[1]: _state_space}
    for names in (vars(sys.modules[name]) for name in {type(module).__module__ for module in model.modules()}):
        for name in ours.keys() & names.keys():
            if not isinstance(names[name], functools.partial):
                names[name] = functools.partial(_dispatch, ours[name], names[name])


def _dispatch(ours: Callable[..., Any], theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    step = current_step()
    return theirs(*args, **kwargs) if step is None else ours(step, *args, **kwargs)
