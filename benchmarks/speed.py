"""The label job's time per image and its actors' memory, compared with two baselines on the same cores."""

import os
import shutil
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import mean
from typing import Annotated

import psutil
import typer
from PIL import Image

import devit
from benchmarks.baselines import BackbonesBaseline, ImageGuidedBaseline, measure_baseline
from benchmarks.usage import GIB, LOCAL_RAY_ENVIRONMENT, get_peak_memory_bytes
from jobs.runtime.cluster import connect_to_ray
from prototypes.annotations.reading import read_annotations
from prototypes.support.dataset import SupportSet

_JOB_NAME = "devit label"
_MEMORY_SAMPLE_INTERVAL_SECONDS = 5  # Long, because sampling takes CPU time from the job.


def main(
    task_directory: Annotated[Path, typer.Argument(help="A task, with COCO datasets in support/ and query/.")],
    bank_files: Annotated[
        list[Path] | None, typer.Option("--bank", help="A bank to time. Repeatable. Default: a new --no-fit bank.")
    ] = None,
    image_count: Annotated[int, typer.Option("--images", help="Number of query images to time.")] = 64,
    round_count: Annotated[
        int, typer.Option("--rounds", help="The pipelines alternate this often, since a shared machine's speed drifts.")
    ] = 3,
    guided: Annotated[bool, typer.Option(help="Also time image-guided OWL-ViT. It is slow with many classes.")] = True,
) -> None:
    """Print each pipeline's seconds per image, and the job's peak actor memory."""
    os.environ |= LOCAL_RAY_ENVIRONMENT
    image_paths = sorted(map(str, (task_directory / "query/images").iterdir()))[:image_count]
    core_count = len(os.sched_getaffinity(0))
    banks = {f"{_JOB_NAME} with {file.name}": devit.load_bank(file) for file in bank_files or ()}
    banks = banks or {_JOB_NAME: devit.build_bank(task_directory / "support", fit=False)}
    examples = _crop_class_examples(task_directory / "support")
    # A slower baseline gets an evenly spaced subset of the images, so that all pipelines run for a similar time.
    baseline_paths = {BackbonesBaseline: image_paths[::3]}
    if guided:
        baseline_paths[ImageGuidedBaseline] = image_paths[:: 4 * len(examples)]

    seconds_by_name = defaultdict[str, list[float]](list)
    peak_bytes_by_pid: dict[int, int] = {}
    with tempfile.TemporaryDirectory() as scratch_directory, connect_to_ray():
        image_directory = Path(scratch_directory, "images")
        image_directory.mkdir()
        for path in image_paths:
            shutil.copy(path, image_directory)
        for round_index in range(round_count):
            for index, (name, bank) in enumerate(banks.items()):
                with _record_actor_memory(peak_bytes_by_pid):
                    summary = devit.label(image_directory, bank, out=f"{scratch_directory}/job-{round_index}-{index}")
                seconds_by_name[name].append(summary.seconds / len(image_paths))
            for baseline, paths in baseline_paths.items():
                output_directory = f"{scratch_directory}/{baseline.__name__}-{round_index}"
                seconds = measure_baseline(baseline, examples, paths, output_directory, core_count)
                seconds_by_name[f"{baseline.__name__}, on {len(paths)} images"].append(seconds)

    baseline_seconds = next(seconds for name, seconds in seconds_by_name.items() if name not in banks)
    for name, round_seconds in seconds_by_name.items():
        round_ratios = ", ".join(f"{a / b:.2f}" for a, b in zip(baseline_seconds, round_seconds, strict=True))
        ratio = sum(baseline_seconds) / sum(round_seconds)
        print(f"{name}: {mean(round_seconds):.3f} s per image, {ratio:.2f} times the backbones' rate ({round_ratios})")
    print(f"Largest actor of {_JOB_NAME}: {max(peak_bytes_by_pid.values(), default=0) / GIB:.2f} GiB")


def _crop_class_examples(support_directory: Path) -> list[Image.Image]:
    """Return the crop of the last example of each class."""
    support_set = SupportSet(read_annotations(support_directory))
    crops_by_label = {}
    for index in range(len(support_set)):
        support_image = support_set[index]
        for label, box in zip(support_image.labels, support_image.boxes.tolist(), strict=True):
            crops_by_label[label] = Image.fromarray(support_image.image.pixels).crop(box)
    return list(crops_by_label.values())


@contextmanager
def _record_actor_memory(peak_bytes_by_pid: dict[int, int]) -> Iterator[None]:
    """During the `with` block, record the peak resident memory of every Ray worker in `peak_bytes_by_pid`."""
    stop_event = threading.Event()

    def sample_memory() -> None:
        while not stop_event.wait(_MEMORY_SAMPLE_INTERVAL_SECONDS):
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error, OSError, IndexError):
                    if process.name().startswith("ray::"):
                        peak_bytes_by_pid[process.pid] = get_peak_memory_bytes(process.pid)

    thread = threading.Thread(target=sample_memory)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


if __name__ == "__main__":
    typer.run(main)
