"""Review directories: what they contain, and how corrections are read back from them."""

import json
import re
import shutil
import zipfile

import numpy as np
import pytest
from PIL import ExifTags, Image

from devit_model.errors import UserError
from jobs.evaluate.output import evaluate
from jobs.review import review
from prototypes.annotations.reading import read_annotations
from prototypes.support.dataset import SupportSet
from tests.jobs.corrected_runs import invoke_cli
from tests.jobs.export.inputs import update_settings
from tests.jobs.written_runs import make_row, write_run
from tests.tools import make_coco_annotations, write_coco, write_files

THRESHOLDS = {"cat": 0.5, "dog": 0.4}
FORMATS = ["coco", "cvat", "label-studio", "voc", "yolo"]
IMAGE_SIZE = (200, 100)
BOX_A = [10.4, 10.6, 40.2, 40.7]
BOX_B = [60.5, 10.5, 80.5, 50.5]
BOX_C = [120.2, 50.3, 190.4, 90.1]
DETECTIONS = {
    "edited.png": [("cat", 0.55, BOX_A), ("dog", 0.45, BOX_B), ("cat", 0.52, BOX_C)],
    "x/emptied.jpg": [("dog", 0.41, BOX_C)],
    "x/untouched.png": [("cat", 0.51, BOX_B)],
}


@pytest.fixture
def output_directory(tmp_path):
    return write_run(
        tmp_path, THRESHOLDS, [make_row(path, *detections, size=IMAGE_SIZE) for path, detections in DETECTIONS.items()]
    )


def write_review(output_directory, format="coco"):
    """Write a review. Return its directory, and the name of each image's copy by original path."""
    directory = output_directory.parent / "review"
    review(output_directory, directory, format=format)
    images = json.loads((directory / "devit-review.json").read_text())["images"].values()
    return directory, {entry["path"]: entry["file"].rpartition("/")[2] for entry in images}


def write_tool_export(directory, names, boxes, name_template="{}"):
    """Write a COCO file as an annotation tool does: with new ids, integer coordinates, no scores, and renamed files."""
    objects = {
        name_template.format(names[path]): [
            (label, [*map(round, (x0, y0, x1 - x0, y1 - y0))]) for label, (x0, y0, x1, y1) in detections
        ]
        for path, detections in boxes.items()
    }
    document = make_coco_annotations(objects, IMAGE_SIZE)
    document["categories"] = document["categories"] or [{"id": 1, "name": "cat"}]
    return write_coco(directory, document, "result.json")


def read_corrections(*sources, **options):
    """Read `sources`, and return the labels and the negative boxes of each image."""
    return {
        image.name: (
            [instance.label for instance in image.instances],
            [np.round(negative.box, 1).tolist() for negative in image.negatives],
        )
        for image in read_annotations(sources, **options).images
    }


CORRECTED_BOXES = {
    "edited.png": [("cat", BOX_A), ("cat", BOX_B)],
    "x/emptied.jpg": [],
    "x/untouched.png": [("cat", BOX_B)],
}
EXPECTED_CORRECTIONS = {"edited.png": (["cat", "cat"], [BOX_C]), "x/emptied.jpg": ([], [BOX_C])}


@pytest.mark.parametrize("format", FORMATS)
def test_unmodified_review_is_refused(output_directory, format):
    directory, names = write_review(output_directory, format)
    assert len(names) == 3 and all(len(list(directory.rglob(name))) == 1 for name in names.values())
    with pytest.raises(UserError, match="nothing in it has been corrected"):
        read_annotations(directory)


@pytest.mark.parametrize("format", ["coco", "cvat", "voc", "yolo"])
def test_resaved_but_unchanged_labels_are_refused(output_directory, format):
    directory, _ = write_review(output_directory, format)
    if format == "cvat":
        shutil.unpack_archive(directory / "cvat.zip", directory / "back")
    for file in directory.rglob("*.*"):
        if file.suffix in (".json", ".xml", ".txt"):
            file.write_text(file.read_text() + "\n")
    with pytest.raises(UserError, match=r"no sign of having been reviewed, and are left out: 3"):
        read_annotations(directory)


@pytest.mark.parametrize(
    "name_template", ["{}", "images\\0badcafe-{}", "{}_png.rf.0123456789abcdef0123456789abcdef.jpg"]
)
@pytest.mark.parametrize("layout", ["in the directory", "zip in the directory", "file in it", "both named", "--images"])
def test_tool_export_gives_corrections_and_negatives(output_directory, tmp_path, layout, name_template):
    directory, names = write_review(output_directory)
    file = write_tool_export(
        directory if layout in ("in the directory", "file in it") else tmp_path / "tool",
        names,
        CORRECTED_BOXES,
        name_template,
    )
    if layout == "zip in the directory":
        shutil.make_archive(directory / "job", "zip", file.parent)
    sources = {"file in it": [file], "both named": [file, directory], "--images": [file]}.get(layout, [directory])
    assert (
        read_corrections(*sources, images=directory / "images" if layout == "--images" else None)
        == EXPECTED_CORRECTIONS
    )


