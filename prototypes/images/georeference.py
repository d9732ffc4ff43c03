"""Convert pixel coordinates of a GeoTIFF to map coordinates."""

import io
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from devit_model.errors import UserError
from prototypes.images.gdal import import_rasterio, open_dataset
from prototypes.storage import StoragePath

if TYPE_CHECKING:
    from rasterio.crs import CRS

WGS84 = "OGC:CRS84"  # Longitude, then latitude.
# By EXIF orientation: the affine map from upright to stored pixels. The offsets are multiples of the stored sides.
_TO_STORED = {
    2: [[-1, 0, 1], [0, 1, 0]],
    3: [[-1, 0, 1], [0, -1, 1]],
    4: [[1, 0, 0], [0, -1, 1]],
    5: [[0, 1, 0], [1, 0, 0]],
    6: [[0, 1, 0], [-1, 0, 1]],
    7: [[0, -1, 1], [-1, 0, 1]],
    8: [[0, -1, 1], [1, 0, 0]],
}


@dataclass(frozen=True)
class Georeference:
    """The `crs` of an image, and the affine `matrix` [2, 3] from its upright pixel coordinates to that system."""

    crs: CRS
    matrix: NDArray[np.float64]

    def transform_points(self, points: NDArray[np.floating], target_crs: CRS) -> NDArray[np.float64]:
        """Convert pixel coordinates to map coordinates.

        Args:
            points: x and y in pixels, where (0, 0) is the outer corner of the first pixel, shape [point_count, 2].
            target_crs: The coordinate reference system of the result.

        Returns:
            Easting and northing, or longitude and latitude, shape [point_count, 2].

        Raises:
            UserError: No transformation leads to `target_crs`, or a point is outside its domain.
        """
        from rasterio.warp import transform

        coordinates = points.astype(np.float64) @ self.matrix[:, :2].T + self.matrix[:, 2]
        if self.crs == target_crs or not len(points):
            return coordinates
        message = (
            f"its coordinates cannot be converted to {target_crs}; "
            "export with --format geoparquet, and name the raster's own system with --crs"
        )
        try:
            with import_rasterio("a map projection").Env():  # Sends GDAL's messages to `logging`.
                coordinates = np.column_stack(transform(self.crs, target_crs, *coordinates.T.tolist()))
        except Exception as error:  # rasterio does not export the types of GDAL's errors.
            raise UserError(message) from error
        if not np.isfinite(coordinates).all():
            raise UserError(message)
        return coordinates


def parse_crs(text: str) -> CRS:
    """Parse `text`, an authority code such as EPSG:32633 or a WKT definition. Raises `UserError` if it is neither."""
    rasterio = import_rasterio("an export of map coordinates")
    authority, _, code = text.partition(":")
    try:
        with rasterio.Env():
            # GDAL would open any other text as a file name or a URL.
            if authority.isalnum() and code.isalnum():
                return rasterio.CRS.from_authority(authority.upper(), code)
            return rasterio.CRS.from_epsg(int(text)) if text.isdecimal() else rasterio.CRS.from_wkt(text)
    except ValueError as error:
        raise UserError(f"--crs {text}: is not a known coordinate system; give a code such as EPSG:32633") from error


def read_georeference(source: StoragePath | bytes) -> Georeference | None:
    """Read the georeference from the header of a TIFF.

    Args:
        source: The file, or its content.

    Returns:
        None unless the file has both a coordinate reference system and an affine transformation.

    Raises:
        UserError: The file cannot be read, or rasterio is not installed.
    """
    from prototypes.images.tiff import TiffImage  # Imports tifffile.

    with open_dataset(source) as dataset:
        if not dataset.crs or dataset.transform.is_identity:
            return None
        crs = dataset.crs
        matrix = np.array(dataset.transform.column_vectors).T
    with io.BytesIO(source) if isinstance(source, bytes) else source.open() as stream:
        layout = TiffImage(stream).read_layout()
    if layout.orientation in _TO_STORED:  # The decoder applies the orientation, and GDAL ignores it.
        to_stored = np.array([*_TO_STORED[layout.orientation], [0, 0, 1]], np.float64)
        to_stored[:2, 2] *= [layout.width, layout.height]
        matrix = matrix @ to_stored
    return Georeference(crs, matrix)
