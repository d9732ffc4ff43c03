"""Detection in rasters that are read window by window."""

import numpy as np
import pytest

from benchmarks.large_raster import BrightRegionEngine, RasterStubDetector
from prototypes.images import rle
from prototypes.images.decoding import to_decoded_image
from prototypes.inference import large_rasters
from prototypes.structures.boxes import compute_box_iou
from tests.prototypes.images.geotiffs import low_pixel_limit, write_geotiff  # noqa: F401
from tests.tools import open_sample_image

pytestmark = pytest.mark.usefixtures("low_pixel_limit")


def detect_bright_regions(path, masks=False):
    return RasterStubDetector(tile_size=256, masks=masks).candidates([to_decoded_image(path)])[0]


def test_objects_of_any_size_are_found_once_in_pixels_of_the_raster(tmp_path, monkeypatch):
    monkeypatch.setattr(large_rasters, "_REDUCED_TILE_SIDE", 384)
    boxes = np.array([[5, 5, 25, 25], [240, 180, 270, 210], [400, 300, 560, 420], [1170, 870, 1200, 900]])
    samples = np.full((900, 1200), 500, "u2")
    for x0, y0, x1, y1 in boxes:
        samples[y0:y1, x0:x1] = 4000
    detections = detect_bright_regions(write_geotiff(tmp_path / "a.tif", samples))
    errors = np.abs(detections.boxes[detections.boxes[:, 0].argsort()] - boxes).max(axis=1)
    assert errors.tolist() == pytest.approx([0, 0, 1, 0], abs=1.01)  # The third is seen in a tile at half resolution.
    assert not errors[[0, 1, 3]].any()


def test_transparent_regions_are_neither_processed_nor_detected(tmp_path, monkeypatch):
    samples = np.zeros((512, 1024, 4), "u1")
    samples[:, :300] = [10, 10, 10, 255]
    samples[100:120, 100:120] = 255
    samples[200:240, 100:140, 3] = 0  # It is rendered white, like the object.
    image_counts = []
    detect = BrightRegionEngine.__call__
    monkeypatch.setattr(
        BrightRegionEngine, "__call__", lambda self, images: image_counts.append(len(images)) or detect(self, images)
    )
    assert detect_bright_regions(write_geotiff(tmp_path / "a.tif", samples)).boxes.tolist() == [[100, 100, 120, 120]]
    assert sum(image_counts) == 1 + 2 + 6  # The overview, the coarse tiles, and 6 of the 15 fine ones.


def test_masks_are_in_pixels_of_the_raster(tmp_path):
    samples = np.zeros((400, 1400), "u1")
    for left in (30, 1300):
        samples[300:320, left : left + 20] = np.tri(20) * 255
    detections = detect_bright_regions(write_geotiff(tmp_path / "a.tif", samples), masks=True)
    assert np.array_equal(sum(map(rle.decode_mask, detections.masks)), samples // 255)


def test_detector_reports_the_candidates_of_a_tile_in_pixels_of_the_raster(detector, tmp_path, monkeypatch):
    samples = np.zeros((300, 900), "u1")
    samples[:, 650:] = np.asarray(open_sample_image("coins.png"))[:300, :250]  # Only the last tile has data.
    path = write_geotiff(tmp_path / "a.tif", samples, nodata=0)
    monkeypatch.setattr(detector, "_tile_size", 384)
    detections = detector.detect(path, min_score=0)
    assert (detections.width, detections.height) == (900, 300)
    assert detections.boxes[:, 2].min() > 640
    tile_boxes = detector.detect(samples[:, 516:], min_score=0).boxes + np.array([516, 0, 516, 0])
    expected_boxes = tile_boxes[tile_boxes[:, 0] > 650][:10]
    assert np.median(compute_box_iou(expected_boxes[:, None], detections.boxes).max(axis=1)) > 0.99
    assert detections.draw(path).width == 256
