"""Behavior that all formats share: filtering, image copies, and validation of the options and the destination."""

import json
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pytest
from PIL import ExifTags, Image

from devit_model.errors import UserError
from jobs.export import export
from jobs.output.directory import OutputDirectory
from jobs.output.shard_stats import repair_derived_files
from jobs.output.tables import MANIFEST_SCHEMA, to_parquet
from jobs.report import report
from prototypes.images.decoding import decode_image
from tests.jobs.export.inputs import BOX, update_settings
from tests.jobs.written_runs import make_error_row, make_row, write_run
from tests.tools import encode_test_image, open_sample_image, run_devit, write_files

FORMATS = ["coco", "label-studio", "cvat", "csv", "yolo", "voc"]


@pytest.fixture
def output_directory(tmp_path):
    rows = [
        make_row("a.png", ("cat", 0.9, BOX), ("Big dog", 0.6, BOX), ("cat", 0.2, BOX)),
        make_error_row("broken.jpg"),
        make_row("b/c.png", ("Big dog", 0.8, BOX)),
    ]
    return write_run(tmp_path, {"cat": 0.5, "Big dog": 0.7}, rows)


def test_annotation_ids_are_unique_in_crowded_images(tmp_path):
    output_directory = write_run(
        tmp_path, {"cat": 0.5}, [make_row(f"{name}.png", *[("cat", 0.9, BOX)] * 250) for name in "abc"]
    )
    repair_derived_files(OutputDirectory.open(output_directory))
    export(output_directory, tmp_path / "set.json", format="coco")
    merged, *shards = (
        json.loads(file.read_text()) for file in [tmp_path / "set.json", *output_directory.glob("coco/*.json")]
    )
    assert [annotation["id"] for annotation in merged["annotations"]] == list(range(1, 751))
    assert len({annotation["id"] for shard in shards for annotation in shard["annotations"]}) == 750


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("settings", "count"),
    [({}, 2), ({"min_score": 0}, 4), ({"min_score": 2}, 0), ({"classes": ["big  DOG"], "min_score": 0.5}, 1)],
)
def test_min_score_and_classes_filter_the_detections(output_directory, tmp_path, format, settings, count, caplog):
    assert export(output_directory, tmp_path / "set", format=format, **settings) == count
    assert "are left out: 1" in caplog.text


def test_class_filter_keeps_coco_ids_and_renumbers_yolo_ids(output_directory, tmp_path):
    export(output_directory, tmp_path / "set.json", classes="big dog")
    document = json.loads((tmp_path / "set.json").read_text())
    assert [(category["id"], category["name"]) for category in document["categories"]] == [(2, "Big dog")]
    assert [(annotation["image_id"], annotation["category_id"]) for annotation in document["annotations"]] == [(3, 2)]
    export(output_directory, tmp_path / "set", format="YOLO", classes=["big dog"])
    assert (tmp_path / "set/labels/train/c.txt").read_text() == "0 0.250000 0.500000 0.250000 0.666667\n"


def test_export_keeps_the_row_order_across_batches(tmp_path):
    rows = [make_row(f"{index}.png", *[("cat", 0.9, [index, 0, 60, 9])] * (index % 3)) for index in range(1, 41)]
    export(write_run(tmp_path, {"cat": 0.5}, rows, shard_size=40), tmp_path / "set", copy_images=True)
    document = json.loads((tmp_path / "set/annotations.json").read_text())
    assert [(annotation["image_id"], annotation["bbox"][0]) for annotation in document["annotations"]] == [
        (index, index) for index in range(1, 41) for _ in range(index % 3)
    ]
    assert {file.name for file in (tmp_path / "set/images").iterdir()} == {f"{index}.png" for index in range(1, 41)}


@pytest.mark.parametrize("format", ["coco", "label-studio"])
def test_run_with_only_errors_gives_a_valid_empty_file(tmp_path, format):
    output_directory = write_run(tmp_path, {"cat": 0.5}, [make_error_row("a.jpg")])
    for _ in range(2):
        export(output_directory, tmp_path / "set.json", format=format)
    document = json.loads((tmp_path / "set.json").read_text())
    assert (document["images"] if format == "coco" else document) == []


@pytest.mark.parametrize("format", ["coco", "yolo", "voc", "csv", "label-studio"])
def test_copies_stay_inside_the_export_for_any_path(output_directory, tmp_path, format):
    paths = ["../x.png", "../../x.png", f"{tmp_path}/x.png", "..\\x.png", "s3://b/x.png", ".x.png", "a\nb.png", ".."]
    paths += [f"{'é' * 200}{index}.png" for index in range(2)]
    rows = [make_row(path, ("../x", 0.9, BOX), uri=f"{tmp_path}/photos/a.png") for path in paths]
    other_run = write_run(tmp_path / "other", {"../x": 0.5}, rows)
    target = tmp_path / "deep/down/set"
    before = read_files(tmp_path)
    export(other_run, target, format=format, copy_images=True)
    written_files = {file: data for file, data in read_files(tmp_path).items() if before.get(file) != data}
    assert all(target in file.parents and not file.name.startswith(".") for file in written_files)
    assert list(written_files.values()).count((tmp_path / "photos/a.png").read_bytes()) == len(paths)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", [3, 6])
