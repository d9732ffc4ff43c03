"""Collections of tiny numbered images, test doubles for the label job, and readers for its output."""

import json

import pandas as pd

from benchmarks.stub_detector import make_tiny_image
from jobs.label.workers.crash_tracker import CrashTracker
from jobs.label.workers.worker import Worker
from tests.tools import write_files


class SimulatedCrash(BaseException):
    """Simulates the termination of a process."""


class InProcessPool:
    """An `Executor` that reports two workers, and runs one in this process. It replaces the worker after a crash.

    Attributes:
        was_used: Whether any method was called. `RayExecutor` would have connected to Ray then.
        configs: The `WorkerConfig` of each call of `run_tasks`.
    """

    def __init__(self):
        self.was_used = False
        self.configs = []

    def get_worker_count(self):
        self.was_used = True
        return 2

    def run_tasks(self, tasks, config, progress):
        self.was_used = True
        self.configs.append(config)
        crash_tracker = CrashTracker()
        worker = Worker(config, crash_tracker)
        for task in tasks:
            stats = None
            while stats is None:
                try:
                    stats = worker.run_task(task)
                except SimulatedCrash:
                    worker = Worker(config, crash_tracker)
            yield task, stats


def get_image_numbers(images):
    """Get the number that `make_tiny_image` encoded in each of the decoded `images`."""
    return [image.width - 1 for image in images]


def write_collection(directory, image_count):
    """Write `image_count` images, from 000.png, into `directory`, and return it."""
    return write_files(directory, {f"{number:03d}.png": make_tiny_image(number) for number in range(image_count)})


def read_table(output_directory, name="images", **options):
    """Read the subdirectory `name` of `output_directory`, ordered by image id. `options` go to pandas."""
    table = pd.read_parquet(f"{output_directory}/{name}", **options)
    return table.sort_values("image_id", kind="stable").reset_index(drop=True)


def get_modification_times(output_directory):
    """Get the modification time of each numbered file in `output_directory`, by relative path."""
    files = output_directory.glob("*/[0-9]*")
    return {str(file.relative_to(output_directory)): file.stat().st_mtime_ns for file in files}


def read_verified_rows(output_directory):
    """Assert that `output_directory` is finished and that its files agree, and return its rows, indexed by path."""
    images = read_table(output_directory)
    detections = read_table(output_directory, "detections")
    documents = [json.loads(file.read_text()) for file in sorted((output_directory / "coco").glob("*.json"))]
    ok_rows = images[images.status == "ok"]
    assert (output_directory / "_SUCCESS").exists()
    assert images.path.is_unique
    assert images.image_id.is_unique
    assert sorted(image["id"] for document in documents for image in document["images"]) == list(ok_rows.image_id)
    assert sum(len(document["annotations"]) for document in documents) == len(detections)
    assert list(detections.query("label == 'cat'").x1) == list(ok_rows.width)
    return images.set_index("path")


def make_crashing_progress(image_count):
    """Make a progress callback that crashes the driver once `image_count` images are labeled."""

    def crash_at_count(stage, done_count, total_count):
        if done_count >= image_count:
            raise SimulatedCrash

    return crash_at_count


def fail_if_called(images):
    """An `on_batch` callback for a run that must not label any of its `images`."""
    raise SimulatedCrash("the model ran")
