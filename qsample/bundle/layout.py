"""The layout of a graph's retained state: what a slot costs, which part of it is live, and whether it can go back."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from qsample.errors import QsampleError
from qsample.signature import MAX_CHUNK, MAX_DRAFTS, Port, Role

SCRATCH_ROWS = 3  # float32 copies of a row of logits that a step holds at once
_ITEM_BYTES = {"bool": 1, "float16": 2, "bfloat16": 2, "float32": 4, "int32": 4, "int64": 8}


def row_shape(port: Port) -> tuple[int, ...]:
    """The shape of one slot's part of a tensor."""
    return tuple(int(size) for size in port.shape[1:])


def row_bytes(port: Port) -> int:
    return math.prod(row_shape(port)) * _ITEM_BYTES[port.dtype]


def cache_length(max_context: int) -> int:
    """The positions in a cache: the context, and room after it for a padded chunk so that no write overruns."""
    return max_context + min(max_context, MAX_CHUNK) - 1


def ring_length(window: int, granule: int) -> int:
    """The positions in a ring cache: a window, a chunk and drafts, rounded up to a multiple of `granule`."""
    return -(-(window + MAX_CHUNK + MAX_DRAFTS) // granule) * granule


class Span(NamedTuple):
    """The part of a slot's row that holds its first `length` positions: all of it, if it has no time axis."""

    port: Port
    length: int

    @property
    def steps(self) -> int:
        """The span's length along the time axis."""
        return min(-(-self.length // self.port.time_step), int(self.port.shape[self.port.time_axis or 0]))

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index that selects the span from a slot's row."""
        axis = self.port.time_axis
        return () if axis is None else (*[slice(None)] * (axis - 1), slice(self.steps))

    @property
    def extent(self) -> int:
        """The bytes from the row's start to the span's end. On a device one long copy beats one for each head."""
        port = self.port
        if port.time_axis is None:
            return row_bytes(port)
        capacity, *entry = row_shape(port)[port.time_axis - 1 :]
        return row_bytes(port) - (capacity - self.steps) * math.prod(entry) * _ITEM_BYTES[port.dtype]


class Layout:
    def __init__(self, ports: Sequence[Port]) -> None:
        self.ports = tuple(ports)
        self.history = tuple(port for port in ports if port.role == Role.HISTORY)

    def live(self, length: int) -> list[Span]:
        """The state that a slot holds after `length` tokens, even outside a window, since the slot may be rewound."""
        return [Span(port, length) for port in self.ports if length or port.time_axis is None]

    @property
    def can_rewind(self) -> bool:
        """Whether a slot can take its latest tokens back, given only the history of those before them."""
        return all(port.role in (Role.HISTORY, Role.CACHE, Role.FIXED) for port in self.ports)

    def earliest(self, reach: int) -> int:
        """The least length that a slot can go on from, once it has been fed as far as `reach`."""
        if not self.can_rewind:
            return reach
        rings = ((port.ring, port.window or 0) for port in self.ports if port.ring is not None)
        return max((reach - back for back, window in rings if reach > window + back), default=0)

    @property
    def logits_bytes(self) -> int:
        """The size of one position's logits. It is 0 for a pipeline stage before the last."""
        return row_shape(self.history[0])[0] * _ITEM_BYTES["float32"] if self.history else 0

    @property
    def slot_bytes(self) -> int:
        return sum(map(row_bytes, self.ports)) + SCRATCH_ROWS * self.logits_bytes

    def check_fits(self, slots: int, free: int, where: str, copies: Sequence[Port] = ()) -> None:
        """Refuse more slots than fit in `free` bytes. `copies` lists each extra copy that the back end keeps."""
        each = self.slot_bytes + sum(map(row_bytes, copies))
        if slots * each > free:
            raise QsampleError(
                f"{slots} slots need {slots * each / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB of {where} memory is "
                f"free: {free // each} slots would fit. Use fewer, or export with a smaller --max-context.",
                field="slots",
            )
