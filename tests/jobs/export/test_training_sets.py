"""Corrections, groups, skipped images and polygons in an export."""

import csv
import json
import zipfile
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pycocotools.coco import COCO
from typer.testing import CliRunner

from devit_model.errors import UserError
from jobs.cli.application import app
from jobs.export import export, write_export
from jobs.output.corrections import Correction, save_corrections
from jobs.output.directory import OutputDirectory
from prototypes.annotations.structures import Instance
from prototypes.images import rle
from tests.jobs.export.inputs import BOX
from tests.jobs.written_runs import make_row, write_run

OTHER_BOX = [40, 4, 60, 20]


def write_rows(directory, rows, masks=False, **columns):
    """Write a run of one shard, with further `columns`, each as one value for each row."""
    hashed_rows = [{"sha256": f"{index:x}".zfill(8) * 8} | row for index, row in enumerate(rows, 1)]
    output_directory = write_run(directory, {"cat": 0.6, "dog": 0.6}, hashed_rows, len(rows), masks)
    shard_file = output_directory / "images/000000.parquet"
    table = pq.read_table(shard_file)
    for name, values in columns.items():
        table = table.append_column(name, pa.array(values))
    pq.write_table(table, shard_file)
    source_columns = [(name, str(table[name].type)) for name in columns if name != "video_path"]
    OutputDirectory.open(output_directory).update_run(lambda run: run.model_copy(update={"columns": source_columns}))
    return output_directory


def correct_images(output_directory, boxes_by_id):
    output = OutputDirectory.open(output_directory)
    digests = output.read_shard(0)["sha256"].to_pylist()
    corrections = [
        Correction(image_id, digests[image_id - 1], [Instance("1", "dog", tuple(box)) for box in boxes])
        for image_id, boxes in boxes_by_id.items()
    ]
    save_corrections(output, 0, corrections)
    return output_directory


def read_csv(file):
    with file.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def export_counts(output_directory, **options):
    """Export a CSV file, and return its rows by path."""
    export(output_directory, output_directory.parent / "counts.csv", format="csv", **options)
    return {row["path"]: row for row in read_csv(output_directory.parent / "counts.csv")}


def test_every_format_holds_the_human_boxes_and_names_their_source(tmp_path):
    rows = [make_row(name, ("cat", 0.9, BOX), ("cat", 0.8, OTHER_BOX)) for name in ("a.png", "b.png")]
    output_directory = correct_images(write_rows(tmp_path, rows), {1: [BOX]})
    for format, name in [("coco", "a.json"), ("yolo", "yolo"), ("voc", "voc"), ("cvat", "a.zip")]:
        summary = write_export(output_directory, tmp_path / name, format=format, validation=0)
        assert (summary.detection_count, summary.image_count, summary.human_image_count) == (3, 2, 1)
    annotations = COCO(tmp_path / "a.json").anns.values()
    assert [(entry["category_id"], entry["source"]) for entry in annotations] == [(2, "human"), *[(1, "model")] * 2]
    assert (tmp_path / "yolo/labels/train/a.txt").read_text() == "1 0.250000 0.500000 0.250000 0.666667\n"
    for file in ("yolo/index.csv", "voc/index.csv"):
        assert [row["source"] for row in read_csv(tmp_path / file)] == ["human", "model"]
    assert zipfile.ZipFile(tmp_path / "a.zip").read("annotations.xml").count(b'label="dog" source="manual"') == 1
    counts = export_counts(output_directory, min_score=0.95)
    assert [(row["total"], row["source"]) for row in counts.values()] == [("1", "human"), ("0", "model")]


