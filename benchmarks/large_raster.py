"""Label, export and report a 2-gigapixel GeoTIFF with a stand-in model, and check memory and map coordinates.

Usage: python -m benchmarks.large_raster DIRECTORY [--side PIXELS] [--layout tiles|strips] [--dtype uint8|uint16]
"""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, override

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from benchmarks import stub_detector
from benchmarks.usage import GIB, MIB, measure_resource_usage
from devit_model.structures.detections import DetectionBatch
from prototypes.images.decoding import DecodedImage
from prototypes.images.tensors import to_tensor
from prototypes.inference.large_rasters import detect_in_windows
from prototypes.progress import ProgressCallback, ignore_progress
from prototypes.structures.detections import Detections

MAX_PEAK_GIB = 2.5
_CRS = "EPSG:32633"
_PIXEL_SIZE = 0.25  # In meters.
_ROTATION_DEGREES = 30
_OBJECT_SIDE = 24  # In pixels, as the next three.
_OBJECT_SPACING = 256
_BLOCK_SIDE = 512
_NODATA_WIDTH = 2048  # Of the margin at the left that has no data.
_MIN_OBJECT_BRIGHTNESS = 200
_MIN_OBJECT_SIDE = 8  # Like a model, the stand-in misses objects that a reduced tile shows smaller than this.
_OBJECT_SCORE = 0.9
_FILLER_SCORE = 0.01


class BrightRegionEngine:
    """Stands in for `InferenceEngine`: each bright region is a cat, and its mask is its bright pixels."""

    config = stub_detector.RUN.model.config
    thresholds = torch.tensor(list(stub_detector.RUN.thresholds.values()))

    def __init__(self, masks: bool = False) -> None:
        self.settings = SimpleNamespace(masks=masks)
        self._rng = np.random.default_rng(0)

    def __call__(self, images: Sequence[Tensor]) -> list[DetectionBatch]:
        """Detect in `images`, and add low-scoring candidates up to `max_detections`, as a model does."""
        return [self._detect_regions(image[0].numpy()) for image in images]

    def select_top_candidates(self, detections: DetectionBatch) -> DetectionBatch:
        """Keep the `detections` that reach their threshold."""
        return detections[detections.scores >= self.thresholds[detections.labels]]

    def predict_masks(self, image: Tensor, detections: DetectionBatch) -> Tensor:
        """Return the bright pixels of `image` in each box of `detections`, which must all have one size."""
        boxes = detections.boxes.round().long().tolist()
        return torch.stack([image[0, y0:y1, x0:x1] >= _MIN_OBJECT_BRIGHTNESS for x0, y0, x1, y1 in boxes]).float()

    def _detect_regions(self, brightness: NDArray[np.uint8]) -> DetectionBatch:
        is_bright = brightness >= _MIN_OBJECT_BRIGHTNESS
        # Labeling is fast without the dark rows and columns, of which one stays between regions.
        rows, columns = (np.flatnonzero(ndimage.binary_dilation(is_bright.any(axis))) for axis in (1, 0))
        labels, region_count = ndimage.label(is_bright[rows][:, columns])
        regions = ndimage.find_objects(labels) if region_count else []
        extents = [[columns[x][0], rows[y][0], columns[x][-1] + 1, rows[y][-1] + 1] for y, x in regions]
        boxes = np.array(extents, np.float32).reshape(-1, 4)
        boxes = boxes[(boxes[:, 2:] - boxes[:, :2]).min(axis=1) >= _MIN_OBJECT_SIDE]
        filler_count = max(self.config.max_detections - len(boxes), 0)
        corners = self._rng.random((filler_count, 2), np.float32) * np.float32(brightness.shape[::-1])
        all_boxes = np.concatenate([boxes, np.hstack([corners, corners + _OBJECT_SIDE])])
        scores = torch.tensor([_OBJECT_SCORE] * len(boxes) + [_FILLER_SCORE] * filler_count)
        return DetectionBatch(torch.from_numpy(all_boxes), scores, torch.zeros(len(scores), dtype=torch.long))


@dataclass(frozen=True)
class RasterStubDetector(stub_detector.StubDetector):
    """Runs the product's windowed detection with `BrightRegionEngine`, in tiles of `tile_size` pixels."""

    tile_size: int = 1024
    masks: bool = False

    @override
    def candidates(self, images: Sequence[DecodedImage], progress: ProgressCallback = ignore_progress) -> list[Any]:
        return [self._detect_image(image, progress) for image in images]

    def _detect_image(self, image: DecodedImage, progress: ProgressCallback) -> Detections:
        engine: Any = BrightRegionEngine(self.masks)
        (detections,) = engine([to_tensor(image)])
        masks = None
        if image.windows:
            detections, masks = detect_in_windows(image.windows, detections, engine, self.tile_size, 1, progress)
        boxes = detections.boxes.numpy()
        return Detections(image.width, image.height, boxes, detections.scores.numpy(), ["cat"] * len(boxes), masks)


