"""Read an image as people have it: upright, in RGB, and within limits that are checked before it is decoded."""

import base64
import hashlib
import io
import os
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, UnidentifiedImageError

from qsample.errors import ParameterError, first_line

MAX_IMAGES = 16  # in one conversation
MAX_PIXELS = 1 << 26
MAX_ASPECT = 200  # the longer side over the shorter. Scaling the shorter side up must not make a huge image
MAX_FILE_BYTES = 1 << 27
FORMATS = ("PNG", "JPEG", "WEBP")
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE"}
_TURNS[8] = "ROTATE_90"
_decoders = threading.BoundedSemaphore(2)  # a small file can hold a large image, so few are decoded at once


@dataclass(frozen=True)
class Picture:
    """An image that is known to decode. A file is kept as its bytes, since a waiting request should hold little."""

    source: bytes | Image.Image = field(repr=False)
    size: tuple[int, int]  # width and height, upright
    digest: bytes

    def decoded(self) -> Image.Image:
        return _upright_rgb(_opened(self.source)) if isinstance(self.source, bytes) else self.source


def read_picture(given: Any, name: str, field: str = "messages") -> Picture:
    """Check a PIL image, a file's bytes, a `Path` or a data URL. An error calls it `name`."""
    if isinstance(given, Picture):
        return given
    try:
        source = given if isinstance(given, Image.Image) else _bytes_of(given)
        image = _opened(source) if isinstance(source, bytes) else source
        _check_size(*image.size)
        with _decoders:
            image = _upright_rgb(image)
    except UnidentifiedImageError:
        raise ParameterError(f"{name} is not a PNG, JPEG or WebP image", field=field) from None
    except Image.DecompressionBombError:
        raise ParameterError(f"{name} has more than {MAX_PIXELS} pixels. Scale it down.", field=field) from None
    except Exception as error:  # Pillow has many kinds for a damaged file
        reason = getattr(error, "strerror", None) or first_line(error)
        raise ParameterError(f"cannot read {name}: {reason}", field=field) from error
    if isinstance(source, bytes):
        return Picture(source, image.size, hashlib.sha256(b"file" + source).digest())
    return Picture(image, image.size, hashlib.sha256(str(image.size).encode() + image.tobytes()).digest())


def _bytes_of(given: Any) -> bytes:
    """A string is never a file's name or an address, since a program may be passing on a stranger's messages."""
    if isinstance(given, os.PathLike):
        with Path(given).expanduser().open("rb") as file:
            given = file.read(MAX_FILE_BYTES + 1)
    elif isinstance(given, str):
        header, _, data = given.partition(",")
        if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
            raise ValueError(
                "a string must be a data URL, as in data:image/png;base64,..., since no address is fetched. "
                "In Python, name a file by a pathlib.Path."
            )
        given = base64.b64decode(data)
    elif not isinstance(given, bytes | bytearray):
        raise ValueError(f"it must be a PIL image, bytes, a pathlib.Path or a data URL, got {type(given).__name__}")
    if len(given) > MAX_FILE_BYTES:
        raise ValueError(f"it has more than {MAX_FILE_BYTES >> 20} MiB")
    return bytes(given)


def _opened(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=FORMATS)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if not 0 < max(width, height) <= MAX_ASPECT * min(width, height):
        raise ValueError(f"it is {width} by {height} pixels, and one side may be at most {MAX_ASPECT} times the other")


def _upright_rgb(image: Image.Image) -> Image.Image:
    """A copy, turned as its EXIF says, and on white where it is transparent."""
    # `exif_transpose` also writes all the other tags again, and fails on one that a camera got wrong.
    if turn := _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1)):
        image = image.transpose(Image.Transpose[turn])
    if image.mode.startswith("I;16"):  # `convert` would clip 16-bit grey, and not scale it
        image = image.convert("I").point(lambda value: value / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
