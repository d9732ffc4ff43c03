"""The split into a training and a validation subset."""

import csv
import json
import zipfile
from collections import defaultdict
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pycocotools.coco import COCO

from jobs.export import export
from jobs.export.near_duplicates import group_near_duplicates
from jobs.output.tables import make_images_schema
from prototypes.annotations.reading import read_annotations
from tests.jobs.written_runs import make_row, write_run
from tests.tools import open_sample_image


def make_clip(rng, paths, drift=0.5, candidate_count=12):
    """Rows of one scene, in which the camera pans by `drift` pixels per frame and the scores fluctuate."""
    corners = rng.uniform(0, 60, (candidate_count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(10, 30, (candidate_count, 2))])
    scores = rng.uniform(0.1, 0.9, candidate_count)
    rows = []
    for frame_index, path in enumerate(paths):
        frame_boxes = boxes + frame_index * drift + rng.normal(0, 0.5, boxes.shape)
        frame_scores = scores * rng.uniform(0.8, 1.1, candidate_count)
        candidates = [("cat", score, box) for score, box in zip(frame_scores, frame_boxes.tolist(), strict=True)]
        rows.append(make_row(path, *candidates, size=(100, 100)))
    return rows


def make_clips(clip_count, frame_count, **options):
    rng = np.random.default_rng(0)
    paths = [[f"{clip:03d}-{frame:02d}.png" for frame in range(frame_count)] for clip in range(clip_count)]
    return [frame for clip_paths in paths for frame in make_clip(rng, clip_paths, **options)]


def read_csv(file):
    with file.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def export_subsets(directory, rows, format="yolo", **options):
    """Export `rows`, and return the subset of each path."""
    export(write_run(directory, {"cat": 0.5}, rows, shard_size=16), directory / "set", format=format, **options)
    return {entry["path"]: entry["subset"] for entry in read_csv(directory / "set/index.csv")}


def find_groups(rows):
    numbered_rows = [{"image_id": image_id, **fields} for image_id, fields in enumerate(rows, 1)]
    return group_near_duplicates([pa.Table.from_pylist(numbered_rows, make_images_schema(False))])[1].tolist()


@pytest.mark.parametrize(("format", "copy_images"), [("yolo", False), ("voc", True)])
@pytest.mark.parametrize("frame_count", [5, 13])  # With a Fibonacci stride, all clips get nearly the same position.
def test_frames_of_a_clip_share_a_subset(tmp_path, format, copy_images, frame_count):
    subsets = export_subsets(tmp_path, make_clips(10, frame_count), format, copy_images=copy_images)
    subsets_by_clip = defaultdict(set)
    for path, subset in subsets.items():
        subsets_by_clip[path[:3]].add(subset)
    assert sorted(map(sorted, subsets_by_clip.values())) == [["train"]] * 8 + [["val"]] * 2


def test_single_clip_is_not_split_and_logs_a_warning(tmp_path, caplog):
    assert set(export_subsets(tmp_path, make_clips(1, 5)).values()) == {"train"}
    assert "has 0 of 5 images" in caplog.text


def test_clip_that_drifts_far_is_one_group():
    assert len(set(find_groups(make_clips(1, 40, drift=1.5)))) == 1


def test_near_duplicates_are_found_among_many_images_with_unrelated_names():
    rng = np.random.default_rng(1)
    rows = make_clips(300, 3, drift=0.2)
    order = rng.permutation(len(rows))
    groups = find_groups([rows[index] | {"path": f"{rng.random()}.png"} for index in order])
    assert len(set(zip(groups, order // 3, strict=True))) == 300  # No clip is in two groups.
    assert len(set(groups)) >= 0.95 * 300  # A few unrelated neighbors match by chance.


def test_images_with_one_candidate_each_are_not_chained_together():
    assert max(np.bincount(find_groups(make_clips(1000, 1, candidate_count=1)))) <= 10


def test_identical_files_without_candidates_are_one_group():
    first, second, third = find_groups(
        [make_row(f"{index}.png", sha256=digit * 64) for index, digit in enumerate("aba")]
    )
    assert first == third != second


def test_added_images_do_not_move_earlier_ones(tmp_path):
    rows = make_clips(60, 3)
    earlier = export_subsets(tmp_path / "earlier", rows[:89])
    assert earlier.items() <= export_subsets(tmp_path / "later", rows).items()


def test_candidates_of_a_real_model_identify_shifted_frames(detector):
    rows = []
    for name in ("coins.png", "coffee.png"):
        image = open_sample_image(name).convert("RGB").resize((330, 250), Image.Resampling.BILINEAR)
        for shift in (0, 5):
            frame = image.crop((shift, shift, shift + 320, shift + 240))
            records = detector.detect(frame, min_score=0).records()
            candidates = [(record["label"], record["score"], record["box"]) for record in records]
            rows.append(make_row(f"{name}-{shift}", *candidates, size=frame.size))
    groups = find_groups(rows)
    assert groups[0] == groups[1] != groups[2] == groups[3]


@pytest.mark.parametrize(
    ("target", "copy_images", "pattern"),
    [("a.json", False, "a.{}.json"), ("a", False, "a/annotations.{}.json"), ("a", True, "a/annotations.{}.json")],
)
def test_coco_has_a_file_for_each_subset(tmp_path, target, copy_images, pattern):
    expected = export_subsets(tmp_path, make_clips(10, 2), validation=0.3)
    detection_count = export(tmp_path / "out", tmp_path / target, validation=0.3, copy_images=copy_images)
    documents = {subset: COCO(tmp_path / pattern.format(subset)) for subset in ("train", "val")}
    assert len(documents["val"].imgs) == 6
    assert {
        image["file_name"]: subset for subset, document in documents.items() for image in document.imgs.values()
    } == expected
    assert len(documents["train"].anns | documents["val"].anns) == detection_count
    assert all(document.imgToAnns.keys() == document.imgs.keys() for document in documents.values())


def test_other_formats_record_the_same_subsets(tmp_path):
    expected = export_subsets(tmp_path, make_clips(10, 2), validation=0.3)
    export(tmp_path / "out", tmp_path / "a.csv", format="csv", validation=0.3)
    assert {entry["path"]: entry["subset"] for entry in read_csv(tmp_path / "a.csv")} == expected

    export(tmp_path / "out", tmp_path / "a.json", format="label-studio", validation=0.3)
    tasks = json.loads((tmp_path / "a.json").read_text())
    assert {task["data"]["path"]: task["data"]["subset"] for task in tasks} == expected

    export(tmp_path / "out", tmp_path / "a.zip", format="cvat", validation=0.3, copy_images=True)
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        root = ElementTree.fromstring(archive.read("annotations.xml"))
        assert {f"images/{subset}/{path}" for path, subset in expected.items()} < set(archive.namelist())
    assert root.findtext("meta/task/subsets") == "train\nval"
    assert {image.get("name"): image.get("subset") for image in root.iter("image")} == expected
    assert len(read_annotations(tmp_path / "a.zip").images) == 20
