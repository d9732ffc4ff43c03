"""Tile pyramids, and the merging of their detections."""

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from devit_model.ops.boxes import clip_boxes, get_box_sizes
from devit_model.structures.detections import DetectionBatch
from prototypes.images import tiling
from prototypes.images.tiling import make_tile_pyramid, merge_tile_detections

OBJECT_COUNT = 30


@pytest.mark.parametrize("seed", range(20))
def test_objects_of_any_size_are_reported_once_and_untruncated(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(tiling, "_MIN_INDEXED_BOX_COUNT", 8)
    rng = np.random.default_rng(seed)
    height, width = rng.integers(600, 4000, 2).tolist()
    tile_size = int(rng.integers(256, 600))
    sizes = torch.tensor(np.exp(rng.uniform(2, np.log(min(height, width)), (OBJECT_COUNT, 2)))).float()
    corners = torch.tensor(rng.random((OBJECT_COUNT, 2))).float() * (torch.tensor([width, height]) - sizes)
    true_boxes = torch.cat([corners, corners + sizes], 1)
    tiles = make_tile_pyramid(height, width, tile_size)

    # Simulate a perfect detector, which finds the part of every object that lies in the tile.
    tile_detections = []
    for tile in tiles:
        boxes = clip_boxes(true_boxes - torch.tensor(tile.box[:2] * 2), tile.height, tile.width)
        detections = DetectionBatch(boxes, torch.full([OBJECT_COUNT], 0.9), torch.arange(OBJECT_COUNT))
        tile_detections.append(detections[(get_box_sizes(boxes) > 0).all(1)])

    merged = merge_tile_detections(tiles, tile_detections, torch.full([OBJECT_COUNT], 0.5))
    assert sorted(merged.labels.tolist()) == list(range(OBJECT_COUNT))
    assert box_iou(merged.boxes, true_boxes[merged.labels]).diagonal().min() > 0.999
