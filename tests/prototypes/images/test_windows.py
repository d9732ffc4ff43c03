"""Rasters that are decoded window by window."""

import hashlib
import sys

import numpy as np
import pytest
import tifffile

from prototypes.images import content, limits, windows
from prototypes.images.content import LargeRaster, compute_content_sha256, read_image_content
from prototypes.images.decoding import ImageError, decode_image, read_image, to_decoded_image
from prototypes.images.regions import render_region
from prototypes.storage import StoragePath, StorageUnavailableError
from tests.prototypes.images.geotiffs import MAX_PIXELS, low_pixel_limit, write_geotiff  # noqa: F401
from tests.tools import open_sample_image

WIDTH = 640
HEIGHT = 400
RGB = np.array(open_sample_image("coffee.png").resize((WIDTH, HEIGHT)))
RGB[0, :2] = [[0], [255]]
WIDE = RGB.astype("u2") * 16 + 100
HAS_DATA = np.broadcast_to(np.arange(WIDTH) < 400, (HEIGHT, WIDTH))
TILED = {"tiled": True, "blockxsize": 128, "blockysize": 128}
BOXES = [(left, top, left + 160, top + 200) for top in (0, 150, 200) for left in (0, 100, 240, 480)]

CASES = {
    "strips": (RGB, {}, None),
    "planar tiles": (RGB, TILED | {"interleave": "band", "compress": "lzw"}, None),
    "cloud-optimized": (WIDE, {"driver": "COG", "blocksize": 128}, None),
    "gray": (WIDE[..., 1], TILED, None),
    "white is zero": (WIDE[..., 1], {"photometric": "MINISWHITE"}, None),
    "bands": (np.dstack([WIDE // 2, WIDE]), TILED, (6, 5, 4)),
    "infrared tagged as alpha": (np.dstack([RGB, 60 + RGB[..., 1] // 2]), {}, None),
    "nodata": (np.where(HAS_DATA[..., None], WIDE.astype("i2"), -9999), {"nodata": -9999}, None),
    "8-bit nodata": (RGB * HAS_DATA[..., None], {"nodata": 0}, None),
    "nan": (np.where(HAS_DATA[..., None], RGB / np.float32(255), np.nan), TILED, None),
    "alpha": (np.dstack([RGB, HAS_DATA * np.uint8(255)]), TILED, None),
    "16-bit alpha": (np.dstack([WIDE, HAS_DATA * np.uint16(65535)]), {"photometric": "RGB", "alpha": "YES"}, None),
    "mask": (WIDE, TILED | {"mask": HAS_DATA}, None),
}
CASES_WITH_GAPS = ("nodata", "8-bit nodata", "nan", "alpha", "16-bit alpha", "mask")


def open_raster(path, bands=None):
    return to_decoded_image(path, bands=bands).windows


@pytest.mark.parametrize("name", CASES)
def test_windows_show_the_pixels_of_the_whole_image_and_skip_regions_without_data(name, tmp_path, request):
    samples, profile, bands = CASES[name]
    path = write_geotiff(tmp_path / "a.tif", samples, **profile)
    expected = decode_image(path.read_bytes(), bands=bands).pixels
    request.getfixturevalue("low_pixel_limit")
    for box, window in zip(BOXES, open_raster(path, bands).read_windows(BOXES), strict=True):
        left, top, right, bottom = box
        assert (window is None) == (name in CASES_WITH_GAPS and left >= 400)
        if window:
            assert window.region == box
            assert np.array_equal(window.pixels, expected[top:bottom, left:right])


@pytest.mark.usefixtures("low_pixel_limit")
class TestLargeRasters:
    def test_a_sample_value_has_one_brightness_in_dark_and_bright_windows(self, tmp_path):
        samples = np.where(HAS_DATA, 1000, 9000).astype("u2") + RGB[..., 0]
        samples[[10, 10], [10, 610]] = 1200
        reader = open_raster(write_geotiff(tmp_path / "a.tif", samples))
        dark, bright = reader.read_windows([(0, 0, 40, 40), (600, 0, 640, 40)])
        assert dark.pixels[10, 10, 0] == bright.pixels[10, 10, 0] < 10
        assert np.median(bright.pixels) > 240

    @pytest.mark.parametrize("max_side", [40, 100, 200])
    def test_a_reduced_window_reports_the_region_that_it_covers(self, tmp_path, max_side, monkeypatch):
        monkeypatch.setattr(windows, "_MAX_READ_BYTES", 300_000)
        monkeypatch.setattr(windows, "_MAX_BLOCK_ROW_BYTES", 128 * 150)
        ramp = np.broadcast_to((np.arange(WIDTH) % 256).astype("u1"), (HEIGHT, WIDTH))
        for window in open_raster(write_geotiff(tmp_path / "a.tif", ramp, **TILED)).read_windows(BOXES, max_side):
            left, _, right, _ = window.region
            column_count = window.pixels.shape[1]
            centers = left + (np.arange(column_count) + 0.5) * (right - left) / column_count
            assert np.abs((centers - 0.5 - window.pixels[0, :, 0] + 128) % 256 - 128).max() <= 0.51

    def test_a_crop_is_read_at_full_resolution_and_padded_with_black(self, tmp_path):
        image = to_decoded_image(write_geotiff(tmp_path / "a.tif", RGB))
        assert image.pixels.shape == (160, 256, 3)
        crop = np.asarray(render_region(image, (-10, 20, 40, 70), 100))
        assert np.array_equal(crop[:, 10:], RGB[20:70, :40])
        assert not crop[:, :10].any()
        assert render_region(image, (0, 0, WIDTH, HEIGHT), 64).size == (64, 40)

    @pytest.mark.parametrize("max_unprobed_size", [0, 2**30])
    def test_only_a_large_tiff_stays_in_its_file(self, tmp_path, monkeypatch, max_unprobed_size):
        monkeypatch.setattr(content, "_MAX_UNPROBED_FILE_BYTES", max_unprobed_size)
        large_path = write_geotiff(tmp_path / "large.tif", RGB)
        small_path = write_geotiff(tmp_path / "small.tif", RGB[:100])
        raster = read_image_content(StoragePath.from_url(large_path))
        assert isinstance(raster, LargeRaster)
        assert compute_content_sha256(raster) == hashlib.sha256(large_path.read_bytes()).hexdigest()
        assert read_image_content(StoragePath.from_url(small_path)) == small_path.read_bytes()

    def test_an_example_image_is_not_replaced_by_its_overview(self, tmp_path):
        with pytest.raises(ImageError, match=r"a\.tif: larger than the limit"):
            read_image(StoragePath.from_url(write_geotiff(tmp_path / "a.tif", RGB)))

    def test_a_raster_without_data_has_no_windows(self, tmp_path):
        reader = open_raster(write_geotiff(tmp_path / "a.tif", np.zeros_like(WIDE), nodata=0))
        assert not any(reader.read_windows(BOXES))

    def test_a_sidecar_file_is_ignored(self, tmp_path):
        path = write_geotiff(tmp_path / "a.tif", RGB)
        write_geotiff(tmp_path / "a.tif.ovr", np.zeros_like(RGB[::2, ::2]))
        assert to_decoded_image(path).pixels.mean() == pytest.approx(RGB.mean(), abs=2)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"extratags": [(274, "H", 1, 6)]}, "Orientation tag is 6"),
            ({"photometric": "palette", "colormap": np.zeros((3, 256), "u2")}, "neither gray levels nor RGB"),
        ],
    )
    def test_an_unsupported_raster_is_refused_with_the_cause(self, tmp_path, options, message):
        tifffile.imwrite(tmp_path / "a.tif", np.full((HEIGHT, WIDTH), 7, "u1"), **options)
        with pytest.raises(ImageError, match=message):
            open_raster(tmp_path / "a.tif")

    def test_damage_a_missing_band_and_a_missing_extra_are_image_errors(self, tmp_path, monkeypatch):
        path = write_geotiff(tmp_path / "a.tif", RGB, **TILED, compress="deflate")
        data = path.read_bytes()
        with pytest.raises(ImageError, match="has 3 bands"):
            open_raster(path, (4, 3, 2))
        path.write_bytes(data[: len(data) // 2])
        with pytest.raises(ImageError, match="truncated"):
            open_raster(path)
        path.write_bytes(data[:5000] + bytes(len(data) - 5000))
        with pytest.raises(ImageError, match="damaged image"):
            open_raster(path)
        monkeypatch.setitem(sys.modules, "rasterio", None)
        with pytest.raises(ImageError, match=r"devit\[geo\]"):
            open_raster(path)

    def test_a_store_that_fails_is_not_reported_as_a_damaged_image(self, tmp_path, monkeypatch):
        path = write_geotiff(tmp_path / "a.tif", RGB, **TILED)
        data = path.read_bytes()
        remote_file = StoragePath.from_url(f"memory://{tmp_path.name}/a.tif")
        remote_file.write(data)
        reader = open_raster(remote_file)

        def read_header_only(file, start, end):
            if start:
                raise StorageUnavailableError("the store keeps failing")
            return data[:8192]

        monkeypatch.setattr(StoragePath, "read", read_header_only)
        with pytest.raises(StorageUnavailableError):
            reader.read_region((0, 200, 100, 300))


def test_samples_beyond_the_memory_limit_are_rendered_at_full_size(tmp_path, monkeypatch):
    path = write_geotiff(tmp_path / "a.tif", WIDE)
    expected = decode_image(path.read_bytes()).pixels
    monkeypatch.setattr(limits, "MAX_SAMPLE_BYTES", MAX_PIXELS)
    monkeypatch.setattr(windows, "_STRIP_PIXEL_COUNT", 100_000)
    assert isinstance(read_image_content(StoragePath.from_url(path)), LargeRaster)
    image = to_decoded_image(path)
    assert image.windows is None
    assert np.array_equal(image.pixels, expected)


def test_a_header_beyond_the_raster_limit_is_refused_before_any_pixel_is_read(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((4, 4), "u1"))
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as file:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            file.pages.first.tags[tag].overwrite(900_000)
    with pytest.raises(ImageError, match="larger than the limit of 32 gigapixels"):
        to_decoded_image(tmp_path / "a.tif")
