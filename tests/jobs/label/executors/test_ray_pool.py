"""Behavior that only real Ray actors show."""

import ctypes
import os
from contextlib import closing
from queue import Queue

import pytest

from benchmarks import stub_detector
from devit_model.errors import UserError
from jobs.label.workers.crash_tracker import RemoteCrashTracker
from tests.jobs.label.collection import read_verified_rows, write_collection


def test_image_that_terminates_or_hangs_its_actor_gets_an_error_row(cluster, tmp_path):
    hang_marker = tmp_path / "hung"

    def fail_on_third_image(images):
        if images[0].width == 3:
            if not hang_marker.exists():
                hang_marker.touch()
                ctypes.PyDLL(None).sleep(3600)  # Holds the GIL.
            os._exit(1)

    images = write_collection(tmp_path / "in", 4)
    stub_detector.label(images, tmp_path / "out", fail_on_third_image, shard_size=4, model_timeout=3)
    assert hang_marker.exists()
    assert read_verified_rows(tmp_path / "out").error.dropna().to_dict() == {"002.png": "killed its worker 3 times"}


def test_user_error_in_an_actor_reaches_the_driver_as_one_line(cluster, tmp_path):
    images = write_collection(tmp_path / "in", 2)
    with pytest.raises(UserError, match=r"^\S+/in: is no longer available, or a worker cannot read it \(.*\)$"):
        stub_detector.label(images, tmp_path / "out", progress=lambda *_: images.rename(tmp_path / "moved"), workers=1)
    assert not list(tmp_path.glob("out/images/*.parquet"))


def test_tile_counts_reach_the_driver_through_the_crash_tracker_actor(cluster):
    reported_counts = Queue()
    with (
        closing(RemoteCrashTracker()) as crash_tracker,
        crash_tracker.forward_progress(lambda stage, *counts: reported_counts.put(counts)),
    ):
        crash_tracker.add_tiles(3, 40)
        assert reported_counts.get(timeout=120) == (3, 40)