@pytest.mark.parametrize(
    ("group_by", "get_group"),
    [
        (None, lambda index: index // 10),  # Videos.
        ("directory", lambda index: index % 20),
        ("directory:1", lambda index: index % 5),
        ("patient", lambda index: index % 10),
    ],
)
def test_a_group_stays_in_one_subset(tmp_path, group_by, get_group):
    rows = [make_row(f"site{index % 5}/day{index % 20}/{index}.png", uri="unread") for index in range(100)]
    columns = {"patient": [index % 10 for index in range(100)]}
    if group_by is None:
        columns["video_path"] = [f"{index // 10}.mp4" for index in range(100)]
    counts = export_counts(write_rows(tmp_path, rows, **columns), validation=0.2, group_by=group_by)
    subsets_by_group = defaultdict(set)
    for index, row in enumerate(counts.values()):
        subsets_by_group[get_group(index)].add(row["subset"])
    assert all(len(subsets) == 1 for subsets in subsets_by_group.values())
    assert 15 <= sum(row["subset"] == "val" for row in counts.values()) <= 25


def test_images_without_a_value_do_not_form_a_group(tmp_path):
    rows = [make_row(f"{index}.png", uri="unread") for index in range(20)]
    counts = export_counts(write_rows(tmp_path, rows, patient=["", None] * 10), validation=0.2, group_by="patient")
    assert 3 <= sum(row["subset"] == "val" for row in counts.values()) <= 5


def test_human_validation_has_only_checked_images_and_no_relative_in_training(tmp_path):
    rows = [make_row(f"{name}.png") for name in ("checked", "same_patient", "copy", "other", "empty")]
    rows[2]["sha256"] = rows[1]["sha256"] = "f" * 64
    output_directory = write_rows(tmp_path, rows, patient=[1, 1, 2, 3, 4])
    correct_images(output_directory, {1: [BOX], 5: []})
    counts = export_counts(output_directory, validation="human", group_by=["patient"])
    assert {path: row["subset"] for path, row in counts.items()} == {
        "checked.png": "val",
        "other.png": "train",
        "empty.png": "val",
    }
    with pytest.raises(UserError, match="no image is left for training"):
        export_counts(output_directory, validation="human", group_by="directory")


@pytest.mark.parametrize(
    ("options", "expected_skipped"),
    [
        ({"skip_uncertain": True}, {"miss", "dog_miss"}),
        ({"skip_uncertain": True, "uncertainty_margin": 0.9}, {"miss", "dog_miss", "weak"}),
        ({"skip_uncertain": True, "classes": ["cat"]}, {"miss"}),
        ({"skip_uncertain": True, "min_score": 0.5}, set()),
        ({"skip_empty": True}, {"empty", "dog_miss"}),
    ],
)
def test_skip_options_leave_out_model_labelled_images_only(tmp_path, options, expected_skipped):
    candidates = {
        "checked_empty": [("cat", 0.55, BOX)],
        "miss": [("cat", 0.9, BOX), ("cat", 0.55, OTHER_BOX)],
        "dog_miss": [("dog", 0.55, BOX)],
        "second_label": [("cat", 0.9, BOX), ("dog", 0.55, BOX)],
        "weak": [("cat", 0.9, BOX), ("cat", 0.1, OTHER_BOX)],
        "empty": [],
    }
    rows = [make_row(name, *records, uri="unread") for name, records in candidates.items()]
    counts = export_counts(correct_images(write_rows(tmp_path, rows), {1: []}), **options)
    assert candidates.keys() - counts.keys() == expected_skipped
    assert counts["weak" if "weak" in counts else "second_label"]["cat"] == "1"


def test_yolo_and_coco_polygons_reproduce_the_masks(tmp_path, caplog):
    y, x = np.mgrid[:48, :64]
    mask = (np.abs(np.hypot(x - 24, y - 24) - 15) < 6) | ((x > 50) & (y < 12))
    rows = [make_row(name, ("cat", 0.9, [3, 0, 64, 45], rle.encode_mask(mask))) for name in ("a.png", "b.png")]
    output_directory = correct_images(write_rows(tmp_path, rows, masks=True), {2: [BOX]})
    export(output_directory, tmp_path / "a.json", polygons=True)
    export(output_directory, tmp_path / "yolo", format="yolo", polygons=True, validation=0)
    assert "whose polygon is their box: 1" in caplog.text

    document = COCO(tmp_path / "a.json")
    assert len(document.anns[1]["segmentation"]) == 2
    assert document.anns[2]["segmentation"] == [[8, 8, 24, 8, 24, 40, 8, 40]]
    points = np.loadtxt(tmp_path / "yolo/labels/train/a.txt")[1:].reshape(-1, 2) * [64, 48]
    yolo_mask = rle.decode_mask(rle.to_rle([points.ravel().tolist()], 64, 48))
    for restored in (document.annToMask(document.anns[1]).astype(bool), yolo_mask):
        assert (restored & mask).sum() / (restored | mask).sum() > 0.95
    assert len((tmp_path / "yolo/labels/train/b.txt").read_text().split()) == 9  # A trainer refuses mixed rows.


def test_json_option_prints_all_counts(tmp_path):
    rows = [make_row("a/1.png", ("cat", 0.9, BOX)), make_row("b/2.png"), make_row("c/3.png")]
    output_directory = correct_images(write_rows(tmp_path, rows), {3: [BOX]})
    options = "--validation human --group-by directory --skip-empty --skip-uncertain --uncertainty-margin 0.1 --json"
    result = CliRunner().invoke(app, ["export", str(output_directory), "--to", f"{tmp_path}/a.json", *options.split()])
    assert json.loads(result.stdout) == {
        "detection_count": 2,
        "image_count": 2,
        "human_image_count": 1,
        "converted_count": 0,
        "boxed_polygon_count": 0,
        "subset_counts": {"train": 1, "val": 1},
        "skipped_counts": {"empty": 1},
    }