def _get_transform() -> Any:
    from rasterio import Affine

    scale = Affine.scale(_PIXEL_SIZE, -_PIXEL_SIZE)
    return Affine.translation(500_000, 5_500_000) @ Affine.rotation(_ROTATION_DEGREES) @ scale


def _write_raster(path: Path, side: int, layout: str, dtype: str) -> None:
    """Write `side` × `side` RGB pixels of a dark texture, with a bright square in each cell of a grid."""
    import rasterio

    cell = np.random.default_rng(0).integers(1, 100, (3, _OBJECT_SPACING, _OBJECT_SPACING))
    cell[:, :_OBJECT_SIDE, :_OBJECT_SIDE] = 255
    cell = (np.roll(cell, _OBJECT_SIDE, (1, 2)) * (1 if dtype == "uint8" else 16)).astype(dtype)
    strip = np.tile(cell, (1, _BLOCK_SIDE // _OBJECT_SPACING, side // _OBJECT_SPACING))
    strip[:, :, :_NODATA_WIDTH] = 0
    profile = {"width": side, "height": side, "count": 3, "dtype": dtype, "nodata": 0, "bigtiff": "yes"}
    profile |= {"crs": _CRS, "transform": _get_transform(), "compress": "zstd", "zstd_level": 1}
    if layout == "tiles":
        profile |= {"tiled": True, "blockxsize": _BLOCK_SIDE, "blockysize": _BLOCK_SIDE}
    path.parent.mkdir(parents=True)
    with rasterio.open(path, "w", driver="GTiff", **profile) as dataset:
        for top in range(0, side, _BLOCK_SIDE):
            dataset.write(strip, window=((top, top + _BLOCK_SIDE), (0, side)))


def _measure_max_error(file: Path, side: int) -> tuple[int, float]:
    """Return the number of features in `file`, and the largest distance in meters from an object to its feature."""
    import geopandas
    from scipy.spatial import KDTree

    centers = geopandas.read_parquet(file).to_crs(_CRS).centroid.get_coordinates().to_numpy()
    grid = np.arange(0, side, _OBJECT_SPACING) + 1.5 * _OBJECT_SIDE
    columns, rows = np.meshgrid(grid[grid > _NODATA_WIDTH], grid)
    expected_centers = np.column_stack(_get_transform() @ (columns.ravel(), rows.ravel()))
    if len(centers) != len(expected_centers):
        sys.exit(f"{len(centers):,} features for {len(expected_centers):,} objects")
    return len(centers), float(KDTree(centers).query(expected_centers)[0].max())


def _run_step(name: str, *arguments: object) -> float:
    """Run Python with `arguments`, print its CPU time and peak memory, and return that in GiB."""
    usage = measure_resource_usage([sys.executable, *arguments])
    peak_gib = usage.driver_mib * MIB / GIB
    print(f"{name:<20} {usage.cpu_seconds:6.1f} CPU-seconds {peak_gib:5.2f} GiB", flush=True)
    return peak_gib


def main() -> None:
    """Run the benchmark. The exit status is 1 if a target is missed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="A new directory for the raster and the results.")
    parser.add_argument("--side", type=int, default=45_056, help=f"In pixels: a multiple of {_BLOCK_SIDE}.")
    parser.add_argument("--layout", choices=["tiles", "strips"], default="tiles")
    parser.add_argument("--dtype", choices=["uint8", "uint16"], default="uint8")
    parser.add_argument("--step", choices=["write", "label"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    images, out = (options.directory / name for name in ("images", "out"))
    if options.step == "write":
        _write_raster(images / "ortho.tif", options.side, options.layout, options.dtype)
        return
    if options.step == "label":
        stub_detector.label(images, out, pooled=False, detector_class=RasterStubDetector)
        return

    this_script = ["-m", "benchmarks.large_raster", *sys.argv[1:]]
    subprocess.run([sys.executable, *this_script, "--step", "write"], check=True)
    print(f"{options.side**2 / 1e9:.2f} gigapixels, {options.dtype}, in {options.layout}")
    features = options.directory / "features.parquet"
    tile_options = ["--format", "yolo", "--copy-images", "--skip-empty", "--min-score", 1]  # Reads every tile.
    peaks = [
        _run_step("label", *this_script, "--step", "label"),
        _run_step("export geoparquet", "-m", "jobs.cli", "export", out, "--format", "geoparquet", "--to", features),
        _run_step("export tiles", "-m", "jobs.cli", "export", out, *tile_options, "--to", options.directory / "tiles"),
        _run_step("report", "-m", "jobs.cli", "report", out, "--to", options.directory / "report.html"),
    ]
    feature_count, max_error = _measure_max_error(features, options.side)
    print(f"{feature_count:,} objects, each within {max_error / _PIXEL_SIZE:.3f} pixels of its map coordinates")
    if max(peaks) > MAX_PEAK_GIB or max_error > _PIXEL_SIZE:
        sys.exit(f"The targets are {MAX_PEAK_GIB} GiB and one pixel")


if __name__ == "__main__":
    main()
