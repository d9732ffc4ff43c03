"""Reruns with another bank or with more manifest columns, and the preview of a rerun."""

import duckdb
import pandas as pd
import pytest

from benchmarks import stub_detector
from benchmarks.stub_detector import make_tiny_image
from devit_model.errors import UserError
from jobs.corrections.job import correct
from jobs.label.planning.preview import preview_plan
from jobs.label.settings import JobSettings
from jobs.output.directory import OutputDirectory
from jobs.output.remap import remap
from jobs.output.status import get_status
from jobs.sources import SourceSettings, open_image_source
from prototypes.storage import StoragePath
from tests.jobs.label.collection import (
    SimulatedCrash,
    fail_if_called,
    get_modification_times,
    make_crashing_progress,
    read_table,
    write_collection,
)
from tests.jobs.written_runs import read_labels, use_stub_bank, write_annotations
from tests.tools import write_files


@pytest.fixture
def images(tmp_path):
    return write_collection(tmp_path / "in", 6)


@pytest.fixture
def output_directory(label, images, tmp_path):
    """A finished run of `images`, in three shards. Each image has one accepted cat."""
    label(images, tmp_path / "out", shard_size=2)
    return tmp_path / "out"


def preview(images, output_directory, **options):
    """Return the new, changed, unplanned and unlisted counts, and the pruned paths, of a run with `options`."""
    settings = JobSettings(**options)
    root = StoragePath.from_url(output_directory)
    source = open_image_source(StoragePath.from_url(images), SourceSettings.from_job_settings(settings), root)
    run = stub_detector.RUN.model_copy(update={"columns": [(field.name, str(field.type)) for field in source.columns]})
    plan = preview_plan(root, run, source, settings, connect=lambda: None)
    return plan.new_count, plan.changed_count, plan.unplanned_count, plan.unlisted_count, plan.pruned_paths


def test_keep_applies_each_banks_thresholds_to_its_own_rows(label, images, output_directory):
    write_files(images, {"new.png": make_tiny_image(20)})
    before = get_modification_times(output_directory)
    with use_stub_bank("second", cat=1, dog=0.1):
        with pytest.raises(UserError, match=r"another bank.*--on-bank-change keep"):
            label(images, output_directory)
        assert label(images, output_directory, on_bank_change="keep").labelled == 1
        assert label(images, output_directory, fail_if_called).labelled == 0
        detections = read_table(output_directory, "detections")
        assert list(detections.label + " " + detections.bank_fingerprint) == ["cat stub"] * 6 + ["dog second"]
        assert get_status(output_directory).banks == {"stub": 6, "second": 1}
        assert before.items() <= get_modification_times(output_directory).items()
        assert label(images, output_directory, on_bank_change="relabel").labelled == 6
    assert get_status(output_directory).banks == {"second": 7}


def test_interrupted_relabeling_resumes_without_the_option_and_retires_unused_classes(label, images, output_directory):
    with use_stub_bank("second", dog=0.1):
        with pytest.raises(SimulatedCrash):
            label(images, output_directory, on_bank_change="relabel", progress=make_crashing_progress(2))
        status = get_status(output_directory)
        assert (status.finished, status.left, status.banks) == (False, 4, {"stub": 4, "second": 2})
        assert label(images, output_directory).labelled == 4
    assert len(list(output_directory.glob("manifest/*.parquet"))) == 2
    assert list(read_table(output_directory, "detections").label) == ["dog"] * 6
    assert OutputDirectory.open(output_directory).run.thresholds == {"dog": 0.1}
    assert get_status(output_directory).finished


@pytest.mark.parametrize("class_name", ["Cat", "kitten"])
def test_remaps_apply_to_a_new_bank_with_the_former_or_the_current_name(label, images, output_directory, class_name):
    remap(output_directory, {"cat": "kitten"}, drop="dog")
    with use_stub_bank("second", **{class_name: 0.6}, dog=0.1):
        label(images, output_directory, on_bank_change="relabel")
    assert OutputDirectory.open(output_directory).run.thresholds == {"kitten": 0.6}


def test_a_correction_lapses_with_a_notice_and_returns_with_the_content(label, images, output_directory, caplog):
    correct(output_directory, write_annotations(images.parent / "a/a.json", {"005.png": [("dog", (1, 0, 5, 4))]}))
    label(write_files(images, {"005.png": make_tiny_image(50)}), output_directory)
    assert "lapsed, because the image's content has changed: 1 (005.png)" in caplog.text
    assert (read_labels(output_directory)["005.png"], get_status(output_directory).lapsed) == ([("cat", 0, "model")], 1)
    label(write_files(images, {"005.png": make_tiny_image(5)}), output_directory)
    assert (read_labels(output_directory)["005.png"], get_status(output_directory).lapsed) == ([("dog", 1, "human")], 0)


def test_a_corrected_image_that_is_uploaded_again_keeps_its_correction(label, images, output_directory):
    correct(output_directory, write_annotations(images.parent / "a/a.json", {"005.png": [("dog", (1, 0, 5, 4))]}))
    (images / "005.png").unlink()
    label(images, output_directory, prune=True)
    label(write_files(images, {"copy.png": make_tiny_image(5), "new.png": make_tiny_image(9)}), output_directory)
    labels = read_labels(output_directory)
    assert (labels["copy.png"], labels["new.png"]) == ([("dog", 1, "human")], [("cat", 0, "model")])


def test_new_manifest_columns_are_added_without_reading_the_images(label, images, tmp_path):
    manifest = tmp_path / "list.parquet"
    output_directory = tmp_path / "out"
    table = pd.DataFrame({"uri": sorted(map(str, images.iterdir())), "camera": range(6)})
    table[["uri"]].to_parquet(manifest)
    label(manifest, output_directory, shard_size=2)
    table[:4].to_parquet(manifest)
    write_files(images, {"003.png": make_tiny_image(30)})
    assert preview(manifest, output_directory) == (0, 1, 0, 2, [])

    assert label(manifest, output_directory).labelled == 1

    rows = duckdb.sql(f"SELECT camera FROM '{output_directory}/images/*.parquet' ORDER BY image_id").fetchall()
    assert rows == [(0,), (1,), (2,), (3,), (None,), (None,)]
    before = get_modification_times(output_directory)
    label(manifest, output_directory, fail_if_called)
    assert get_modification_times(output_directory) == before
    table[["uri"]].to_parquet(manifest)
    with pytest.raises(UserError, match=r"camera \(int64\), which this source lacks"):
        label(manifest, output_directory)


def test_preview_counts_the_work_of_a_run_and_writes_nothing(images, output_directory, tmp_path):
    write_files(images, {"new.png": make_tiny_image(20), "001.png": make_tiny_image(90)})
    (images / "002.png").unlink()
    before = get_modification_times(output_directory)
    assert preview(images, output_directory) == (1, 1, 0, 1, [])
    assert preview(images, output_directory, prune=True) == (1, 1, 0, 0, ["002.png"])
    assert preview(images, tmp_path / "new", limit=2) == (2, 0, 4, 0, [])
    with use_stub_bank("second", cat=0.5):
        assert preview(images, output_directory, on_bank_change="relabel") == (1, 5, 0, 1, [])
    assert get_modification_times(output_directory) == before
    assert not (tmp_path / "new").exists()
