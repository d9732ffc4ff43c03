"""Trace the outlines of a run-length encoded mask."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from prototypes.images.geometry import Rle
from prototypes.images.rle import decode_window

type Ring = NDArray[np.float64]  # [vertex_count, 2]: x and y in pixels. The first vertex is not repeated.

_TOLERANCE = 0.5  # The distance in pixels by which a simplified outline may deviate from the traced one.
_MIN_SIMPLIFIED_VERTICES = 32  # A shorter outline keeps its shape, since `_TOLERANCE` is a large part of its size.
_COLLINEAR_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Polygon:
    """A connected region: its `exterior`, and the outlines of its `holes`."""

    exterior: Ring
    holes: list[Ring]

    @property
    def rings(self) -> list[Ring]:
        return [self.exterior, *self.holes]


def make_box_polygon(box: Sequence[float]) -> Polygon:
    """Make the polygon of `box`, which is x0, y0, x1, y1."""
    x0, y0, x1, y1 = box
    return Polygon(np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]], np.float64), [])


def trace_polygons(mask: Rle) -> list[Polygon]:
    """Trace each 4-connected region of `mask`, in time proportional to the area of its bounding box.

    Args:
        mask: A compressed RLE.

    Returns:
        The regions, the largest first. The outlines run along the outer edges of the boundary pixels.
    """
    from scipy import ndimage  # Importing these would slow every command.
    from skimage.measure import find_contours

    window, left, top = decode_window(mask)
    if not window.size:
        return []
    labels, _ = ndimage.label(window)
    polygons = []
    for label, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
        # Contours are (row, column) of pixel centers in the padded region, whose first center is at -0.5.
        origin = np.array([left + columns.start, top + rows.start]) - 0.5
        rings = []
        for contour in find_contours(np.pad(labels[rows, columns] == label, 1), 0.5):
            tolerance = _TOLERANCE if len(contour) >= _MIN_SIMPLIFIED_VERTICES else _COLLINEAR_TOLERANCE
            simplified = _simplify_contour(contour, tolerance)
            rings.append((simplified if compute_signed_area(simplified) else contour)[:-1, ::-1] + origin)
        exterior, *holes = sorted(rings, key=lambda ring: -abs(compute_signed_area(ring)))
        polygons.append(Polygon(exterior, holes))
    return sorted(polygons, key=lambda polygon: -abs(compute_signed_area(polygon.exterior)))


def _simplify_contour(contour: Ring, tolerance: float) -> Ring:
    """Run Douglas–Peucker on a closed `contour`, splitting all segments at once; scikit-image loops over them."""
    points = contour[:, 0] + 1j * contour[:, 1]
    is_kept = np.zeros(len(points), np.bool_)
    is_kept[[0, np.abs(points - points[0]).argmax(), -1]] = True
    while True:
        kept_indices = np.flatnonzero(is_kept)
        segment_indices = is_kept[:-1].cumsum() - 1  # Of each point but the last.
        offsets = points[:-1] - points[kept_indices[segment_indices]]
        directions = np.diff(points[kept_indices])[segment_indices]
        distances = np.abs(offsets - (offsets / directions).real.clip(0, 1) * directions)
        max_distances = np.maximum.reduceat(distances, kept_indices[:-1])[segment_indices]
        farthest_indices = np.flatnonzero((distances == max_distances) & (distances > tolerance))
        if not len(farthest_indices):
            return contour[is_kept]
        is_first = np.diff(segment_indices[farthest_indices], prepend=-1) > 0
        is_kept[farthest_indices[is_first]] = True


def compute_signed_area(ring: Ring) -> float:
    """Compute the area of `ring`, which is positive if it runs counterclockwise with the y axis pointing up."""
    x, y = (ring - ring[0]).T
    return float(x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2


def join_rings(rings: list[Ring]) -> Ring:
    """Join `rings` into one, for formats without holes or parts, by bridges of zero width between nearest vertices."""
    joined, *other_rings = rings
    if not other_rings:
        return joined
    from scipy.spatial import KDTree

    for ring in other_rings:
        distances, joined_indices = KDTree(joined).query(ring)
        index = int(distances.argmin())
        joined_index = joined_indices[index]
        joined = np.concatenate([joined[: joined_index + 1], ring[index:], ring[: index + 1], joined[joined_index:]])
    return joined
