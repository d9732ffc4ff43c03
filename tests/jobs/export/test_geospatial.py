"""Map coordinates, and rasters that are too large to copy whole."""

import json
from functools import partial

import geopandas
import numpy as np
import pyproj
import pytest
import tifffile
from PIL import Image
from pycocotools.coco import COCO
from rasterio import Affine

from benchmarks import stub_detector
from benchmarks.large_raster import RasterStubDetector
from devit_model.errors import UserError
from jobs.export import export, write_export
from jobs.report import report
from prototypes.images import content, rle
from prototypes.images.decoding import decode_image
from prototypes.storage import StoragePath
from tests.jobs.export.inputs import write_hashed_run
from tests.jobs.written_runs import make_row, write_run
from tests.prototypes.images.geotiffs import CRS, TRANSFORM, low_pixel_limit, write_geotiff  # noqa: F401

PIXEL_SIZE = 0.25  # In meters.
BOXES = [(100, 60, 130, 80), (500, 240, 530, 270), (700, 700, 740, 720)]
DETECTOR_CLASS = partial(RasterStubDetector, tile_size=256)
BLANK = np.zeros((48, 64), "u1")


def read_features(file):
    return geopandas.read_parquet(file) if file.suffix == ".parquet" else geopandas.read_file(file)


def make_orthophoto():
    samples = np.full((768, 1024, 3), 300, "u2")
    samples[:, 768:] = 0
    for x0, y0, x1, y1 in BOXES:
        samples[y0:y1, x0:x1] = 4000
    return samples


def assert_features_are_at(file, boxes):
    features = read_features(file).sort_values("x0").to_crs(CRS)
    assert len(features) == len(boxes)
    for polygon, (x0, y0, x1, y1) in zip(features.geometry, boxes, strict=True):
        corners = np.array(polygon.exterior.coords)
        for corner in [(x0, y0), (x1, y0), (x1, y1), (x0, y1)]:
            assert np.linalg.norm(corners - TRANSFORM @ corner, axis=1).min() < PIXEL_SIZE / 100
        assert polygon.exterior.is_ccw


@pytest.fixture
def orthophoto_run(tmp_path, low_pixel_limit, monkeypatch):  # noqa: F811
    """The output of the label job on a rotated, cloud-optimized GeoTIFF, which fails any attempt to read it whole."""
    path = write_geotiff(tmp_path / "photos/ortho.tif", make_orthophoto(), driver="COG", nodata=0, overviews="none")
    read = StoragePath.read

    def read_other_file(file, *arguments):
        assert file.name != path.name
        return read(file, *arguments)

    monkeypatch.setattr(content, "_MAX_UNPROBED_FILE_BYTES", 0)
    monkeypatch.setattr(StoragePath, "read", read_other_file)
    stub_detector.label(tmp_path / "photos", tmp_path / "out", pooled=False, detector_class=DETECTOR_CLASS)
    return tmp_path / "out"


def test_objects_in_a_large_rotated_raster_land_on_their_map_coordinates(orthophoto_run, tmp_path):
    for name, options in [("a.geojson", {}), ("a.parquet", {}), ("utm.parquet", {"crs": CRS})]:
        export(orthophoto_run, tmp_path / name, format="geojson" if "json" in name else "geoparquet", **options)
        assert_features_are_at(tmp_path / name, BOXES)
    assert read_features(tmp_path / "utm.parquet").crs == CRS
    x, y = TRANSFORM @ BOXES[0][:2]
    assert len(geopandas.read_parquet(tmp_path / "utm.parquet", bbox=(x - 1, y - 1, x + 1, y + 1))) == 1
    feature = json.loads((tmp_path / "a.geojson").read_text())["features"][0]
    assert feature["geometry"]["coordinates"][0][0] == pytest.approx([15, 49.65], abs=0.01)  # Longitude first.
    assert {"path": "ortho.tif", "label": "cat", "source": "model"}.items() <= feature["properties"].items()


def test_a_large_raster_is_copied_as_tiles_and_split_by_area(orthophoto_run, tmp_path):
    summary = write_export(orthophoto_run, tmp_path / "set", copy_images=True, tile=256, validation=0.2)
    assert summary.subset_counts == {"train": 6, "val": 3}  # The fourth column has no data.
    pixel_count = 0
    for subset in ("train", "val"):
        document = COCO(tmp_path / f"set/annotations.{subset}.json")
        for image_id, image in document.imgs.items():
            expected_mask = np.zeros((image["height"], image["width"]), bool)
            for annotation in document.imgToAnns[image_id]:
                x, y, width, height = map(int, annotation["bbox"])
                expected_mask[y : y + height, x : x + width] = True
            is_bright = np.asarray(Image.open(tmp_path / "set/images" / image["file_name"]))[..., 0] > 200
            assert not (expected_mask & ~is_bright).any()
            pixel_count += expected_mask.sum()
    assert pixel_count == 30 * 20 + (30 * 30 - 12 * 14) + 40 * 20  # Under a fifth of the second box is in one tile.
    assert (tmp_path / "set/images/ortho_x512_y256.png").is_file()


