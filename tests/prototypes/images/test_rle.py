"""Run-length encoding of masks."""

import numpy as np
import pytest

from prototypes.images import rle


@pytest.mark.parametrize("seed", range(30))
def test_encoding_a_window_equals_encoding_the_full_mask(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(1, 9, 2).tolist()
    top = int(rng.integers(height))
    left = int(rng.integers(width))
    window = rng.random((rng.integers(height - top + 1), rng.integers(width - left + 1))) < rng.choice([0.5, 1])
    full_mask = np.zeros((height, width), bool)
    full_mask[top : top + window.shape[0], left : left + window.shape[1]] = window
    assert rle.encode_window(window, left, top, height, width) == rle.encode_mask(full_mask)


@pytest.mark.parametrize("seed", range(30))
def test_decoding_a_window_and_resizing_agree_with_the_full_mask(seed):
    rng = np.random.default_rng(seed)
    height, width, new_height, new_width = rng.integers(1, 90, 4).tolist()
    mask = np.zeros((height, width), bool)
    region = mask[rng.integers(height) * (seed % 2) :, rng.integers(width) :]
    region[:] = rng.random(region.shape) < rng.choice([0, 0.02, 0.5, 1])
    encoded = rle.encode_mask(mask)
    assert rle.encode_window(*rle.decode_window(encoded), height, width) == encoded
    rows = ((np.arange(new_height) + 0.5) * height // new_height).astype(int)
    columns = ((np.arange(new_width) + 0.5) * width // new_width).astype(int)
    assert np.array_equal(rle.decode_mask(rle.resize_rle(encoded, new_width, new_height)), mask[np.ix_(rows, columns)])


def test_a_mask_in_four_gigapixels_survives_encoding():
    window, left, top = rle.decode_window(rle.encode_box((60_000, 50_000, 60_030, 50_020), 65_000, 65_000))
    assert (window.shape, left, top) == ((20, 30), 60_000, 50_000)
    assert window.all()
