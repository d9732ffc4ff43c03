"""Worker crashes, model errors and source outages. Only a fault of the image itself leaves an `error` row."""

import shutil
import threading
from collections import Counter

import pytest
import s3fs
import torch

from benchmarks.flaky_store import start_flaky_store
from benchmarks.stub_detector import make_tiny_image
from devit_model.errors import UserError
from jobs.output.status import get_status
from prototypes.storage import StorageUnavailableError
from tests.jobs.label.collection import (
    InProcessPool,
    SimulatedCrash,
    get_image_numbers,
    read_table,
    read_verified_rows,
    write_collection,
)
from tests.tools import write_files


def test_images_that_crash_their_worker_get_error_rows_and_the_others_are_labeled(label, tmp_path):
    def crash_on_two_images(batch):
        if {3, 4} & set(get_image_numbers(batch)):
            raise SimulatedCrash

    label(write_collection(tmp_path / "in", 8), tmp_path / "out", crash_on_two_images, batch_size=4, shard_size=8)
    assert read_verified_rows(tmp_path / "out").error.dropna().to_dict() == dict.fromkeys(
        ["003.png", "004.png"], "killed its worker 3 times"
    )


def test_image_that_succeeds_on_a_retry_gets_no_error_row(label, tmp_path):
    attempt_counts = Counter()
    crash_limits = {1: 4, 2: 2}  # By image number.

    def crash_on_first_attempts(batch):
        (number,) = get_image_numbers(batch)
        attempt_counts[number] += 1
        if attempt_counts[number] <= crash_limits.get(number, 0):
            raise SimulatedCrash

    images = write_collection(tmp_path / "in", 4)
    assert label(images, tmp_path / "out", crash_on_first_attempts, shard_size=4).errors == 0


def test_crashes_on_every_image_stop_the_job(label, tmp_path):
    def crash_always(batch):
        raise SimulatedCrash

    with pytest.raises(UserError, match="consecutive worker crashes"):
        label(write_collection(tmp_path / "in", 8), tmp_path / "out", crash_always, shard_size=8)
    assert not list(tmp_path.glob("out/images/*.parquet"))


def test_out_of_memory_error_reduces_the_batch_size_permanently(label, tmp_path):
    batch_sizes = []

    def fail_on_large_batch(batch):
        batch_sizes.append(len(batch))
        if len(batch) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")

    images = write_collection(tmp_path / "in", 16)
    assert label(images, tmp_path / "out", fail_on_large_batch, batch_size=8, shard_size=16).errors == 0
    assert batch_sizes == [8, 4, 2, 2, 4, 2, 2, 2, 2, 2, 2]
    assert len(read_verified_rows(tmp_path / "out")) == 16


@pytest.mark.parametrize(
    ("model_error", "expected_error", "message"),
    [(torch.OutOfMemoryError, UserError, "out of memory on this image alone"), (RuntimeError, RuntimeError, "broken")],
)
def test_model_that_fails_on_every_input_stops_the_job(label, tmp_path, model_error, expected_error, message):
    def fail_always(batch):
        raise model_error("broken")

    with pytest.raises(expected_error, match=message):
        label(write_collection(tmp_path / "in", 3), tmp_path / "out", fail_always)
    assert not list(tmp_path.glob("out/images/*.parquet"))


@pytest.mark.slow
def test_high_failure_rate_stops_the_job_early_unless_keep_going_is_set(label, tmp_path):
    images = write_files(tmp_path / "in", {f"{number}.jpg": b"<html>" for number in range(200)})
    with pytest.raises(UserError, match='80 of 80 images failed, most with "not an image'):
        label(images, tmp_path / "out", shard_size=10)
    assert get_status(tmp_path / "out").left == 120
    assert "80 of 80" in get_status(tmp_path / "out").stopped
    assert label(images, tmp_path / "out", keep_going=True).errors == 200
    assert label(images, tmp_path / "out", retry_errors=True, keep_going=True).labelled == 200


