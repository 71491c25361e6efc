"""What the host uploads for a step, as kernels/cuda/step.cuh reads it, and the bucket that the step falls in."""

import struct
from typing import NamedTuple

import numpy as np

from qsample.backends.native_cuda.launches import divide_up, power_of_two
from qsample.kernels.host import Run
from qsample.signature import MAX_CHUNK, MAX_DRAFTS

FEW = 8  # the tokens that a tensor core takes at once
COUNT_AT = {"tokens": 4, "picks": 8}  # the bytes before each count
_HEADER = struct.Struct("9i")


class Bucket(NamedTuple):
    """The most that the steps of one graph have. The kernels read the true counts from the step."""

    runs: int
    tokens: int
    picks: int
    is_decoding: bool  # whether every run is one token
    scores: bool

    @classmethod
    def of(cls, tokens: int, slots: int, positions: int, is_decoding: bool = False, scores: bool = False) -> "Bucket":
        """`positions` is the most that a run samples."""
        tokens = 1 if tokens == 1 else max(FEW, power_of_two(tokens))
        picks = tokens if scores else min(tokens, slots * positions)
        return cls(min(tokens, slots), tokens, picks, is_decoding, scores)


def usual_buckets(slots: int, positions: int) -> list[Bucket]:
    """Those of every step that the engine makes, unless it scores. The largest comes first."""
    kinds = [(MAX_CHUNK + slots * positions, 2, False), (slots, 1, True)]
    found = {
        Bucket.of(1 << power, slots, positions, is_decoding)
        for most, least, is_decoding in kinds
        for power in range(least - 1, power_of_two(most).bit_length())
    }
    return sorted(found, key=lambda bucket: (bucket.tokens, bucket.is_decoding), reverse=True)


class Step(NamedTuple):
    """A step's lists, which are all int32 and no longer than it needs."""

    runs: np.ndarray  # [runs, the fields of a Run]
    ids: np.ndarray
    picks: int
    mask_index: np.ndarray  # [runs, positions]
    targets: np.ndarray | None = None

    def packed(self, stops: int, biases: int, masks: np.ndarray) -> np.ndarray:
        """`stops` and `biases` are how long each slot's lists are, and `masks` is the table of token masks."""
        lists = [self.ids.tobytes(), b"" if self.targets is None else self.targets.tobytes(), b"", b""]
        if used := int(self.mask_index.max()) + 1:
            bits = np.packbits(masks[:used], axis=1, bitorder="little")
            lists[2:] = self.mask_index.tobytes(), np.pad(bits, [(0, 0), (0, -bits.shape[1] % 4)]).tobytes()
        places, at = [], _HEADER.size + self.runs.nbytes
        for each in lists:
            places.append(at // 4 if each else 0)
            at += len(each)
        header = _HEADER.pack(len(self.runs), len(self.ids), self.picks, stops, biases, *places)
        return np.frombuffer(b"".join([header, self.runs.tobytes(), *lists]), np.uint8)


def most_bytes(slots: int, positions: int, vocab: int) -> int:
    of_a_slot = len(Run._fields) + 2 * (MAX_CHUNK + MAX_DRAFTS) + positions * (1 + divide_up(vocab, 32))
    return _HEADER.size + 4 * slots * of_a_slot
