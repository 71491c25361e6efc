"""Cut an image into the tiles that an encoder takes, and write the text that stands for it in a prompt."""

import math
from string import Template

import numpy as np
from PIL import Image

from qsample.bundle.vision import Vision
from qsample.images.picture import MAX_PIXELS

Size = tuple[int, int]  # width and height


def tile_count(vision: Vision, size: Size) -> int:
    return math.prod(_grid(vision, size)) + 1


def text_for(vision: Vision, size: Size) -> str:
    """The text that replaces an image's placeholder: any grid of its parts, row by row, and then the whole."""
    (columns, rows), tokens = _grid(vision, size), vision.token * vision.tile_tokens
    before_part = Template(vision.before_part or "")
    lines = [
        "".join(before_part.safe_substitute(row=row + 1, column=column + 1) + tokens for column in range(columns))
        for row in range(rows)
    ]
    return "\n".join([*lines, "", ""] if lines else []) + vision.before + tokens + vision.after


def tiles_of(vision: Vision, image: Image.Image) -> list[np.ndarray]:
    """An RGB image's tiles, each uint8 [edge, edge, 3], in the order of `text_for`."""
    edge, resample, (columns, rows) = vision.tile_edge, Image.Resampling(vision.resample), _grid(vision, image.size)
    if vision.background is not None:
        image = image.reduce(math.ceil(max(image.size) / math.isqrt(MAX_PIXELS)))  # or a strip would take gigabytes
        side = max(image.size)
        square = Image.new("RGB", (side, side), vision.background)
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        image = square
    if vision.shortest_edge:
        width, height = (int(vision.shortest_edge * side / min(image.size)) for side in image.size)
        image = _tile_at(image.resize((width, height), resample), (width - edge) // 2, (height - edge) // 2, edge)
    if vision.longest_edge:
        image = image.resize(_scaled(image.size, vision.longest_edge), resample)
    if columns:
        image = image.resize((columns * edge, rows * edge), resample)
    parts = [_tile_at(image, column * edge, row * edge, edge) for row in range(rows) for column in range(columns)]
    return [np.asarray(tile) for tile in (*parts, image.resize((edge, edge), resample))]


def _tile_at(image: Image.Image, left: int, top: int, edge: int) -> Image.Image:
    return image.crop((left, top, left + edge, top + edge))


def _shorter_side(size: Size, longer: int) -> int:
    """The other side, once the longer one is scaled. It is rounded as in transformers, since the grid depends on it."""
    aspect = size[0] / size[1]
    return int(longer / aspect if aspect >= 1 else longer * aspect)


def _scaled(size: Size, longer: int) -> Size:
    shorter = _shorter_side(size, longer)
    shorter = max(1, shorter + shorter % 2)
    return (longer, shorter) if size[0] >= size[1] else (shorter, longer)


def _grid(vision: Vision, size: Size) -> Size:
    """The columns and rows of an image's parts. It has none if it is not cut up, or if one tile holds it."""
    if vision.before_part is None or not vision.longest_edge:
        return 0, 0
    size = _scaled(size, vision.longest_edge)
    along = math.ceil(max(size) / vision.tile_edge)
    across = max(1, math.ceil(_shorter_side(size, along * vision.tile_edge) / vision.tile_edge))
    return (0, 0) if along == 1 else (along, across) if size[0] >= size[1] else (across, along)