@pytest.mark.slow
@pytest.mark.parametrize("keeps_directory", [False, True], ids=["removed", "unmounted"])
def test_source_outage_during_a_shard_stops_the_job_and_a_rerun_finishes(label, tmp_path, keeps_directory):
    images = write_collection(tmp_path / "in", 60)
    output_directory = tmp_path / "out"

    def remove_source(batch):
        if get_image_numbers(batch) == [31]:
            images.rename(tmp_path / "elsewhere")
            if keeps_directory:
                images.mkdir()

    with pytest.raises(UserError, match="in: is no longer available"):
        label(images, output_directory, remove_source, shard_size=30)
    assert list(read_table(output_directory).status) == ["ok"] * 30
    assert not (output_directory / "_SUCCESS").exists()
    assert label(tmp_path / "elsewhere", output_directory).labelled == 30
    assert read_verified_rows(output_directory).error.isna().all()


def test_source_outage_that_ends_within_a_shard_leaves_no_error_row(label, tmp_path):
    images = write_collection(tmp_path / "in", 60)

    def interrupt_source(batch):
        if get_image_numbers(batch) == [0]:
            images.rename(tmp_path / "away")
        elif get_image_numbers(batch) == [5]:
            (tmp_path / "away").rename(images)

    assert label(images, tmp_path / "out", interrupt_source, shard_size=60).errors == 0


def test_image_deleted_after_the_listing_gets_an_error_row(label, tmp_path):
    images = write_collection(tmp_path / "in", 6)
    label(images, tmp_path / "out", progress=lambda *_: (images / "002.png").unlink(missing_ok=True))
    assert read_verified_rows(tmp_path / "out").error.dropna().to_dict() == {"002.png": "no such file or directory"}


def test_source_that_returns_html_for_every_image_leaves_no_error_row(label, tmp_path):
    images = write_collection(tmp_path / "in", 4)

    def replace_with_html(*_):
        write_files(images, {file.name: b"<html>" for file in images.iterdir()})

    with pytest.raises(UserError, match="differs from what the driver read"):
        label(images, tmp_path / "out", progress=replace_with_html)
    shutil.rmtree(images)
    assert label(write_collection(images, 4), tmp_path / "out").errors == 0


@pytest.fixture
def bucket(s3, s3_endpoint, monkeypatch):
    """A fault-injecting S3 proxy, and the URL of six images behind it."""
    s3.pipe({f"{s3.bucket}/in/{number}.png": make_tiny_image(number) for number in range(6)})
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with start_flaky_store(s3_endpoint) as store:
        yield store, f"s3://{s3.bucket}/in"


def test_storage_errors_are_retried_until_the_retry_timeout(label, bucket, tmp_path):
    store, images = bucket
    output_directory = tmp_path / "out"
    store.fault = lambda _, target: "503" if target.endswith("5.png") else None
    with pytest.raises(StorageUnavailableError, match=r"5\.png: the store keeps failing"):
        label(images, output_directory, source_endpoint=store.endpoint, retry_timeout=0)
    faults = ["503", "reset", "cut"]
    store.fault = lambda _, target: faults.pop() if target.endswith("5.png") and faults else None
    assert label(images, output_directory, source_endpoint=store.endpoint).errors == 0
    assert len(read_verified_rows(output_directory)) == 6
    assert not faults


def test_listable_but_unreadable_bucket_is_refused_before_any_task_runs(label, bucket, tmp_path):
    store, images = bucket
    store.fault = lambda _, target: "deny" if target.endswith(".png") else None
    pool = InProcessPool()
    with pytest.raises(UserError, match=r"none of the 6 sampled images can be read .*permission denied"):
        label(images, tmp_path / "out", source_endpoint=store.endpoint, pool_executor=pool)
    assert pool.configs == []
    assert not (tmp_path / "out/manifest").exists()


def test_model_that_hangs_in_this_process_stops_the_job_and_a_rerun_uses_the_pool(label, tmp_path):
    images = write_collection(tmp_path / "in", 3)
    released = threading.Event()
    try:
        with pytest.raises(UserError, match="exceeded --model-timeout"):
            label(images, tmp_path / "out", lambda batch: released.wait(), pooled=False, model_timeout=0.3)
        assert "--model-timeout" in get_status(tmp_path / "out").stopped
        pool = InProcessPool()
        assert label(images, tmp_path / "out", pooled=False, pool_executor=pool).labelled == 3
        assert pool.was_used
    finally:
        released.set()
