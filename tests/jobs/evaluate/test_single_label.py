"""One label per object, in the stored files and in the metrics."""

import json

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from jobs.cli import app
from jobs.evaluate.output import evaluate, join_ground_truth
from jobs.export import export
from jobs.output.directory import OutputDirectory
from jobs.output.rethreshold import rethreshold
from prototypes.annotations.reading import read_annotations
from prototypes.evaluation.accumulator import MetricAccumulator
from tests.jobs.written_runs import make_row, write_run
from tests.tools import make_coco_annotations, write_coco

THRESHOLDS = {"cat": 0.5, "dog": 0.5}
BOX = [0, 0, 20, 20]


@pytest.fixture
def output_directory(tmp_path):
    """Two images with one object each at the same coordinates, on which both classes reach their threshold."""
    rows = [
        make_row("a.png", ("cat", 0.9, BOX), ("dog", 0.6, BOX)),
        make_row("b.png", ("dog", 0.8, BOX), ("cat", 0.7, BOX)),
    ]
    return write_run(tmp_path, THRESHOLDS, rows)


@pytest.fixture
def ground_truth_file(tmp_path):
    return write_coco(tmp_path, make_coco_annotations({"a.png": [("cat", BOX)], "b.png": [("dog", BOX)]}))


def read_stored_labels(output_directory):
    """Return the labels in `detections/`, after checking that `coco/` has the same ones."""
    labels = pq.read_table(output_directory / "detections")["label"].to_pylist()
    (coco_file,) = (output_directory / "coco").glob("*.json")
    annotations = json.loads(coco_file.read_text())["annotations"]
    assert [list(THRESHOLDS)[annotation["category_id"] - 1] for annotation in annotations] == labels
    return labels


def test_rethreshold_switches_between_one_label_and_several(output_directory, ground_truth_file):
    assert rethreshold(output_directory, THRESHOLDS) == 2
    assert read_stored_labels(output_directory) == ["cat", "dog"]
    single_label_metrics = evaluate(output_directory, ground_truth_file)

    assert CliRunner().invoke(app, ["rethreshold", str(output_directory), "--multi-label"]).exit_code == 0
    assert rethreshold(output_directory, {"cat": 0.4}) == 4
    assert read_stored_labels(output_directory) == ["cat", "dog", "dog", "cat"]
    multi_label_metrics = evaluate(output_directory, ground_truth_file)
    assert (single_label_metrics["precision"], multi_label_metrics["precision"]) == (1, 0.5)
    assert single_label_metrics["ap"] == multi_label_metrics["ap"]

    assert CliRunner().invoke(app, ["rethreshold", str(output_directory), "--no-multi-label"]).exit_code == 0
    assert read_stored_labels(output_directory) == ["cat", "dog"]


def test_raising_a_threshold_accepts_the_second_best_label(output_directory):
    rethreshold(output_directory, {"cat": 0.95})
    assert read_stored_labels(output_directory) == ["dog", "dog"]


def test_class_filter_does_not_accept_the_second_best_label(output_directory, tmp_path):
    export(output_directory, tmp_path / "cats.json", classes=["cat"])
    document = json.loads((tmp_path / "cats.json").read_text())
    assert [annotation["image_id"] for annotation in document["annotations"]] == [1]


def test_confusions_count_each_object_once(output_directory, tmp_path):
    ground_truth = read_annotations(
        write_coco(tmp_path, make_coco_annotations({"a.png": [("cat", BOX)], "b.png": [("cat", BOX)]}))
    )
    output = OutputDirectory.open(output_directory)
    accumulator = MetricAccumulator(ground_truth, THRESHOLDS)
    confusions = [
        accumulator.count_confusions(accumulator.add(sample)) for sample in join_ground_truth(output, ground_truth)
    ]
    assert confusions == [{("cat", "cat"): 1}, {("cat", "dog"): 1}]


def test_suppressed_candidate_does_not_take_the_match_of_an_accepted_one(tmp_path):
    candidates = [("dog", 0.9, [0, 0, 20, 12]), ("cat", 0.8, [0, 0, 20, 12]), ("cat", 0.7, [0, 8, 20, 20])]
    output_directory = write_run(tmp_path, THRESHOLDS, [make_row("a.png", *candidates)])
    metrics = evaluate(output_directory, write_coco(tmp_path, make_coco_annotations({"a.png": [("cat", BOX)]})))
    assert metrics["per_class"]["cat"]["f1"] == 1