def test_a_report_and_a_rerun_do_not_read_a_large_raster_whole(orthophoto_run, tmp_path, caplog):
    report(orthophoto_run, tmp_path / "report.html")
    assert "ortho.tif" not in caplog.text
    assert "data:image/jpeg" in (tmp_path / "report.html").read_text()
    (tmp_path / "photos/ortho.tif").touch()
    stub_detector.label(tmp_path / "photos", orthophoto_run, pooled=False)  # This detector would find other boxes.
    assert export(orthophoto_run, tmp_path / "a.json") == len(BOXES)


@pytest.mark.usefixtures("low_pixel_limit")
def test_a_raster_in_a_store_is_labeled_and_exported(tmp_path, s3, monkeypatch):
    monkeypatch.setattr(content, "_MAX_UNPROBED_FILE_BYTES", 0)
    s3.put_file(str(write_geotiff(tmp_path / "a.tif", make_orthophoto(), tiled=True)), f"{s3.bucket}/photos/a.tif")
    stub_detector.label(f"s3://{s3.bucket}/photos", tmp_path / "out", pooled=False, detector_class=DETECTOR_CLASS)
    export(tmp_path / "out", tmp_path / "a.parquet", format="geoparquet")
    assert_features_are_at(tmp_path / "a.parquet", BOXES)


def test_images_without_a_georeference_are_left_out_and_a_replaced_file_is_refused(tmp_path, caplog):
    files = {
        "a.tif": write_geotiff(tmp_path / "a.tif", BLANK).read_bytes(),
        "b.tif": write_geotiff(tmp_path / "b.tif", BLANK, crs=None).read_bytes(),
        "c.png": b"not read",
    }
    output_directory = write_hashed_run(tmp_path, files)
    summary = write_export(output_directory, tmp_path / "a.geojson", format="geojson")
    assert (summary.image_count, summary.detection_count, summary.skipped_counts) == (1, 1, {"no_georeference": 2})
    assert "are left out: 2" in caplog.text
    write_geotiff(tmp_path / "photos/a.tif", BLANK, transform=Affine.translation(9, 9) @ TRANSFORM)
    with pytest.raises(UserError, match="has changed since it was labeled"):
        export(output_directory, tmp_path / "a.geojson", format="geojson")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_orientation_tag_does_not_move_an_object(tmp_path, orientation):
    samples = BLANK.copy()
    samples[4:10, 20:30] = 255
    with tifffile.TiffFile(write_geotiff(tmp_path / "plain.tif", samples)) as file:
        tags = [(tag.code, tag.dtype, tag.count, tag.value) for tag in file.pages.first.tags if tag.code > 33000]
    tifffile.imwrite(tmp_path / "a.tif", samples, extratags=[*tags, (274, "H", 1, orientation)])
    image = Image.fromarray(decode_image((tmp_path / "a.tif").read_bytes()).pixels)
    row = make_row("a.tif", ("cat", 0.9, image.getbbox()), size=image.size, uri=str(tmp_path / "a.tif"))
    export(write_run(tmp_path, {"cat": 0.5}, [row]), tmp_path / "a.parquet", format="geoparquet")
    assert_features_are_at(tmp_path / "a.parquet", [(20, 4, 30, 10)])


@pytest.mark.parametrize(("format", "name"), [("geojson", "a.geojson"), ("geoparquet", "a.parquet")])
def test_a_mask_becomes_a_valid_multipolygon_with_its_holes(tmp_path, format, name):
    mask = BLANK.astype(bool)
    mask[4:44, 4:44] = mask[10:20, 50:60] = True
    mask[14:34, 14:34] = False
    row = make_row("a.tif", ("cat", 0.9, [4, 4, 60, 44], rle.encode_mask(mask)))
    row["uri"] = str(write_geotiff(tmp_path / "a.tif", BLANK))
    export(write_run(tmp_path, {"cat": 0.5}, [row], masks=True), tmp_path / name, format=format, polygons=True)
    (shape,) = read_features(tmp_path / name).to_crs(CRS).geometry
    assert shape.is_valid
    assert [[ring.is_ccw for ring in (part.exterior, *part.interiors)] for part in shape.geoms] == [
        [True, False],
        [True],
    ]
    assert shape.area == pytest.approx(mask.sum() * PIXEL_SIZE**2, rel=0.03)


def test_a_box_across_the_antimeridian_stays_small(tmp_path):
    x, y = pyproj.Transformer.from_crs("OGC:CRS84", "EPSG:32660").transform(180, 52)
    path = write_geotiff(tmp_path / "a.tif", BLANK, crs="EPSG:32660", transform=Affine(1, 0, x - 4, 0, -1, y))
    export(write_hashed_run(tmp_path, {"a.tif": path.read_bytes()}), tmp_path / "a.geojson", format="geojson")
    west, _, east, _ = read_features(tmp_path / "a.geojson").total_bounds
    assert west < 180 < east < west + 0.001


def test_a_local_coordinate_system_is_not_passed_off_as_longitude_and_latitude(tmp_path):
    crs = 'LOCAL_CS["site",UNIT["metre",1]]'
    output_directory = write_hashed_run(
        tmp_path, {"a.tif": write_geotiff(tmp_path / "a.tif", BLANK, crs=crs).read_bytes()}
    )
    with pytest.raises(UserError, match=r"a\.tif: its coordinates cannot be converted"):
        export(output_directory, tmp_path / "a.geojson", format="geojson")
    assert export(output_directory, tmp_path / "a.parquet", format="geoparquet", crs=crs) == 1
