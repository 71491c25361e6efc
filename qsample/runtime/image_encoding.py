"""Encode the tiles that the live requests need, on another thread, so that the rest of the batch keeps running."""

import threading
from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from qsample.backends import Setup
from qsample.bundle import Bundle
from qsample.errors import QsampleError, first_line
from qsample.runtime.images import Images, Tile
from qsample.runtime.placement import Notify
from qsample.runtime.request import Request

if TYPE_CHECKING:
    from qsample.backends.onnxruntime.vision import TileEncoder

IDLE_SECONDS = 0.01  # how long an engine with nothing else to do waits for a tile, before it looks for new requests


class ImageEncoding:
    """One tile is encoded at a time, and requests take turns. A tile whose cache is reused is never encoded."""

    def __init__(self, backend: str, bundle: Bundle, setup: Setup) -> None:
        self._backend, self._bundle, self._setup = backend, bundle, setup
        self._thread: threading.Thread | None = None
        self._turns, self._last_turn = 0, WeakKeyDictionary[Images, int]()

    def advance(self, live: Collection[Request], notify: Notify) -> None:
        """After a step, start on the next tile if the last is done. If no request can run, wait for it a moment."""
        waiting = [request for request in live if request.awaits_images and not request.is_held]
        for request in waiting:
            if request.images.failure is not None:
                request.fail(request.images.failure)
                if not request.is_beam:
                    notify(request)
        if waiting and not any(request.pending or request.in_flight for request in live):
            self.wait(IDLE_SECONDS)
        if self._thread is not None and self._thread.is_alive():
            return
        sound = (each for each in waiting if each.images.failure is None)
        if needs := [(each.images, tile) for each in sound if (tile := each.images.next_to_encode(each.fed))]:
            images, tile = min(needs, key=lambda need: self._last_turn.get(need[0], 0))
            self._turns = self._last_turn[images] = self._turns + 1
            self._thread = threading.Thread(
                target=self._encode, args=(images, tile), name="qsample images", daemon=True
            )
            self._thread.start()

    def wait(self, seconds: float | None = None) -> None:
        """Wait for the tile that is being encoded, if one is."""
        if self._thread is not None:
            self._thread.join(seconds)

    @cached_property
    def _encoder(self) -> "TileEncoder":
        """It is opened for the first image, so that it costs a caller nothing who sends only text."""
        from qsample.backends.onnxruntime.vision import TileEncoder

        return TileEncoder(self._backend, self._bundle, self._setup)

    def _encode(self, images: Images, tile: Tile) -> None:
        from qsample.images.tiles import tiles_of

        assert self._bundle.manifest.vision is not None
        try:
            if images.cut is None or images.cut[0] is not tile.picture:
                images.cut = tile.picture, tiles_of(self._bundle.manifest.vision, tile.picture.decoded())
            pixels = images.cut[1]
            if tile.number == len(pixels) - 1:
                images.cut = None
            tile.embeddings = self._encoder(pixels[tile.number])
        except BaseException as error:  # or the request would wait for ever
            images.failure = QsampleError(f"encoding an image failed: {first_line(error)}", code="image_encoder")