@pytest.mark.slow
@pytest.mark.parametrize("format", ["voc", "yolo"])
def test_corrections_are_read_from_a_supervision_export_in_another_format(output_directory, tmp_path, format):
    import supervision

    directory, names = write_review(output_directory)
    dataset = supervision.DetectionDataset.from_coco(str(directory / "images"), str(directory / "annotations.json"))
    for path in ("edited.png", "x/emptied.jpg"):
        file = str(directory / "images" / names[path])
        dataset.annotations[file] = dataset.annotations[file][dataset.annotations[file].xyxy[:, 0] < 100]
    export_directory = tmp_path / "back"
    if format == "voc":
        dataset.as_pascal_voc(annotations_directory_path=str(export_directory))
    else:
        dataset.as_yolo(
            annotations_directory_path=str(export_directory / "labels"),
            data_yaml_path=str(export_directory / "data.yaml"),
        )
    assert read_corrections(export_directory, directory) == {
        "edited.png": (["cat", "dog"], [BOX_C]),
        "x/emptied.jpg": ([], [BOX_C]),
    }


def test_corrections_combine_with_examples_and_serve_as_ground_truth(output_directory, tmp_path):
    directory, names = write_review(output_directory)
    write_tool_export(directory, names, CORRECTED_BOXES)
    write_files(tmp_path / "first", {"a.png": (tmp_path / "photos/edited.png").read_bytes()})
    write_coco(tmp_path / "first", make_coco_annotations({"a.png": [("Cat", [1, 1, 9, 9])]}))
    support = SupportSet(read_annotations([tmp_path / "first", directory]))
    assert support.instance_counts == {"Cat": 3}
    assert [(len(sample.boxes), len(sample.negatives), sample.complete) for sample in support] == [
        (1, 0, False),
        (2, 1, False),
        (0, 1, False),
    ]
    assert evaluate(output_directory, directory)["recall"] == 0.5


def test_export_without_its_record_is_refused(output_directory, tmp_path):
    with pytest.raises(UserError, match="name the review's directory too"):
        read_annotations(write_tool_export(tmp_path / "tool", write_review(output_directory)[1], CORRECTED_BOXES))


def test_conflicting_exports_are_refused(output_directory, tmp_path):
    directory, names = write_review(output_directory)
    files = [write_tool_export(tmp_path / name, names, {"edited.png": [(name, BOX_A)]}) for name in ("cat", "dog")]
    with pytest.raises(UserError, match="keep only the export that is right"):
        read_annotations([directory, *files])


@pytest.mark.parametrize(
    ("replacements", "negatives"),
    [
        ([], [BOX_C]),
        ([("cat", [140, 55, 199, 99])], []),
        ([("cat", [100.2, 0.3, 170.4, 40.1])], []),
        ([("cat", [150, 60, 160, 70])], []),
        ([("cat", [90, 0, 200, 100])], []),
        ([("dog", BOX_C)], []),
        ([("cat", [100, 0, 110, 10])], [BOX_C]),
        ([("_negative", [120, 50, 190, 90])], [[120, 50, 190, 90]]),
    ],
    ids=["deleted", "moved", "dragged away", "shrunk", "grown", "renamed", "another drawn", "marked as negative"],
)
def test_only_deleted_detections_become_negatives(output_directory, replacements, negatives):
    directory, names = write_review(output_directory)
    write_tool_export(directory, names, {"edited.png": [("cat", BOX_A), ("dog", BOX_B), *replacements]})
    assert read_corrections(directory)["edited.png"][1] == negatives


@pytest.mark.parametrize(("multi_label", "labels"), [(False, ["cat"]), (True, ["cat", "dog"])])
def test_review_shows_the_labels_that_the_run_accepts(tmp_path, multi_label, labels):
    output_directory = write_run(
        tmp_path, THRESHOLDS, [make_row("a.png", ("cat", 0.9, BOX_C), ("dog", 0.8, BOX_C), size=IMAGE_SIZE)]
    )
    directory, _ = write_review(update_settings(output_directory, multi_label=multi_label))
    (entry,) = json.loads((directory / "devit-review.json").read_text())["images"].values()
    assert [label for label, _ in entry["detections"]] == labels
    assert len(json.loads((directory / "annotations.json").read_text())["annotations"]) == len(labels)


def test_deleted_duplicate_is_no_negative(tmp_path):
    detections = [("cat", 0.9, BOX_C), ("dog", 0.8, BOX_C), ("cat", 0.6, [125, 55, 150, 80])]
    directory, names = write_review(write_run(tmp_path, THRESHOLDS, [make_row("a.png", *detections, size=IMAGE_SIZE)]))
    write_tool_export(directory, names, {"a.png": [("cat", BOX_C)]})
    assert read_corrections(directory) == {"a.png": (["cat"], [])}


