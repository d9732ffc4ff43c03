"""Each image gets exactly one row, whatever changes between runs and wherever a run crashes."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.stub_detector import make_tiny_image
from devit_model.errors import UserError
from jobs.label.planning import planner
from jobs.output.rethreshold import rethreshold
from jobs.output.status import get_status
from prototypes.storage import StoragePath
from tests.jobs.label.collection import (
    InProcessPool,
    SimulatedCrash,
    fail_if_called,
    get_image_numbers,
    get_modification_times,
    make_crashing_progress,
    read_table,
    read_verified_rows,
    write_collection,
)
from tests.tools import write_files


@pytest.fixture
def images(tmp_path):
    return write_collection(tmp_path / "in", 9)


@pytest.fixture
def output_directory(label, images, tmp_path):
    """A finished run of `images`, in three shards."""
    label(images, tmp_path / "out", shard_size=3)
    return tmp_path / "out"


def read_change_records(output_directory):
    return [json.loads(file.read_text()) for file in sorted((output_directory / "changes").glob("*.json"))]


def test_rerun_of_an_unchanged_collection_writes_nothing_and_uses_no_pool(label, images, output_directory):
    before = get_modification_times(output_directory)
    pool = InProcessPool()
    assert label(images, output_directory, pool_executor=pool).labelled == 0
    assert not pool.was_used
    assert get_modification_times(output_directory) == before


def test_copy_with_new_modification_times_is_matched_by_content_hash(label, images, output_directory, tmp_path):
    before = read_verified_rows(output_directory)
    copy = shutil.copytree(images, tmp_path / "copy", copy_function=shutil.copy)
    assert label(copy, output_directory, fail_if_called).labelled == 0
    assert list(read_verified_rows(output_directory).labelled_at) == list(before.labelled_at)
    assert read_verified_rows(output_directory).uri["000.png"] == f"{copy}/000.png"


def test_only_new_and_replaced_images_are_labeled_and_recorded(label, images, output_directory):
    before = read_verified_rows(output_directory)
    labeled_numbers = []
    write_files(images, {"004.png": make_tiny_image(40), "0.png": make_tiny_image(50)})
    assert label(images, output_directory, lambda batch: labeled_numbers.extend(get_image_numbers(batch))).labelled == 2
    assert sorted(labeled_numbers) == [40, 50]
    assert read_verified_rows(output_directory).image_id.to_dict() == before.image_id.to_dict() | {"0.png": 10}
    assert read_verified_rows(output_directory).width["004.png"] == 41
    assert read_change_records(output_directory)[1]["added"] == [
        "images/000003.parquet",
        "detections/000003.parquet",
        "coco/000003.json",
    ]
    assert read_change_records(output_directory)[1]["rewritten"] == [
        "images/000001.parquet",
        "detections/000001.parquet",
        "coco/000001.json",
    ]


def test_files_of_a_crashed_run_are_in_the_next_change_record(label, tmp_path):
    images = write_collection(tmp_path / "in", 9)
    output_directory = tmp_path / "out"
    with pytest.raises(SimulatedCrash):
        label(images, output_directory, shard_size=3, progress=make_crashing_progress(3))
    assert label(images, output_directory).labelled == 6
    assert [len(record["added"]) for record in read_change_records(output_directory)] == [9]


def test_deleted_images_keep_their_rows_until_pruned_and_return_with_their_ids(label, images, output_directory):
    for number in (1, 6, 7, 8):
        (images / f"{number:03d}.png").unlink()
    assert label(images, output_directory, fail_if_called).images == 9
    assert label(images, output_directory, fail_if_called, prune=True).images == 5
    assert list(read_verified_rows(output_directory).image_id) == [1, 3, 4, 5, 6]
    write_files(images, {"007.png": make_tiny_image(7), "new.png": make_tiny_image(20)})
    assert label(images, output_directory).labelled == 2
    assert list(read_verified_rows(output_directory).image_id) == [1, 3, 4, 5, 6, 8, 10]


def test_error_rows_are_retried_only_with_retry_errors(label, tmp_path):
    def fail_on_third_image(batch):
        if 2 in get_image_numbers(batch):
            raise ValueError("invalid input")

    images = write_collection(tmp_path / "in", 5)
    output_directory = tmp_path / "out"
    assert label(images, output_directory, fail_on_third_image, batch_size=4, shard_size=5).errors == 1
    assert read_verified_rows(output_directory).error["002.png"] == "the model failed: ValueError: invalid input"
    assert label(images, output_directory, fail_if_called).errors == 1
    summary = label(images, output_directory, retry_errors=True)
    assert (summary.labelled, summary.errors, len(read_verified_rows(output_directory))) == (1, 0, 5)


@pytest.mark.slow
def test_sample_is_uniform_deterministic_and_reused_by_the_full_run(label, tmp_path):
    images = write_collection(tmp_path / "in", 60)
    output_directory = tmp_path / "out"
    summary = label(images, output_directory, limit=8)
    assert (summary.labelled, summary.left, get_status(output_directory).left) == (8, 52, 52)
    assert summary.seconds_left > 0
    assert "The other 52 would take" in str(summary)
    assert read_table(output_directory).width.max() - read_table(output_directory).width.min() > 30
    assert not (output_directory / "_SUCCESS").exists()
    assert label(images, output_directory, fail_if_called, limit=8).labelled == 0
    assert label(images, output_directory).labelled == 52
    assert len(read_verified_rows(output_directory)) == 60


def test_status_reports_the_progress_of_an_interrupted_and_a_finished_run(label, tmp_path):
    images = write_files(write_collection(tmp_path / "in", 7), {"0.jpg": b"", "00.jpg": b""})
    output_directory = tmp_path / "out"
    with pytest.raises(SimulatedCrash):
        label(images, output_directory, shard_size=3, progress=make_crashing_progress(3))
    status = get_status(output_directory)
    assert (status.finished, status.done, status.failed, status.left) == (False, 1, 2, 6)
    assert status.errors == {"the file is empty": 2}
    assert status.seconds_left == pytest.approx(6 / status.rate)
    label(images, output_directory)
    assert str(get_status(output_directory)).startswith("Finished\n7 done, 2 failed, 0 left; 7 detections")


def test_new_thresholds_apply_to_existing_and_later_images(label, images, output_directory):
    before = get_modification_times(output_directory)
    assert (
        rethreshold(output_directory, {"Dog": 0.1}, multi_label=True)
        == 18
        == len(read_table(output_directory, "detections"))
    )
    assert get_modification_times(output_directory)["images/000000.parquet"] == before["images/000000.parquet"]
    assert len(read_verified_rows(output_directory)) == 9
    assert len(read_change_records(output_directory)[1]["rewritten"]) == 6
    assert label(write_files(images, {"new.png": make_tiny_image(30)}), output_directory).detections == 20
    assert label(images, output_directory, multi_label=False).detections == 10
    assert rethreshold(output_directory, {"dog": 1}) == 10


def test_rethreshold_refuses_invalid_thresholds(output_directory):
    for thresholds, message in (
        ({"cow": 0.1}, "no class 'cow'"),
        ({"dog": float("nan")}, "between 0 and 1"),
        ({}, "no change"),
    ):
        with pytest.raises(UserError, match=message):
            rethreshold(output_directory, thresholds)


def test_rethreshold_refuses_a_bank_with_other_classes(output_directory, bank):
    with pytest.raises(UserError, match="no class 'coin'"):
        rethreshold(output_directory, bank=bank)


def test_missing_and_stale_files_are_repaired(label, images, output_directory):
    shutil.copy(output_directory / "detections/000001.parquet", output_directory / "detections/000000.parquet")
    for name in ("coco/000001.json", "images/000002.parquet", "tallies/000001.json", "backlog.json"):
        (output_directory / name).unlink()
    assert label(images, output_directory).labelled == 3
    assert len(read_verified_rows(output_directory)) == 9


def test_missing_manifest_part_is_refused(label, images, output_directory):
    (output_directory / "manifest/000001.parquet").unlink()
    with pytest.raises(UserError, match=r"000001\.parquet: is missing"):
        label(images, output_directory)


def test_slow_job_does_not_overwrite_a_later_revision(label, images, output_directory):

    def run_second_job(batch):
        if get_image_numbers(batch) == [40]:
            (images / "003.png").unlink()
            label(write_files(images, {"004.png": make_tiny_image(41)}), output_directory, prune=True)

    label(write_files(images, {"004.png": make_tiny_image(40)}), output_directory, run_second_job)
    assert read_verified_rows(output_directory).width["004.png"] == 42
    assert "003.png" not in read_verified_rows(output_directory).index


@pytest.mark.slow
def test_concurrent_jobs_on_a_new_output_produce_each_row_once(label, tmp_path, monkeypatch):
    monkeypatch.setattr(planner, "MAX_PART_ROWS", 5)
    monkeypatch.setattr("jobs.sources.directory.LISTING_BATCH_SIZE", 5)
    images = write_collection(tmp_path / "in", 30)
    output_directory = tmp_path / "out"
    with ThreadPoolExecutor(3) as thread_pool:
        list(thread_pool.map(lambda size: label(images, output_directory, shard_size=size), (2, 3, 7)))
    assert list(read_verified_rows(output_directory).width) == list(range(1, 31))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_crashes_at_random_requests_between_random_changes_lose_no_row(label, tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    images = write_collection(tmp_path / "in", 6)
    output_directory = tmp_path / "out"
    expected_widths = {f"{number:03d}.png": number + 1 for number in range(6)}
    crash_schedule = iter(())  # For each request to the output, whether the process crashes instead.
    send_request = StoragePath._call_filesystem

    def send_or_crash(path, *arguments, **options):
        if path.url.startswith(str(output_directory)) and next(crash_schedule, False):
            raise KeyboardInterrupt
        return send_request(path, *arguments, **options)

    monkeypatch.setattr(planner, "MAX_PART_ROWS", 2)
    monkeypatch.setattr("jobs.sources.directory.LISTING_BATCH_SIZE", 2)
    monkeypatch.setattr(StoragePath, "_call_filesystem", send_or_crash)
    crash_count = 0
    for _ in range(10):
        name = f"{rng.randrange(1, 10):03d}.png"
        number = rng.randrange(200)
        write_files(images, {name: make_tiny_image(number)})
        expected_widths[name] = number + 1
        if (deleted_name := f"{rng.randrange(1, 14):03d}.png") in expected_widths:
            (images / deleted_name).unlink()
            del expected_widths[deleted_name]
        crash_schedule = iter([False] * rng.randrange(10, 70) + [True])
        try:
            label(images, output_directory, shard_size=3, prune=True)
        except KeyboardInterrupt:
            crash_count += 1
        if list(output_directory.glob("images/*.parquet")):
            assert read_table(output_directory).path.is_unique
    crash_schedule = iter(())
    label(images, output_directory, prune=True)
    assert crash_count
    assert read_verified_rows(output_directory).width.to_dict() == expected_widths
