"""Output directories of format version 3, and review directories of format version 1."""

import json

import duckdb
import pytest

import devit
from benchmarks.stub_detector import label as label_with_stub
from jobs.corrections.job import correct
from jobs.output.remap import remap
from tests.compatibility.expectations import assert_contains, assert_same_top_detections, load_expected
from tests.compatibility.inputs import DETECTOR_SETTINGS, RUN_SOURCES, delete_first_review_box
from tests.compatibility.observations import read_image_rows
from tests.jobs.label.collection import InProcessPool
from tests.jobs.written_runs import read_labels, use_stub_bank, write_annotations

RUNS = load_expected("runs")
RELEASED_SETTINGS = load_expected("interface")["settings"]
SUMMARY_COUNTS = ("images", "errors", "detections", "labelled", "left")


@pytest.mark.parametrize("run_name", RUNS)
def test_status_equals_the_recorded_one(run_name, copy_fixture):
    status = devit.status(copy_fixture(f"outputs/{run_name}"))
    expected = RUNS[run_name]["status"]
    assert {name: getattr(status, name) for name in expected} == expected
    assert status.idle_seconds >= 0


@pytest.mark.parametrize("run_name", RUNS)
def test_rerun_labels_only_the_pending_images(run_name, fixture_root, copy_fixture):
    output_directory = copy_fixture(f"outputs/{run_name}")
    stored_rows = read_image_rows(output_directory)
    stored_run = json.loads((output_directory / "run.json").read_bytes())
    expected = RUNS[run_name]

    summary = devit.label(
        fixture_root / "inputs" / RUN_SOURCES[run_name],
        fixture_root / "banks/unfitted.safetensors",
        out=output_directory,
        **RELEASED_SETTINGS["job"],
        **RELEASED_SETTINGS["detector"] | DETECTOR_SETTINGS,
    )

    assert [name for name in expected["summary"] if not hasattr(summary, name)] == []
    for name in SUMMARY_COUNTS:
        assert getattr(summary, name) == expected["summary"][name], name
    assert (output_directory / "_SUCCESS").exists()
    assert_contains(json.loads((output_directory / "run.json").read_bytes()), stored_run)

    rows = read_image_rows(output_directory)
    assert rows.keys() == expected["rows"].keys()
    for path, stored_row in stored_rows.items():
        del stored_row["uri"]  # The collection has moved since the fixture was written.
        assert_contains(rows[path], stored_row)
    for path, expected_row in expected["rows"].items():
        assert_contains(rows[path], {name: value for name, value in expected_row.items() if name != "candidates"})
        assert_same_top_detections(rows[path]["candidates"], expected_row["candidates"])


def test_finished_run_exports_and_takes_new_thresholds(copy_fixture, tmp_path):
    output_directory = copy_fixture("outputs/finished")
    detection_count = RUNS["finished"]["status"]["detections"]
    yolo_settings = RELEASED_SETTINGS["export"] | {"format": "yolo"}
    assert devit.export(output_directory, tmp_path / "yolo", **yolo_settings) == detection_count
    assert devit.export(output_directory, tmp_path / "coco.json") == detection_count
    assert len(json.loads((tmp_path / "coco.json").read_bytes())["annotations"]) == detection_count
    assert devit.rethreshold(output_directory, {"coin": 0.999, "wheel": 0.999, "carton": 0.999}) == 0


@pytest.mark.parametrize("run_name", RUNS)
def test_run_takes_corrections_a_remap_and_another_bank(run_name, fixture_root, copy_fixture, tmp_path):
    output_directory = copy_fixture(f"outputs/{run_name}")
    path = next(path for path, row in read_image_rows(output_directory).items() if row["status"] == "ok")
    annotations_file = write_annotations(tmp_path / "annotations/a.json", {path: [("coin", (3, 4, 20, 20))]})
    source = fixture_root / "inputs" / RUN_SOURCES[run_name]

    assert correct(output_directory, annotations_file).corrected == 1
    assert remap(output_directory, {"coin": "token"}, drop="wheel").keys() == {"token", "carton"}
    with use_stub_bank("second", cat=0.5):
        label_with_stub(source, output_directory, pool_executor=InProcessPool(), on_bank_change="keep")
        query = f"SELECT count(DISTINCT bank_fingerprint) FROM '{output_directory}/images/*.parquet'"
        assert duckdb.sql(query).fetchall() == [(1 if run_name == "finished" else 2,)]
        label_with_stub(source, output_directory, pool_executor=InProcessPool(), on_bank_change="relabel")

    assert list(devit.status(output_directory).banks) == ["second"]
    assert read_labels(output_directory)[path] == [("token", 3, "human")]


def test_review_of_a_finished_run_becomes_its_correction(copy_fixture):
    review_directory = copy_fixture("review")
    delete_first_review_box(review_directory)
    summary = correct(copy_fixture("outputs/finished"), review_directory)
    assert (summary.corrected, summary.replaced - summary.boxes) == (1, 1)


def test_uncorrected_review_yields_no_examples(copy_fixture):
    with pytest.raises(devit.UserError, match="review"):
        devit.build_bank(copy_fixture("review"), fit=False)


def test_corrected_review_builds_a_bank_from_the_corrected_image_only(fixture_root, copy_fixture, tmp_path):
    review_directory = copy_fixture("review")
    delete_first_review_box(review_directory)
    bank_path = tmp_path / "bank.safetensors"
    settings = RELEASED_SETTINGS["build"] | {"fit": False}
    devit.build_bank(review_directory, bank_path, model=fixture_root / "model.safetensors", **settings)
    example_counts = {record["name"]: record["examples"] for record in devit.describe_bank(bank_path)["classes"]}
    assert example_counts == load_expected("review")["example_counts"]
