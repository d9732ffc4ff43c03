"""Detect in a raster that is too large for memory, by reading the tiles of its pyramid from the file."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched

import torch
from torch import Tensor

from devit_model.ops.boxes import clip_boxes, get_box_sizes
from devit_model.ops.masks import paste_mask
from devit_model.registry import get_capabilities
from devit_model.structures.detections import DetectionBatch
from prototypes.images import rle
from prototypes.images.geometry import Rle
from prototypes.images.limits import MAX_PIXELS, ImageError
from prototypes.images.tiling import TILE_STAGE, Tile, make_tile_pyramid, merge_tile_detections
from prototypes.images.windows import Window, WindowReader
from prototypes.inference.engine import InferenceEngine
from prototypes.progress import ProgressCallback
from prototypes.settings import MIN_TILE_SIZE

# A coarse tile is reduced to this side in pixels, unless the finest tiles or the model's input are larger.
_REDUCED_TILE_SIDE = 1024
_MAX_TILE_SIDE = 8192  # Even the finest tiles are reduced to this.
_MASK_CELL_SIDE = 1024  # Boxes that start in one cell of this grid are segmented from one window.
_MASK_CONTEXT = 256  # The margin of that window around its boxes, in pixels.
_MAX_SEGMENTED_SIDE = 2048  # The mask of a longer box fills the box.
_MAX_RLE_PIXELS = 2**32 - 1  # COCO's run lengths have 32 bits.


def detect_in_windows(
    reader: WindowReader,
    overview_detections: DetectionBatch,
    engine: InferenceEngine,
    tile_size: int | None,
    batch_size: int,
    progress: ProgressCallback,
) -> tuple[DetectionBatch, list[Rle] | None]:
    """Compute the candidates of a large raster. Tiles without data are skipped.

    Args:
        reader: The raster.
        overview_detections: The candidates of `reader.overview`, in its pixels.
        engine: Runs the model.
        tile_size: The side of the finest tiles in pixels. None selects the size of the bank's example images, and 0
            disables tiling.
        batch_size: The number of tiles per forward pass.
        progress: Called with ("Tiles", completed_count, tile_count) before the first tile and after each, and likewise
            for the windows in which masks are predicted.

    Returns:
        The candidates in pixels of the raster, and their masks if the engine's settings ask for them.

    Raises:
        UserError: The store fails; `ImageError` if the file is damaged, or the model or settings do not suit it.
    """
    if engine.settings.masks and reader.width * reader.height > _MAX_RLE_PIXELS:
        raise ImageError(f"--masks needs a raster of at most {_MAX_RLE_PIXELS:,} pixels; split it, or remove --masks")
    if not get_capabilities(engine.config).tiling:
        raise ImageError(f"larger than the limit of {MAX_PIXELS // 10**6} megapixels for a model without tiling")
    if tile_size is None:
        tiling_config = engine.bank.tiling_config
        tile_size = max(tiling_config.image_side if tiling_config else engine.config.max_size, MIN_TILE_SIZE)
    tiles = make_tile_pyramid(reader.height, reader.width, tile_size)
    max_side = min(max(tile_size, engine.config.max_size, _REDUCED_TILE_SIDE), _MAX_TILE_SIDE)

    processed_tiles = []
    tile_detections = []
    for batch in batched(_read_tiles(reader, tiles[:-1], max_side, progress), batch_size, strict=False):
        batch_detections = engine([torch.from_numpy(window.pixels).permute(2, 0, 1) for _, window in batch])
        for (tile, window), detections in zip(batch, batch_detections, strict=True):
            processed_tiles.append(tile)
            tile_detections.append(_convert_to_tile(detections, window, tile))
    processed_tiles.append(tiles[-1])
    tile_detections.append(_convert_to_tile(overview_detections, reader.overview, tiles[-1]))

    merged = merge_tile_detections(processed_tiles, tile_detections, engine.thresholds, tiles[0].width)
    candidates = engine.select_top_candidates(merged)
    return candidates, _segment_boxes(reader, candidates, engine, progress) if engine.settings.masks else None


def _read_tiles(
    reader: WindowReader, tiles: Sequence[Tile], max_side: int, progress: ProgressCallback
) -> Iterator[tuple[Tile, Window]]:
    """Yield each of `tiles` that has data, with its window."""
    progress(TILE_STAGE, 0, len(tiles))
    windows = reader.read_windows([tile.box for tile in tiles], max_side)
    for completed_count, (tile, window) in enumerate(zip(tiles, windows, strict=True), 1):
        if window:
            yield tile, window
        progress(TILE_STAGE, completed_count, len(tiles))


def _convert_to_tile(detections: DetectionBatch, window: Window, tile: Tile) -> DetectionBatch:
    """Convert `detections` from pixels of `window` to those of `tile`, and drop boxes that cover no data."""
    height, width = window.pixels.shape[:2]
    if window.valid_mask is not None and not window.valid_mask.all():
        boxes = detections.boxes.clamp(min=0)
        corners = torch.cat([boxes[:, :2].floor(), boxes[:, 2:].ceil()], 1).long().tolist()
        has_data = [bool(window.valid_mask[y0:y1, x0:x1].any()) for x0, y0, x1, y1 in corners]
        detections = detections[torch.tensor(has_data, dtype=torch.bool)]
    left, top, right, bottom = window.region
    scale = detections.boxes.new_tensor([(right - left) / width, (bottom - top) / height] * 2)
    offset = detections.boxes.new_tensor([left - tile.box[0], top - tile.box[1]] * 2)
    return replace(detections, boxes=detections.boxes * scale + offset)


def _segment_boxes(
    reader: WindowReader, detections: DetectionBatch, engine: InferenceEngine, progress: ProgressCallback
) -> list[Rle]:
    """Predict the masks of `detections` one window at a time, and encode each at once."""
    boxes = clip_boxes(detections.boxes, reader.height, reader.width)
    masks: dict[int, Rle] = {}
    indices_by_cell = defaultdict(list)
    for index, (box, side) in enumerate(zip(boxes.tolist(), get_box_sizes(boxes).amax(1).tolist(), strict=True)):
        if side > _MAX_SEGMENTED_SIDE:
            masks[index] = rle.encode_box(box, reader.height, reader.width)
        else:
            indices_by_cell[box[1] // _MASK_CELL_SIDE, box[0] // _MASK_CELL_SIDE].append(index)
    progress(TILE_STAGE, 0, len(indices_by_cell))
    for completed_count, (_, indices) in enumerate(sorted(indices_by_cell.items()), 1):
        cell_boxes = boxes[indices]
        pixels, offset = _read_context(reader, cell_boxes)
        cell_detections = replace(detections[torch.tensor(indices)], boxes=cell_boxes - offset)
        probabilities = engine.predict_masks(pixels, cell_detections).cpu()
        for index, mask, box in zip(indices, probabilities, cell_boxes, strict=True):
            window = paste_mask(mask, box, reader.height, reader.width)
            masks[index] = rle.encode_window(*window, reader.height, reader.width)
        progress(TILE_STAGE, completed_count, len(indices_by_cell))
    return [masks[index] for index in range(len(masks))]


def _read_context(reader: WindowReader, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pixels [3, height, width] around `boxes`, and the window's origin as (x, y, x, y)."""
    left, top = (boxes[:, :2].amin(0) - _MASK_CONTEXT).clamp(min=0).long().tolist()
    right, bottom = (boxes[:, 2:].amax(0) + _MASK_CONTEXT).long().tolist()
    pixels = reader.read_region((left, top, min(right, reader.width), min(bottom, reader.height)))
    return torch.from_numpy(pixels).permute(2, 0, 1), boxes.new_tensor([left, top] * 2)
