"""Render any decodable image for a browser: a thumbnail, a preview, and a pyramid of tiles up to full resolution.

The detector's decoder produces the pixels, so that the editor's coordinates are always the model's.
"""

import asyncio
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from PIL import Image

from devit_model.errors import UserError
from jobs.serve.errors import NotFoundError
from prototypes.images.bands import Bands
from prototypes.images.content import ImageContent
from prototypes.images.decoding import decode_image, encode_image

type ViewName = Literal["preview", "thumbnail"]

PREVIEW_SIZE = 2048  # The longest side, in pixels.
_MIN_PREVIEW_SIZE = 1400  # A JPEG that its decoder reduces to between these sizes needs no resizing.
THUMBNAIL_SIZE = 160
TILE_SIZE = 1024  # page/tiles.js has the same value.
MAX_TILE_LEVEL = 16
_JPEG_OPTIONS = {"quality": 92, "subsampling": 0}
_VIEW_CACHE_BYTES = 64 * 2**20
_PIXEL_CACHE_BYTES = 384 * 2**20
_PILLOW_PIXEL_BYTES = 4
_THREAD_COUNT = 2  # Bounds the number of images that are decoded at once.


@dataclass(frozen=True)
class ImageFile:
    """An image to render."""

    key: Hashable  # Identifies the content.
    size: tuple[int, int]  # Width and height, upright.
    read: Callable[[], ImageContent]


class _SizeLimitedCache[Value]:
    """A thread-safe LRU cache of `capacity_bytes`. It always keeps the latest entry, whatever its size."""

    def __init__(self, capacity_bytes: int) -> None:
        self._available_bytes = capacity_bytes
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: Value, byte_count: int) -> None:
        with self._lock:
            if key in self._entries:
                return
            self._entries[key] = value, byte_count
            self._available_bytes -= byte_count
            while self._available_bytes < 0 and len(self._entries) > 1:
                _, (_, evicted_bytes) = self._entries.popitem(last=False)
                self._available_bytes += evicted_bytes


class ImageRenderer:
    """Renders JPEGs on its own threads, and caches them and the latest full-size images.

    Args:
        bands: The band selection for the decoder.
    """

    def __init__(self, bands: Bands | None) -> None:
        self._bands = bands
        self._views = _SizeLimitedCache[bytes](_VIEW_CACHE_BYTES)
        self._pixels = _SizeLimitedCache[Image.Image](_PIXEL_CACHE_BYTES)
        self._executor = ThreadPoolExecutor(_THREAD_COUNT)
        self._full_size_lock = threading.Lock()  # The tiles of one view are requested together.

    async def prepare_upload(self, key: Hashable, data: bytes) -> tuple[int, int]:
        """Decode the image file `data`, cache its views under `key`, and return its upright width and height."""
        _, size = await asyncio.wrap_future(self._executor.submit(self._render_views, key, data, PREVIEW_SIZE))
        return size

    async def render_view(self, file: ImageFile, view_name: ViewName) -> bytes:
        """Render all of `file` as a JPEG of at most `PREVIEW_SIZE` or `THUMBNAIL_SIZE` pixels, by `view_name`."""
        if content := self._views.get((file.key, view_name)):
            return content
        return await asyncio.wrap_future(self._executor.submit(self._load_view, file, view_name))

    async def render_tile(self, file: ImageFile, level: int, column: int, row: int) -> bytes:
        """Render one tile of an image as a JPEG.

        Args:
            file: The image.
            level: The image is reduced by a factor of 2**level, and then divided into tiles of `TILE_SIZE` pixels.
            column: The tile's index from the left.
            row: The tile's index from the top.

        Returns:
            The JPEG. At the right and bottom edges it is smaller than `TILE_SIZE`.

        Raises:
            NotFoundError: The tile lies outside the image.
        """
        width, height = file.size
        extent = TILE_SIZE * 2**level
        region = column * extent, row * extent, min((column + 1) * extent, width), min((row + 1) * extent, height)
        if region[0] >= width or region[1] >= height:
            raise NotFoundError(f"level {level} has no tile in column {column} and row {row}")
        return await asyncio.wrap_future(self._executor.submit(self._encode_tile, file, 2**level, region))

    def _load_view(self, file: ImageFile, view_name: ViewName) -> bytes:
        if content := self._views.get((file.key, view_name)):  # An earlier task in the queue may have rendered it.
            return content
        min_decode_size = math.ceil(_MIN_PREVIEW_SIZE * min(file.size) / max(file.size))
        views, size = self._render_views(file.key, file.read(), min_decode_size)
        if size != file.size:
            raise UserError(f"the image is {size[0]}×{size[1]}, but its boxes are for {file.size[0]}×{file.size[1]}")
        return views[view_name]

    def _render_views(
        self, key: Hashable, data: ImageContent, min_decode_size: int
    ) -> tuple[dict[ViewName, bytes], tuple[int, int]]:
        decoded_image = decode_image(data, min_decode_size, self._bands)
        image = Image.fromarray(decoded_image.pixels)
        views: dict[ViewName, bytes] = {}
        max_sides: dict[ViewName, int] = {"preview": PREVIEW_SIZE, "thumbnail": THUMBNAIL_SIZE}
        for view_name, max_side in max_sides.items():
            image.thumbnail((max_side, max_side), Image.Resampling.BILINEAR, reducing_gap=1)
            views[view_name] = encode_image(image, "JPEG", **_JPEG_OPTIONS)
            self._views.put((key, view_name), views[view_name], len(views[view_name]))
        return views, (decoded_image.width, decoded_image.height)

    def _encode_tile(self, file: ImageFile, factor: int, region: tuple[int, int, int, int]) -> bytes:
        with self._full_size_lock:
            image = self._pixels.get(file.key)
            if image is None:
                image = Image.fromarray(decode_image(file.read(), bands=self._bands).pixels)
                self._pixels.put(file.key, image, image.width * image.height * _PILLOW_PIXEL_BYTES)
        return encode_image(image.reduce(factor, region), "JPEG", **_JPEG_OPTIONS)
