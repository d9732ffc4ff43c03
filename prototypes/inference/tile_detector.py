"""Run the model on tiles of one image, and on each tile only once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched

from torch import Tensor

from devit_model.structures.detections import DetectionBatch
from prototypes.images.decoding import DecodedImage
from prototypes.images.tensors import decode_full_size, to_tensor
from prototypes.images.tiling import TILE_STAGE, Tile
from prototypes.inference.device_decoding import InputImage
from prototypes.inference.engine import InferenceEngine
from prototypes.progress import ProgressCallback, ignore_progress


@dataclass
class TileDetector:
    """Caches the detections of each tile, so that the probe tiles are not computed again with the whole pyramid.

    Attributes:
        engine: Runs the model.
        image: The image.
        pixels: Its uint8 pixels [3, height, width], which may be reduced.
        batch_size: The number of tiles per forward pass.
    """

    engine: InferenceEngine
    image: InputImage
    pixels: Tensor
    batch_size: int
    _detections: dict[Tile, DetectionBatch] = field(default_factory=dict, init=False)

    @cached_property
    def full_size_pixels(self) -> Tensor:
        """The pixels that tiles are cropped from. A reduced JPEG is decoded again."""
        return to_tensor(decode_full_size(self.image)) if isinstance(self.image, DecodedImage) else self.pixels

    def detect(self, tiles: Sequence[Tile], progress: ProgressCallback = ignore_progress) -> list[DetectionBatch]:
        """Return the candidates of each of `tiles`, in its own pixels. `progress` is as for `Detector.candidates`."""
        pending_tiles = [tile for tile in tiles if tile not in self._detections]
        completed_count = len(tiles) - len(pending_tiles)
        progress(TILE_STAGE, 0, len(tiles))
        if not pending_tiles:
            progress(TILE_STAGE, completed_count, len(tiles))
        for batch in batched(pending_tiles, self.batch_size, strict=False):
            batch_detections = self.engine([tile.crop(self.full_size_pixels) for tile in batch])
            self._detections.update(zip(batch, batch_detections, strict=True))
            completed_count += len(batch)
            progress(TILE_STAGE, completed_count, len(tiles))
        return [self._detections[tile] for tile in tiles]
