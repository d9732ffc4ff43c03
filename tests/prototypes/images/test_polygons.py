"""Outlines of masks."""

import numpy as np
import pytest
from scipy import ndimage

from prototypes.images import rle
from prototypes.images.polygons import join_rings, trace_polygons

SIDE = 120


@pytest.mark.parametrize("seed", range(10))
def test_one_joined_ring_reproduces_a_mask_with_parts_and_holes(seed):
    mask = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(SIDE, SIDE)), 5) > 0
    polygons = trace_polygons(rle.encode_mask(mask))
    assert len(polygons) == ndimage.label(mask)[1]
    ring = join_rings([ring for polygon in polygons for ring in polygon.rings])
    assert ring.min() >= 0 and ring.max() <= SIDE
    restored = rle.decode_mask(rle.to_rle([ring.ravel().tolist()], SIDE, SIDE))
    assert (restored & mask).sum() / (restored | mask).sum() > 0.95


def test_a_pixel_has_an_outline_and_an_empty_mask_has_none():
    (polygon,) = trace_polygons(rle.encode_box((3, 5, 4, 6), SIDE, SIDE))
    assert [*polygon.exterior.min(axis=0), *polygon.exterior.max(axis=0)] == [3, 5, 4, 6]
    assert trace_polygons(rle.encode_mask(np.zeros((4, 4), bool))) == []
