"""Images as people have them are decoded rightly, and cut into the tiles that transformers' processors give."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
import transformers
from PIL import Image, ImageFile

from qsample.bundle.vision import Vision
from qsample.errors import ParameterError
from qsample.images import tiles
from qsample.images.picture import read_picture
from qsample.images.tiles import text_for, tile_count, tiles_of
from tests.images.models import data_url, drawn, file_of

UPRIGHT = drawn()
ORIENTATION = 0x0112
# What a camera stores for each value of that tag.
STORED = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_90", 7: "TRANSVERSE"}
STORED[8] = "ROTATE_270"


def assert_shows(given, wanted=UPRIGHT, within=0):
    picture = read_picture(given, "it")
    found = picture.decoded()
    assert (found.mode, found.size, picture.size) == ("RGB", wanted.size, wanted.size)
    assert np.abs(np.asarray(found, int) - np.asarray(wanted.convert("RGB"))).mean() <= within


def test_each_way_to_give_an_image(tmp_path):
    (path := tmp_path / "no suffix").write_bytes(file_of(UPRIGHT))
    for given in (UPRIGHT, file_of(UPRIGHT), path, Image.open(path), data_url(UPRIGHT)):
        assert_shows(given)


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_a_photograph_is_turned_as_its_exif_says(kind, orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    data = file_of(UPRIGHT.transpose(Image.Transpose[STORED[orientation]]), kind, exif=exif, quality=95, subsampling=0)
    for given in (data, Image.open(io.BytesIO(data))):
        assert_shows(given, within=2.5)  # a mirror image differs by 9


def test_another_tag_may_be_wrong():
    tags = struct.pack(">HHIHH", ORIENTATION, 3, 1, 3, 0) + struct.pack(
        ">HHI4s", 0x011A, 2, 3, b"72"
    )  # text for a ratio
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 2) + tags + bytes(4)
    assert_shows(file_of(UPRIGHT.rotate(180), "JPEG", exif=exif, quality=95, subsampling=0), within=2.5)


def test_a_strip_is_not_padded_to_a_huge_square(monkeypatch):
    strip, sizes, new = Image.new("RGB", (1000, 10), "red"), [], Image.new
    monkeypatch.setattr(tiles, "MAX_PIXELS", 100 * 100)
    monkeypatch.setattr(Image, "new", lambda mode, size, *rest: sizes.append(size) or new(mode, size, *rest))
    tiles_of(Vision("?", "#", 0, 2, 16, 2, background=(0, 0, 0)), strip)
    assert sizes == [(100, 100)]


def test_grey_cmyk_and_palettes():
    grey = UPRIGHT.convert("L")
    assert_shows(file_of(grey), grey)
    assert_shows(file_of(Image.fromarray(np.asarray(grey, np.uint16) * 257)), grey)
    assert_shows(file_of(UPRIGHT.convert("CMYK"), "JPEG", quality=95), within=2.5)
    assert_shows(file_of(UPRIGHT.convert("P")))
    assert_shows(
        file_of(UPRIGHT, "MPO", save_all=True, append_images=[drawn("square")], quality=95, subsampling=0), within=2.5
    )


@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("RGBA", "WEBP"), ("LA", "PNG"), ("P", "PNG")])
def test_what_is_transparent_is_white(mode, kind):
    pixels = np.zeros((8, 8, 4), np.uint8)
    pixels[:4] = 102, 102, 102, 255
    wanted = Image.fromarray(np.where(pixels[..., 3], 102, 255).astype(np.uint8))
    assert_shows(file_of(Image.fromarray(pixels).convert(mode), kind, lossless=True), wanted)


def claiming(width, height):
    """A small PNG whose header says that it has this size."""
    data, header = file_of(UPRIGHT), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("size", "words"),
    [((8193, 8192), "more than 67108864 pixels"), ((60_000,) * 2, "more than 67108864"), ((201, 1), "200 times")],
)
def test_limits_are_checked_before_decoding(monkeypatch, size, words):
    data = claiming(*size)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(ParameterError, match=words):
        read_picture(data, "it")


def test_what_is_no_image_is_named(tmp_path):
    (path := tmp_path / "photo.png").write_bytes(file_of(UPRIGHT))
    cases = {
        "not a PNG, JPEG or WebP": [b"", file_of(UPRIGHT, "TIFF"), f"data:;base64,{base64.b64encode(b'hi').decode()}"],
        "cannot read it: .*(truncated|padding)": [file_of(UPRIGHT, "JPEG")[:-200], "data:image/png;base64,abc"],
        "must be a data URL": [str(path), path.as_uri(), "https://example.com/a.png", "data:image/png,abc"],
        "No such file": [tmp_path / "absent.png"],
        "must be a PIL image": [None, 3],
    }
    for words, each in cases.items():
        for given in each:
            with pytest.raises(ParameterError, match=words):
                read_picture(given, "it")


PLAIN = {"do_rescale": False, "do_normalize": False}
SQUARE, CROPPED = {"height": 16, "width": 16}, {"size": {"shortest_edge": 18}, "crop_size": {"height": 16, "width": 16}}
TILED = {"size": {"longest_edge": 60}, "max_image_size": {"longest_edge": 16}}
PROCESSORS = {
    "stretched": ("Gemma3", {"size": SQUARE}, {}),
    "cropped": ("CLIP", CROPPED, {"shortest_edge": 18}),
    "padded": ("Llava", CROPPED | {"do_pad": True}, {"shortest_edge": 18, "background": (122, 116, 104)}),
    "split": ("Idefics3", TILED, {"longest_edge": 60, "before_part": "<$row $column>"}),
    "whole": ("SmolVLM", TILED | {"do_image_splitting": False}, {"longest_edge": 60}),
}


@pytest.mark.parametrize("name", PROCESSORS)
def test_tiles_are_those_of_transformers(name):
    family, settings, steps = PROCESSORS[name]
    processor, random = (
        getattr(transformers, f"{family}ImageProcessorPil")(**settings, **PLAIN),
        np.random.default_rng(0),
    )
    vision = Vision("?", "#", 0, 2, 16, int(processor.resample), **steps)
    for height, width in [(1, 1), (2, 150), (150, 2), (33, 33), *random.integers(4, 120, (40, 2))]:
        image = Image.fromarray(random.integers(256, size=(height, width, 3), dtype=np.uint8))
        wanted = np.asarray(processor(images=[image])["pixel_values"]).reshape(-1, 3, 16, 16)
        np.testing.assert_array_equal(np.stack(tiles_of(vision, image)).transpose(0, 3, 1, 2), wanted)
        assert text_for(vision, image.size).count("##") == tile_count(vision, image.size) == len(wanted)