def test_copy_is_upright_for_loaders_that_ignore_exif(tmp_path, format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encode_test_image(open_sample_image("chelsea.png").resize((90, 60)), format, exif=exif)
    decoded_image = decode_image(data)
    file = write_files(tmp_path, {"a.jpg": data}) / "a.jpg"
    output_directory = write_run(
        tmp_path, {"cat": 0.5}, [make_row("a.jpg", size=(decoded_image.width, decoded_image.height), uri=str(file))]
    )
    export(output_directory, tmp_path / "set", copy_images=True)
    copy = Image.open(tmp_path / "set/images/a.jpg")
    assert copy.getexif().get(ExifTags.Base.Orientation, 1) == 1
    assert np.abs(np.asarray(copy, int) - decoded_image.pixels).mean() < 3


@pytest.mark.parametrize("image_option", ["copy_images", "link_images"])
def test_missing_image_rolls_back_the_export_and_images_option_relocates_it(output_directory, tmp_path, image_option):
    shutil.copytree(tmp_path / "photos", tmp_path / "moved")
    (tmp_path / "photos/b/c.png").unlink()
    with pytest.raises(UserError, match=r"c\.png: .*--images"):
        export(output_directory, tmp_path / "set", format="voc", **{image_option: True})
    assert not (tmp_path / "set").exists()
    export(output_directory, tmp_path / "set", format="voc", images=tmp_path / "moved", **{image_option: True})
    file = tmp_path / "set/JPEGImages/c.png"
    assert file.read_bytes() == (tmp_path / "moved/b/c.png").read_bytes()
    assert file.is_symlink() == (image_option == "link_images")


@pytest.mark.parametrize("data", [b"<html>", encode_test_image(Image.new("RGB", (5, 5)))])
def test_replaced_image_is_not_copied(output_directory, tmp_path, data):
    (tmp_path / "photos/a.png").write_bytes(data)
    with pytest.raises(UserError, match=r"a\.png: (has changed since|not an image|is 5×5)"):
        export(output_directory, tmp_path / "set", copy_images=True)


def test_tar_file_may_be_moved_but_not_modified(tmp_path):
    names = ["a.png", "x::y/[b]*.png", f"{'long' * 40}.png"]
    images = {name: encode_test_image(Image.new("RGB", (64, 48), (index, 0, 0))) for index, name in enumerate(names)}
    archive = tmp_path / "shards/0.tar"
    directory = write_files(tmp_path / "files", images)
    archive.parent.mkdir()
    with tarfile.open(archive, "w") as tar:
        for name in names:
            tar.add(directory / name, name)
    with tarfile.open(archive) as tar:
        entries = [
            {"image_id": index, "offset": member.offset_data, "size": member.size}
            for index, member in enumerate(tar, 1)
        ]
    rows = [make_row(f"0.tar/{name}", ("cat", 0.9, BOX), uri=f"tar://{name}::{archive}") for name in names]
    output_directory = write_run(tmp_path, {"cat": 0.5}, rows)
    for part_index, part in enumerate([[entry | {"offset": 1024} for entry in entries], entries]):
        OutputDirectory.open(output_directory).get_file("manifest", part_index).write(
            to_parquet(pa.Table.from_pylist(part, MANIFEST_SCHEMA))
        )
    with pytest.raises(UserError, match="add --copy-images"):
        export(output_directory, tmp_path / "tasks.json", format="label-studio")

    moved_directory = archive.parent.rename(tmp_path / "moved")
    export(output_directory, tmp_path / "set", copy_images=True, images=moved_directory)
    assert {name: (tmp_path / "set/images/0.tar" / name).read_bytes() for name in names} == images
    report(output_directory, tmp_path / "report.html", images=moved_directory)
    assert (tmp_path / "report.html").read_text().count("<img ") == 10  # Crops, and their whole images.
    (moved_directory / "0.tar").write_bytes(bytes(512) + (moved_directory / "0.tar").read_bytes())
    with pytest.raises(UserError, match=r"0\.tar: has changed"):
        export(output_directory, tmp_path / "other", copy_images=True, images=moved_directory)


@pytest.mark.parametrize(
    "name", ["run.json", "_SUCCESS", "manifest/9.parquet", "images/a/b", "coco/000000.json", "detections", "archives/a"]
)
@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_destination_among_the_run_files_is_refused_through_a_symlink_too(output_directory, tmp_path, name, format):
    (tmp_path / "link").symlink_to(output_directory)
    for root in (output_directory, tmp_path / "link"):
        with pytest.raises(UserError, match="the run's own files"):
            export(output_directory, root / name, format=format)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("multi_label", "settings", "count"),
    [
        (False, {}, 1),
        (False, {"classes": "dog"}, 0),
        (False, {"min_score": 0.1}, 1),
        (False, {"min_score": 0}, 3),
        (False, {"min_score": 0, "classes": "dog"}, 1),
        (True, {}, 2),
        (True, {"classes": "dog"}, 1),
    ],
)
def test_object_has_one_label_unless_the_run_is_multi_label(tmp_path, format, multi_label, settings, count):
    rows = [make_row("a.png", ("cat", 0.9, BOX), ("dog", 0.8, BOX), ("owl", 0.2, BOX))]
    output_directory = update_settings(
        write_run(tmp_path, dict.fromkeys(["cat", "dog", "owl"], 0.5), rows), multi_label=multi_label
    )
    assert export(output_directory, tmp_path / "set", format=format, **settings) == count
    if format == "coco":
        assert len(json.loads((tmp_path / "set").read_text())["annotations"]) == count


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        ("photos", {"format": "yolo"}, "is not empty"),
        ("photos", {}, "is a directory"),
        ("photos/a.png", {"format": "voc"}, "is a file"),
        ("photos/a.png/set.json", {}, "cannot write there"),
        ("set.json", {"copy_images": True}, "names a directory"),
        ("set", {"format": "tfrecord"}, "'label-studio'"),
        ("set", {"min_score": float("nan")}, "min_score = nan"),
        ("set", {"validation": 20}, "validation = 20"),
        ("set", {"classes": ["dog"]}, "no class 'dog'; it has cat, Big dog"),
        ("set", {"copy_images": True, "link_images": True}, "cannot go with --copy-images"),
        ("set.zip", {"format": "cvat", "link_images": True}, "cannot go with a zip"),
        ("set.json", {"classes": []}, "classes is empty"),
        ("set.json", {"keep_metadata": True}, "--keep-metadata has no effect"),
        *(("set", {"format": name, "images": "moved"}, "--images has no effect") for name in ("coco", "cvat", "csv")),
        ("set.zip", {"format": "cvat", "validation": 0.3}, "--validation needs --copy-images"),
        ("set.json", {"validation": "people"}, "or 'human'"),
        ("set.json", {"validation": "human"}, "no corrected image"),
        ("set.json", {"group_by": "directory"}, "--group-by has no effect"),
        ("set", {"format": "yolo", "group_by": "site"}, "--group-by site: the run has no such column"),
        ("set.json", {"uncertainty_margin": 0.1}, "no effect without --skip-uncertain"),
        ("set.json", {"polygons": True}, "label with --masks"),
        ("set", {"format": "voc", "polygons": True}, "not for voc"),
        ("set.json", {"tile": 512}, "--tile has no effect"),
        ("set", {"format": "geojson", "copy_images": True}, "holds no images"),
        ("set", {"format": "geojson", "crs": "EPSG:3857"}, "--crs is for geoparquet"),
        ("set", {"format": "geoparquet", "crs": "photos/a.png"}, "not a known coordinate system"),
        ("set", {"format": "geoparquet", "crs": "EPSG:1"}, "not a known coordinate system"),
        ("set", {"format": "geojson"}, "needs GeoTIFFs"),
    ],
)
def test_invalid_option_raises_and_writes_nothing(output_directory, tmp_path, target, settings, message):
    before = read_files(tmp_path)
    with pytest.raises(UserError, match=message):
        export(output_directory, tmp_path / target, **settings)
    assert read_files(tmp_path) == before


