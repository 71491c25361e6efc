"""Give scratch buffers their addresses. Steps run one after another, so all the graphs of a model share the memory."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from qsample.backends.native_cuda.launches import Buffer, Launch, Pointer


class Workspace:
    def __init__(self, allocate: Callable[[int], int]) -> None:
        self._allocate = allocate
        self._blocks: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # by a row's bytes: rows, address

    def place(self, launches: Sequence[Launch], outputs: Sequence[Buffer]) -> None:
        """A buffer is free from the launch after its last. Place the largest graph first, and the others fit in it."""
        used = [
            dict.fromkeys(
                each.buffer for each in launch.arguments() if isinstance(each, Pointer) and each.buffer.is_scratch
            )
            for launch in launches
        ]
        last = {buffer: number for number, buffers in enumerate(used) for buffer in buffers}
        last |= dict.fromkeys(outputs, len(launches))
        taken: set[int] = set()
        for number, buffers in enumerate(used):
            for buffer in buffers:
                buffer.address = buffer.address or self._free_block(buffer, taken)
                taken.add(buffer.address)
            taken -= {buffer.address for buffer in buffers if last[buffer] == number}

    def _free_block(self, buffer: Buffer, taken: set[int]) -> int:
        blocks = self._blocks[buffer.row_bytes]
        fitting = [(rows, address) for rows, address in blocks if rows >= buffer.rows and address not in taken]
        if not fitting:
            blocks.append((buffer.rows, self._allocate(buffer.rows * buffer.row_bytes)))
        return min(fitting or blocks[-1:])[1]
