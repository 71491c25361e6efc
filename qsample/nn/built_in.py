"""The built-in processors in their order. A row that uses any of them takes the dense path, which applies them."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from qsample.nn import bands, noise, repeats
from qsample.nn.filters import OFF, Filters, normalise
from qsample.nn.penalties import Penalties, penalise
from qsample.nn.primitives import Tensors, while_any
from qsample.nn.sequence import Past
from qsample.params import BUILT_IN_PORTS

COIN = (1 << 23) - 1  # the id whose noise decides whether XTC acts. No token and no dense draw has it


class BuiltIn(NamedTuple):
    """What they need of each slot. Every tensor is [B, 1 or T, N]."""

    values: dict[str, Tensor]  # their inputs
    is_on: dict[str, Tensor]  # by the name of each one that the sampler has
    past: Past | None
    filters: Filters  # as they are ahead of XTC, where a temperature of 0 is not yet greedy

    def any_on(self, *names: str) -> Tensor:
        """Whether each slot uses one of these, or with no names, any at all."""
        return reduce(lambda a, b: a | b, (on for name, on in self.is_on.items() if name in names or not names))


def read(
    inputs: Mapping[str, Tensor], names: tuple[str, ...], past: Past | None, vocab: int, max_top_k: int
) -> BuiltIn:
    own = {name: inputs[name][:, None] for processor in names for name in BUILT_IN_PORTS[processor]}

    def of(name: str) -> Tensor:
        return inputs[name][:, None]

    temperature = of("temperature")
    warm = torch.where(temperature > 0, temperature, 1.0)
    filters = normalise(warm, of("top_k"), of("top_p"), of("min_p"), vocab, max_top_k)
    is_penalised = (of("repetition_penalty") != 1) | (of("presence_penalty") != 0) | (of("frequency_penalty") != 0)
    tests: dict[str, Callable[[], Tensor]] = {
        "repeat_last_n": lambda: (of("repeat_last_n") >= 0) & is_penalised,
        "dry": lambda: (of("dry_multiplier") > 0) & (of("dry_base") >= 1) & (of("dry_penalty_last_n") != 0),
        "top_n_sigma": lambda: of("top_n_sigma") > 0,
        "typical_p": lambda: (of("typical_p") < 1) & (temperature > 0) & ~filters.greedy,
        "xtc": lambda: (of("xtc_probability") > 0) & (of("xtc_threshold") <= 0.5) & ~filters.greedy,
    }
    return BuiltIn(own, {name: tests[name]() for name in names}, past, filters)


def outside_windows(by: Penalties, own: BuiltIn) -> Penalties:
    """`by`, with no penalties in the rows that have a window. `penalise_repeats` applies those."""
    if (has_window := own.is_on.get("repeat_last_n")) is None:
        return by
    return by._replace(
        repetition=torch.where(has_window, 1.0, by.repetition),
        presence=torch.where(has_window, 0.0, by.presence),
        frequency=torch.where(has_window, 0.0, by.frequency),
    )


def penalise_repeats(logits: Tensor, by: Penalties, own: BuiltIn) -> Tensor:
    """Apply the penalties within their window, and then DRY, to rows [R, 1, V]."""
    past, values = own.past, own.values
    if past is None:
        return logits

    def in_window(logits: Tensor, is_on: Tensor) -> Tensor:
        last_n = torch.where(is_on, values["repeat_last_n"], 0)
        return penalise(logits, repeats.history_in_window(past, last_n, logits), by)

    def dry(logits: Tensor, is_on: Tensor) -> Tensor:
        settings = repeats.Dry(*(values[name] for name in BUILT_IN_PORTS["dry"]))
        return logits - repeats.dry_penalties(past, settings, is_on, logits)

    return _if_on(_if_on(logits, own, "repeat_last_n", in_window), own, "dry", dry)


def narrow(
    logits: Tensor, by: Filters, own: BuiltIn, coin: Tensor, keep_top_k: Callable[[Tensor, Filters], Tensor]
) -> tuple[Tensor, Filters]:
    """Apply the filters among them to rows [R, 1, V]. Returns the logits, and the filters that are still to come."""
    values, filters = own.values, own.filters
    logits = _if_on(logits, own, "top_n_sigma", lambda x, _: bands.keep_near_peak(x, values["top_n_sigma"]))
    if not {"typical_p", "xtc"} & own.is_on.keys():
        return logits, by
    is_cut = own.any_on("typical_p", "xtc")

    def typical(logits: Tensor, is_on: Tensor) -> Tensor:
        return bands.keep_typical(logits, filters, values["typical_p"], is_on)

    def xtc(logits: Tensor, is_on: Tensor) -> Tensor:
        return bands.drop_top_choices(logits, values["xtc_threshold"], is_on & (coin <= values["xtc_probability"]))

    def likely(logits: Tensor) -> Tensor:
        return bands.keep_likely(torch.where(is_cut, keep_top_k(logits, filters), logits), filters, is_cut)

    logits = _if_on(_if_on(_if_any(is_cut, logits, likely), own, "typical_p", typical), own, "xtc", xtc)
    return logits, by._replace(
        top_k=torch.where(is_cut & ~by.greedy, OFF, by.top_k),
        top_p=torch.where(is_cut, 2.0, by.top_p),
        min_p=torch.where(is_cut, 0.0, by.min_p),
    )


def toss(round_table: Tensor, keys: Tensor) -> Tensor:
    """XTC's uniform number [R, 1, 1], which depends only on the seed and the position."""
    return noise.uniform(noise.random_bits(round_table, keys, torch.full_like(keys[..., :1], COIN)))


def _if_on(logits: Tensor, own: BuiltIn, name: str, change: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    is_on = own.is_on.get(name)
    return logits if is_on is None else _if_any(is_on, logits, lambda logits: change(logits, is_on))


def _if_any(flags: Tensor, logits: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """A loop of at most one round, since TensorRT cannot build a `Loop` inside an `If`."""

    def once(flags: Tensor, logits: Tensor) -> Tensors:
        return flags & ~flags, change(logits)

    return while_any(flags, (logits,), once)[0]