def test_s3_export_equals_local_export(tmp_path, s3):
    rows = [make_row(f"x [{index}]*.png", ("cat", 0.9, BOX), uri=f"s3://{s3.bucket}/a#1.png") for index in range(40)]
    s3.pipe_file(f"{s3.bucket}/a#1.png", encode_test_image(Image.new("RGB", (64, 48))))
    output_directory = write_run(tmp_path, {"cat": 0.5}, rows, shard_size=20)
    for root in (f"s3://{s3.bucket}/sets", tmp_path / "sets"):
        export(output_directory, f"{root}/yolo", format="yolo", copy_images=True)
        export(output_directory, f"{root}/coco.json")
    stored_files = {key.removeprefix(f"{s3.bucket}/"): s3.cat_file(key) for key in s3.find(f"{s3.bucket}/sets")}
    assert stored_files == {
        str(file.relative_to(tmp_path)): data for file, data in read_files(tmp_path / "sets").items()
    }
    with pytest.raises(UserError, match="a link needs a local file"):
        export(output_directory, tmp_path / "linked", link_images=True)


@pytest.mark.slow
def test_cli_passes_its_options_and_warns_of_an_unfinished_run(output_directory, tmp_path):
    (output_directory / "_SUCCESS").unlink()
    options = "--format yolo --class cat --min-score 0.1 --validation 0.5 --copy-images --images photos --to set"
    result = run_devit("export", output_directory, *options.split(), "--keep-metadata", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "Exported 2 detections.\nImages: 2 (1 in train, 1 in val)\n"), (
        result.stderr
    )
    assert "unfinished" in result.stderr and (tmp_path / "set/images/val/a.png").is_file()
