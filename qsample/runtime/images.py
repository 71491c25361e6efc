"""The images in a prompt: where each one's tiles lie, and their embeddings once they have been computed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from qsample.bundle.vision import Vision
from qsample.errors import ParameterError, QsampleError
from qsample.signature import IMAGE_EMBEDDINGS, IMAGE_REMAINING

if TYPE_CHECKING:
    from qsample.images.picture import Picture


@dataclass(eq=False)
class Tile:
    start: int  # the position of its first token
    end: int
    picture: "Picture"
    number: int  # among the picture's tiles
    embeddings: np.ndarray | None = None  # [tokens, H]

    @property
    def identity(self) -> tuple[int, bytes, int]:
        return self.start, self.picture.digest, self.number


@dataclass(eq=False)
class Images:
    """The tiles of one prompt, in order. All the prompt's samples share them."""

    tiles: Sequence[Tile] = ()
    are_whole: bool = False  # whether a step must take all that is left of a tile
    failure: QsampleError | None = None  # of the encoder
    cut: "tuple[Picture, list[np.ndarray]] | None" = field(default=None, repr=False)  # the picture being encoded

    def next_to_encode(self, fed: int) -> Tile | None:
        """The first tile that a request needs, which has been fed this many tokens."""
        return next((tile for tile in self.tiles if tile.end > fed and tile.embeddings is None), None)

    def chunk(self, fed: int, count: int) -> int:
        """How many of the next `count` tokens a step may take."""
        if self.are_whole:
            for tile in self.tiles:
                if tile.start < fed + count < tile.end:
                    return max(0, tile.start - fed)
        return count

    def inputs(self, fed: int, count: int) -> dict[str, np.ndarray]:
        """The graph's inputs for the next `count` tokens, each [count, width], or none if they are all text."""
        given: dict[str, np.ndarray] = {}
        for tile in self.tiles:
            if (start := max(tile.start, fed)) < (end := min(tile.end, fed + count)):
                assert tile.embeddings is not None
                widths = {IMAGE_EMBEDDINGS: tile.embeddings.shape[1], IMAGE_REMAINING: 1}
                given = given or {name: np.zeros((count, width), np.float32) for name, width in widths.items()}
                given[IMAGE_EMBEDDINGS][start - fed : end - fed] = tile.embeddings[
                    start - tile.start : end - tile.start
                ]
                given[IMAGE_REMAINING][start - fed : end - fed, 0] = tile.end - np.arange(start, end)
        return given

    def first_difference(self, other: "Images", limit: int) -> int:
        """The first position at which the two prompts have different images, or `limit` if that comes sooner."""
        if other is self or not (self.tiles or other.tiles):
            return limit
        differing = {tile.identity for tile in self.tiles} ^ {tile.identity for tile in other.tiles}
        return min([limit, *(start for start, *_ in differing)])

    def beginning_within(self, start: int, end: int) -> tuple[bytes, ...]:
        return tuple(tile.picture.digest for tile in self.tiles if start <= tile.start < end)


NO_IMAGES = Images()


def placed(pictures: Sequence["Picture"], ids: list[int], vision: Vision | None) -> Images:
    """Find each tile's tokens in a prompt. The image token with no image behind it would mean nothing to the model."""
    if vision is None or not (pictures or vision.token_id in ids):
        if pictures:
            raise ParameterError("this prompt has images, and is from another model", field="prompt")
        return NO_IMAGES
    from qsample.images.tiles import tile_count

    numbered = [(picture, number) for picture in pictures for number in range(tile_count(vision, picture.size))]
    positions, length = [at for at, token in enumerate(ids) if token == vision.token_id], vision.tile_tokens
    starts, lasts = positions[::length], positions[length - 1 :: length]
    if len(positions) != len(numbered) * length or [last + 1 - length for last in lasts] != starts:
        raise ParameterError(
            f"the prompt has the token {vision.token} {len(positions)} times, and its images need "
            f"{len(numbered) * length}. Give each image as a part of a message, and do not cut a prompt within one.",
            field="prompt",
        )
    tiles = [Tile(start, start + length, *each) for start, each in zip(starts, numbered, strict=True)]
    return Images(tiles, vision.sees_ahead)
