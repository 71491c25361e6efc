"""What a bundle's manifest says of a model that takes images: how to cut one into tiles, and the text around them."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

MAX_EDGE = 4096  # of an image once it has been resized, in pixels
Edge = Annotated[int, Meta(ge=1, le=MAX_EDGE)]
Byte = Annotated[int, Meta(ge=0, le=255)]


@dataclass(frozen=True)
class Vision:
    """A *tile* is a square picture of the size that the encoder takes. An image becomes one tile, or several."""

    placeholder: str  # the special token that a chat template writes for an image
    token: str  # the special token whose embedding a tile's embeddings replace
    token_id: int
    tile_tokens: Annotated[int, Meta(ge=1, le=1 << 16)]  # how many of those tokens a tile takes
    tile_edge: Edge
    resample: Annotated[int, Meta(ge=0, le=5)]  # Pillow's number for the filter of every resize
    # The steps from an image to its tiles, in order. What they leave is then stretched to a tile.
    background: tuple[Byte, Byte, Byte] | None = None  # pad it to a square with this colour
    shortest_edge: Edge | None = None  # scale it to this, and keep the tile at its centre
    longest_edge: Edge | None = None  # scale it to this
    before_part: str | None = None  # cut it into a grid of tiles too, each after this text, with `$row` and `$column`
    # The text around the tile of the whole image.
    before: str = ""
    after: str = ""
    sees_ahead: bool = False  # whether a tile's tokens attend to its later ones too, and so must share a step
