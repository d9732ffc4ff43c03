"""The CPU time and peak memory of `devit correct` and `devit remap`, on a synthetic run with a million detections."""

import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.large_runs import write_synthetic_run
from benchmarks.usage import GIB, MIB, measure_resource_usage
from jobs.output.corrections import Correction, save_corrections
from jobs.output.directory import OutputDirectory
from prototypes.annotations.structures import Instance

_MAX_CPU_SECONDS = 30
_MAX_MEMORY_GIB = 2
_DETECTION_COUNT = 10**6
_CLASS_COUNT = 20
_EDIT_COUNT = 3


def main(
    image_count: Annotated[int, typer.Option("--images", help="Images that the detections are spread over.")] = 10_000,
    box_fraction: Annotated[float, typer.Option("--boxes", help="Human boxes per detection, on every image.")] = 0.1,
) -> None:
    """Measure each command, and exit with status 1 if any exceeds the limit on CPU time or on memory."""
    is_limit_exceeded = False
    with tempfile.TemporaryDirectory() as scratch_directory:
        output_directory = Path(scratch_directory, "output")
        annotations_file = Path(scratch_directory, "annotations", "boxes.json")
        annotations_file.parent.mkdir()
        detections_per_image = _DETECTION_COUNT // image_count
        write_synthetic_run(
            output_directory, annotations_file, image_count, detections_per_image, _CLASS_COUNT, box_fraction
        )
        commands: dict[str, list[object]] = {
            "remap": ["remap", output_directory, "--map", "class-0=a", "--map", "class-1=a", "--drop", "class-2"],
            "correct": ["correct", output_directory, annotations_file],
            "remap, corrected": ["remap", output_directory, "--undo"],
        }
        for name, arguments in commands.items():
            usage = measure_resource_usage([sys.executable, "-m", "jobs.cli", *arguments])
            memory_gib = usage.driver_mib * MIB / GIB
            is_limit_exceeded |= usage.cpu_seconds > _MAX_CPU_SECONDS or memory_gib > _MAX_MEMORY_GIB
            print(f"{name:17} {usage.cpu_seconds:5.1f} s of CPU  {memory_gib:.2f} GiB", flush=True)
        print(f"{'save one image':17} {_measure_edit(OutputDirectory.open(output_directory)):5.2f} s of CPU")
    if is_limit_exceeded:
        sys.exit(f"A command used more than {_MAX_CPU_SECONDS} s of CPU or {_MAX_MEMORY_GIB} GiB of memory.")


def _measure_edit(output: OutputDirectory) -> float:
    """Return the mean CPU seconds of saving one image's correction, as the editor does."""
    start_time = time.process_time()
    for image_id in range(1, _EDIT_COUNT + 1):
        save_corrections(output, 0, [Correction(image_id, None, [Instance("1", "class-3", (0, 0, 10, 10))])])
    return (time.process_time() - start_time) / _EDIT_COUNT


if __name__ == "__main__":
    typer.run(main)