@pytest.mark.parametrize(("format", "box"), [("coco", [5, 5, 45, 45]), ("label-studio", BOX_A)])
def test_unannotated_image_is_skipped_if_the_tool_may_not_have_shown_its_detections(output_directory, format, box):
    directory, names = write_review(output_directory, format)
    write_tool_export(directory, names, {"edited.png": [("cat", box)], "x/emptied.jpg": []})
    assert list(read_corrections(directory)) == ["edited.png"]


def test_label_studio_tasks_count_if_a_person_submitted_them(output_directory):
    directory, names = write_review(output_directory, "label-studio")
    tasks = json.loads((directory / "tasks.json").read_text())

    def submit_tasks(annotations):
        for task in tasks:
            path = next(path for path, name in names.items() if name == task["data"]["path"])
            annotation = {"result": task["predictions"][0]["result"], "lead_time": 3.5}
            task["annotations"] = [annotation | annotations[path]] if path in annotations else []
        (directory / "project-1.json").write_text(json.dumps(tasks))
        return read_corrections(directory)

    assert submit_tasks({"x/emptied.jpg": {"result": []}, "x/untouched.png": {}}) == {
        "x/emptied.jpg": ([], [BOX_C]),
        "x/untouched.png": (["cat"], []),
    }
    skipped = {"result": [], "was_cancelled": True}
    bulk_accepted = {"lead_time": None}
    assert list(submit_tasks({"x/emptied.jpg": skipped, "x/untouched.png": bulk_accepted, "edited.png": {}})) == [
        "edited.png"
    ]


def test_cvat_export_may_tag_an_unchanged_image_as_complete(output_directory):
    directory, names = write_review(output_directory, "cvat")
    text = zipfile.ZipFile(directory / "cvat.zip").read("annotations.xml").decode()
    text = re.sub(f"({names['x/untouched.png']}[^>]*>)", r'\1<tag label="_complete"/>', text)
    with zipfile.ZipFile(directory / "job_1.zip", "w") as archive:
        archive.writestr("annotations.xml", text)
    assert [(image.name, image.complete) for image in read_annotations(directory).images] == [("x/untouched.png", True)]


def test_label_files_may_be_edited_in_place(output_directory):
    directory, names = write_review(output_directory, "yolo")
    next(directory.rglob(names["x/emptied.jpg"].replace(".jpg", ".txt"))).write_text("")
    assert read_corrections(directory) == {"x/emptied.jpg": ([], [BOX_C])}


def test_copies_are_upright_jpeg_or_png_with_ascii_names(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (48, 64)).save(tmp_path / "rotated.jpg", exif=exif)
    Image.fromarray(np.arange(64 * 48, dtype=np.uint16).reshape(48, 64)).save(tmp_path / "16-bit.tif")
    rows = [
        make_row("../<b> é.jpg", ("cat", 0.5, [0, 0, 7, 7]), uri=str(tmp_path / "rotated.jpg")),
        make_row("16-bit.tif", ("cat", 0.6, [8, 0, 15, 7]), uri=str(tmp_path / "16-bit.tif")),
    ]
    review(write_run(tmp_path, THRESHOLDS, rows), tmp_path / "review", count=2)
    files = sorted((tmp_path / "review/images").iterdir())
    assert [(image.format, image.mode, image.size) for image in map(Image.open, files)] == [
        ("JPEG", "RGB", (64, 48)),
        ("PNG", "RGB", (64, 48)),
    ]
    assert all(re.fullmatch(r"[\w.-]+", file.name, re.A) for file in files)


def test_review_round_trip_on_s3(output_directory, tmp_path, s3):
    url = f"s3://{s3.bucket}/round1"
    review(output_directory, url)
    images = json.loads(s3.cat(f"{url}/devit-review.json"))["images"].values()
    file = write_tool_export(tmp_path / "tool", {entry["path"]: entry["file"] for entry in images}, CORRECTED_BOXES)
    s3.put_file(shutil.make_archive(tmp_path / "job", "zip", file.parent), f"{url}/job.zip")
    assert read_corrections(url) == read_corrections(f"{url}/job.zip") == EXPECTED_CORRECTIONS
    assert SupportSet(read_annotations(url))[0].image.width == IMAGE_SIZE[0]


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("photos", {}, "is not empty"),
        ("out/images/x", {}, "among the run's own files"),
        ("new", {"count": 0}, "count"),
        ("new", {"format": "csv"}, "format"),
        ("new", {"images": "/nowhere"}, "--images"),
    ],
)
def test_invalid_option_raises_and_writes_nothing(output_directory, tmp_path, target, options, message):
    before = set(tmp_path.rglob("*"))
    with pytest.raises(UserError, match=message):
        review(output_directory, tmp_path / target, **options)
    assert set(tmp_path.rglob("*")) == before


def test_cli_writes_the_review_directory(output_directory, tmp_path):
    result = invoke_cli("review", output_directory, "--to", tmp_path / "round1", "--count", 2, "--format", "voc")
    assert result.exit_code == 0 and f"devit correct {output_directory} {tmp_path / 'round1'}\n" in result.stdout
    assert len(list((tmp_path / "round1/JPEGImages").iterdir())) == 2
