"""`devit correct`, and corrections as the examples of a bank."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from devit_model.errors import UserError
from jobs.cli.dataset import run_correct
from jobs.corrections.examples import is_output_directory, read_corrected_examples
from jobs.corrections.job import correct
from jobs.output.corrections import Correction, save_corrections
from jobs.output.directory import OutputDirectory
from jobs.output.rethreshold import rethreshold
from jobs.review.job import review
from prototypes.images.decoding import read_image
from prototypes.images.rle import encode_mask
from prototypes.storage import compute_sha256
from tests.jobs.written_runs import make_row, read_labels, write_annotations, write_run

LEFT = (1, 2, 20, 22)
RIGHT = (30, 2, 50, 22)
MODEL_LABELS = [("cat", 1, "model"), ("dog", 30, "model")]
PATHS = ("x/a.png", "x/b.png", "y/b.png")


@pytest.fixture
def output_directory(tmp_path):
    """Each of `PATHS` has a cat on the left and a dog on the right, and a color of its own."""
    rows = []
    for index, path in enumerate(PATHS):
        file = tmp_path / "photos" / path
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (64, 48), (index * 100, 90, 160)).save(file)
        candidates = ("cat", 0.9, (1, 2, 20, 22 + 12 * index)), ("dog", 0.55, RIGHT)
        rows.append(make_row(path, *candidates, uri=str(file), sha256=compute_sha256(file.read_bytes())))
    return write_run(tmp_path, {"cat": 0.5, "dog": 0.5}, rows)


@pytest.fixture
def annotations_file(tmp_path):
    return tmp_path / "annotations/boxes.json"


def test_human_boxes_replace_the_detections_and_ignore_thresholds(output_directory, annotations_file, capsys):
    boxes = {"a.png": [("Dog", LEFT), ("fox", RIGHT)], "y/b.png": [], "other.png": [("cat", LEFT)]}
    run_correct(str(output_directory), [str(write_annotations(annotations_file, boxes))], as_json=True)

    assert json.loads(capsys.readouterr().out) == {
        "corrected": 1,
        "boxes": 2,
        "replaced": 2,
        "reverted": 0,
        "repeated": 0,
        "unconfirmed": 1,
        "unmatched": ["other.png"],
        "new_classes": ["fox"],
        "total_corrected": 1,
    }
    human_labels = {"x/a.png": [("dog", 1, "human"), ("fox", 30, "human")]}
    assert read_labels(output_directory) == dict.fromkeys(PATHS, MODEL_LABELS) | human_labels
    rethreshold(output_directory, {"cat": 1, "dog": 1})
    assert read_labels(output_directory) == human_labels
    assert (output_directory / "_SUCCESS").exists()


def test_the_models_own_labels_are_stored_only_if_confirmed(output_directory):
    rethreshold(output_directory, multi_label=False)
    assert correct(output_directory, output_directory / "coco").unconfirmed == 3
    assert correct(output_directory, output_directory / "coco", confirm_unchanged=True).corrected == 3


def test_reading_a_file_again_keeps_later_edits_until_they_are_reverted(output_directory, annotations_file):
    write_annotations(annotations_file, {"a.png": [("dog", LEFT)]})
    correct(output_directory, annotations_file)
    output = OutputDirectory.open(output_directory)
    save_corrections(output, 0, [Correction(1, output.read_shard(0)["sha256"][0].as_py(), [])])
    assert correct(output_directory, annotations_file).repeated == 1
    assert "x/a.png" not in read_labels(output_directory)
    assert correct(output_directory, annotations_file, revert=True).reverted == 1
    assert read_labels(output_directory)["x/a.png"] == MODEL_LABELS
    assert correct(output_directory, annotations_file).corrected == 1


def test_an_image_file_beside_the_annotations_decides_which_row_they_belong_to(
    output_directory, annotations_file, tmp_path
):
    write_annotations(annotations_file, {name: [("dog", LEFT)] for name in ("a.png", "b.png", "x/b.png")})
    directory = annotations_file.parent
    (directory / "x").mkdir()
    Image.new("RGB", (64, 48), "white").save(directory / "a.png")
    shutil.copy(tmp_path / "photos/y/b.png", directory / "b.png")
    Image.open(tmp_path / "photos/x/b.png").save(directory / "x/b.png", "JPEG")
    assert correct(output_directory, annotations_file).unmatched == ["a.png"]
    assert read_labels(output_directory) == dict.fromkeys(PATHS, [("dog", 1, "human")]) | {"x/a.png": MODEL_LABELS}  # noqa: RUF024


def test_a_review_stores_its_changed_images_and_teaches_the_deleted_detections(output_directory, tmp_path):
    directory = tmp_path / "round1"
    paths = review(output_directory, directory, count=3)
    with pytest.raises(UserError, match=r"nothing in it has been corrected.*--confirm-unchanged"):
        correct(output_directory, directory)
    (file,) = (file for file in directory.rglob("*.json") if "annotations" in json.loads(file.read_text()))
    document = json.loads(file.read_text())
    del document["annotations"][1]
    file.write_text(json.dumps(document))

    assert correct(output_directory, directory).corrected == 1
    assert read_labels(output_directory)[paths[0]] == [("cat", 1, "human")]
    assert is_output_directory(output_directory)
    assert not is_output_directory(directory)
    (example,) = read_corrected_examples(output_directory).images
    assert ([item.label for item in example.instances], [item.box for item in example.negatives]) == (["cat"], [RIGHT])
    assert read_image(example.file).pixels[0, 0, 0] == PATHS.index(paths[0]) * 100
    assert correct(output_directory, directory, confirm_unchanged=True).total_corrected == len(paths) > 1
    (tmp_path / "photos" / paths[0]).write_bytes(b"other")
    with pytest.raises(UserError, match="has changed since it was labeled"):
        example.file.read()


def test_an_unmodified_review_can_be_confirmed(output_directory, tmp_path):
    paths = review(output_directory, tmp_path / "round1", count=2, format="voc")
    assert correct(output_directory, tmp_path / "round1", confirm_unchanged=True).corrected == len(paths)
    assert read_labels(output_directory)[paths[0]] == [("cat", 1, "human"), ("dog", 30, "human")]


def test_an_unchanged_box_keeps_the_models_mask(tmp_path, annotations_file):
    mask = encode_mask(np.eye(48, 64, dtype=bool))
    output_directory = write_run(tmp_path, {"cat": 0.5}, [make_row("a.png", ("cat", 0.9, LEFT, mask))], masks=True)
    correct(output_directory, write_annotations(annotations_file, {"a.png": [("cat", LEFT), ("cat", RIGHT)]}))
    (candidates,) = OutputDirectory.open(output_directory).read_shard(0)["candidates"].to_pylist()
    assert [candidate["mask"] for candidate in candidates] == [mask, None]


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        ([{"b.png": [("cat", LEFT)]}], "could be x/b.png or y/b.png"),
        ([{"c.png": [("cat", LEFT)]}], "none of its 1 images, such as c.png"),
        ([{"a.png": [("cat", LEFT)], "y/b.png": [("cat", (70, 0, 90, 9))]}], "y/b.png: box 1.*no area"),
        ([{"a.png": [("cat", LEFT)]}, {"a.png": [("cat", RIGHT)]}], "annotates a.png differently"),
    ],
)
def test_invalid_annotations_store_nothing(output_directory, tmp_path, documents, message):
    files = [write_annotations(tmp_path / f"{index}/a.json", boxes) for index, boxes in enumerate(documents)]
    with pytest.raises(UserError, match=message):
        correct(output_directory, files)
    assert not (output_directory / "corrections").exists()
    assert (output_directory / "_SUCCESS").exists()
