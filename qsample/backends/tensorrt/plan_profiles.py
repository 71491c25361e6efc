"""The ranges of shapes that a plan is built for. TensorRT sizes its workspace for the greatest of them."""

from typing import NamedTuple

from qsample.bundle import Manifest
from qsample.bundle.manifest import SCORE, STEP
from qsample.limits import MAX_LIST
from qsample.options import PORTABLE
from qsample.signature import BATCH, BIASES, MASKS, POSITIONS, SEQUENCE, STOPS

PREFILL, DECODE, DRAFTS = range(3)  # the indices of a plan's optimization profiles
PREFILL_ROWS = 2  # the scheduler puts at most this many whole chunks of tokens in a run

Range = tuple[int, int, int]  # least, typical, greatest
Shapes = dict[str, tuple[tuple[int, ...], ...]]  # the least, typical and greatest shape of each dynamic input


class Sizes(NamedTuple):
    rows: Range
    width: Range
    positions: Range

    def takes(self, rows: int, width: int) -> bool:
        return rows <= self.rows[-1] and width <= self.width[-1]


def profile_sizes(manifest: Manifest, max_slots: int, name: str) -> list[Sizes]:
    """The sizes of the profiles that the graph `name` needs, in the order PREFILL, DECODE, DRAFTS."""
    options, chunk = manifest.options, manifest.max_chunk
    positions, one, full = options.speculative_tokens + 1, (1, 1, 1), (1, max_slots, max_slots)
    prefill = Sizes((1, 1, max_slots), (1, min(128, chunk), chunk), (1, 1, positions))
    few_rows, purpose = (1, 1, min(PREFILL_ROWS, max_slots)), manifest.graph_details[name].purpose
    if purpose == SCORE:
        return [prefill._replace(rows=few_rows)]
    if purpose != STEP or options.prefill_length:
        return [prefill]
    decode = Sizes(full, one, one)
    # Other programs may prefill every row of a plan of model.onnx, and a sampler's rows cost little.
    if name == PORTABLE or manifest.kind == "sampler" or options.batch_size:
        return [prefill, decode]
    prefill = prefill._replace(rows=few_rows)
    drafts = Sizes(full, (1, positions, positions), (1, positions, positions))
    return [prefill, decode, drafts] if options.speculative_tokens else [prefill, decode]


def profiles(manifest: Manifest, max_slots: int, name: str = PORTABLE) -> list[Shapes]:
    masks = max_slots * (manifest.options.speculative_tokens + 1)
    lists = {BIASES: (1, 1, MAX_LIST), STOPS: (1, 1, MAX_LIST), MASKS: (1, 1, masks)}

    def shapes(sizes: Sizes) -> Shapes:
        ranges = {BATCH: sizes.rows, SEQUENCE: sizes.width, POSITIONS: sizes.positions, **lists}
        return {
            port.name: tuple(zip(*(ranges[a] if isinstance(a, str) else (a,) * 3 for a in port.shape), strict=True))
            for port in manifest.graph_details[name].signature.graph_inputs
            if any(isinstance(axis, str) for axis in port.shape)
        }

    return [shapes(sizes) for sizes in profile_sizes(manifest, max_slots, name)]
