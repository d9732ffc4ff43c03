"""Write GeoTIFFs with GDAL, and make small ones count as large."""

import numpy as np
import pytest
import rasterio
from rasterio import Affine

from prototypes.images import limits, windows

# Quarter-meter pixels in UTM zone 33N, rotated by 30 degrees.
CRS = "EPSG:32633"
TRANSFORM = Affine.translation(500_000, 5_500_000) @ Affine.rotation(30) @ Affine.scale(0.25, -0.25)
MAX_PIXELS = 200_000
OVERVIEW_SIDE = 256


def write_geotiff(path, samples, mask=None, **profile):
    """Write `samples` [height, width, bands] and an internal `mask` to `path`, with rasterio's options `profile`."""
    height, width, band_count = np.atleast_3d(samples).shape
    defaults = {"driver": "GTiff", "crs": CRS, "transform": TRANSFORM, "dtype": samples.dtype}
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", height=height, width=width, count=band_count, **defaults | profile) as dataset:
        dataset.write(np.moveaxis(np.atleast_3d(samples), 2, 0))
        if mask is not None:
            dataset.write_mask(mask)
    return path


@pytest.fixture
def low_pixel_limit(monkeypatch):
    """Read every TIFF of more than `MAX_PIXELS` pixels in windows."""
    monkeypatch.setattr(limits, "MAX_PIXELS", MAX_PIXELS)
    monkeypatch.setattr(windows, "OVERVIEW_SIDE", OVERVIEW_SIDE)
