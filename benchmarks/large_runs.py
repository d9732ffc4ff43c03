"""The CPU time and peak memory of the commands that read a run, on a synthetic run with a million detections."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import typer

from benchmarks.usage import GIB
from devit_model.config import ModelConfig
from jobs.output.corrections import Correction, save_corrections
from jobs.output.directory import OutputDirectory
from jobs.output.run import RunRecord
from jobs.output.tables import make_images_schema, read_parquet, set_column, to_parquet
from jobs.review.strategies import ReviewSettings, select_review_rows
from prototypes.annotations.structures import Instance
from prototypes.bank.schema import ClassRecord, ModelRecord
from prototypes.inference.settings import DetectorSettings

DEVIT_EXECUTABLE = str(Path(sys.executable).with_name("devit"))
IMAGE_SIZE = 640
_MAX_CPU_SECONDS = 30
_MAX_MEMORY_GIB = 2
_DETECTION_COUNT = 10**6
_SHARD_SIZE = 500
_DIRECTORY_COUNT = 7
_EXPORT_FORMATS = ("coco", "yolo", "voc", "label-studio", "cvat", "csv")
_GROUND_TRUTH_NOISE_PIXELS = 2
_PERTURBATION_PIXELS = 8
_AUDIT_SAMPLE_SIZE = 1000
_CONFIRMED_FRACTION = 0.8  # Of a sampled image's detections.


def main(
    image_count: Annotated[int, typer.Option("--images", help="Images that the detections are spread over.")] = 10_000,
    class_count: Annotated[int, typer.Option("--classes", help="Number of classes.")] = 20,
    ground_truth_fraction: Annotated[
        float, typer.Option("--objects", help="Fraction of each image's detections that have a ground-truth box.")
    ] = 0.1,
    selected_names: Annotated[
        list[str] | None, typer.Option("--only", help="An export format or a command. May be repeated.")
    ] = None,
) -> None:
    """Measure each command, and exit with status 1 if any exceeds the limit on CPU time or on memory."""
    is_limit_exceeded = False
    with tempfile.TemporaryDirectory() as scratch_directory:
        output_directory = Path(scratch_directory, "output")
        ground_truth_path = Path(scratch_directory, "ground_truth.json")
        results_directory = Path(scratch_directory, "results")
        detections_per_image = _DETECTION_COUNT // image_count
        write_synthetic_run(
            output_directory, ground_truth_path, image_count, detections_per_image, class_count, ground_truth_fraction
        )
        commands = {name: ["export", "--format", name, "--to", results_directory / name] for name in _EXPORT_FORMATS}
        commands["eval"] = ["eval", "--truth", ground_truth_path]
        commands["report"] = ["report", "--truth", ground_truth_path, "--to", results_directory / "report.html"]
        commands["status"] = ["status"]
        other_directory = Path(scratch_directory, "other")
        commands["compare"] = ["compare", "--to", results_directory / "changes.html", other_directory]
        commands["audit"] = ["audit"]
        for name in selected_names or commands:
            if name == "compare":
                _write_perturbed_run(output_directory, other_directory)
            elif name == "audit":
                _correct_random_sample(output_directory)
            cpu_seconds, memory_gib = _measure_command([DEVIT_EXECUTABLE, *commands[name], output_directory])
            is_limit_exceeded |= cpu_seconds > _MAX_CPU_SECONDS or memory_gib > _MAX_MEMORY_GIB
            print(f"{name:13} {cpu_seconds:5.1f} s of CPU  {memory_gib:.2f} GiB", flush=True)
            shutil.rmtree(results_directory, ignore_errors=True)
    if is_limit_exceeded:
        sys.exit(f"A command used more than {_MAX_CPU_SECONDS} s of CPU or {_MAX_MEMORY_GIB} GiB of memory.")


def get_image_path(image_id: int) -> str:
    """Return the path of the image `image_id` of a synthetic run, relative to the output directory's parent."""
    return f"camera-{image_id % _DIRECTORY_COUNT}/{image_id:08d}.jpg"


def write_synthetic_run(
    output_directory: Path,
    ground_truth_path: Path,
    image_count: int,
    detections_per_image: int,
    class_count: int,
    ground_truth_fraction: float,
) -> None:
    """Write a finished output of `devit label` with random detections, all of which are accepted.

    Args:
        output_directory: Must not exist.
        ground_truth_path: Receives COCO annotations for every image.
        image_count: Number of images. Their files are not written.
        detections_per_image: Number of detections in each image.
        class_count: Number of classes.
        ground_truth_fraction: The probability that a detection is copied, with noise, to the ground truth.
    """
    rng = np.random.default_rng(0)
    class_names = [f"class-{index}" for index in range(class_count)]
    run = RunRecord(
        bank="synthetic",
        classes=[ClassRecord(name=name, examples=10, threshold=0.0) for name in class_names],
        model=ModelRecord(name="devit-s", config=ModelConfig(max_detections=detections_per_image), weights={}),
        settings=DetectorSettings.model_validate({}),
    )
    output_directory.mkdir()
    (output_directory / "run.json").write_bytes(run.serialize())
    output = OutputDirectory.open(output_directory)
    size_fields = {"width": IMAGE_SIZE, "height": IMAGE_SIZE}
    coco_images = []
    coco_annotations = []
    for shard_index, start in enumerate(range(0, image_count, _SHARD_SIZE)):
        rows = []
        for image_id in range(start + 1, min(start + _SHARD_SIZE, image_count) + 1):
            top_left = rng.uniform(0, 400, (detections_per_image, 2))
            box_sizes = rng.uniform(20, 200, (detections_per_image, 2))
            labels = rng.integers(class_count, size=detections_per_image).tolist()
            scores = np.sort(rng.random(detections_per_image))[::-1].tolist()
            path = get_image_path(image_id)

            coco_images.append({"id": image_id, "file_name": path, **size_fields})
            coco_boxes = np.hstack([top_left, box_sizes])
            for index in np.flatnonzero(rng.random(detections_per_image) < ground_truth_fraction):
                coco_box = (coco_boxes[index] + rng.normal(0, _GROUND_TRUTH_NOISE_PIXELS, 4)).round(2).tolist()
                coco_annotations.append({"image_id": image_id, "category_id": labels[index], "bbox": coco_box})

            boxes = np.hstack([top_left, top_left + box_sizes]).tolist()
            candidates = list(zip([class_names[label] for label in labels], scores, boxes, strict=True))
            uri = str(output_directory.parent / path)
            rows.append(
                {"image_id": image_id, "uri": uri, "path": path, "status": "ok", "candidates": candidates} | size_fields
            )
        table = pa.Table.from_pylist(rows, make_images_schema(False))
        output.get_file("images", shard_index).write(to_parquet(table))
    output.success_marker.write(b"")
    categories = [{"id": index, "name": name} for index, name in enumerate(class_names)]
    ground_truth = {"images": coco_images, "annotations": coco_annotations, "categories": categories}
    ground_truth_path.write_text(json.dumps(ground_truth))


def _write_perturbed_run(output_directory: Path, new_directory: Path) -> None:
    """Copy the run in `output_directory` to `new_directory`, with noise on every box."""
    rng = np.random.default_rng(1)
    output = OutputDirectory.open(shutil.copytree(output_directory, new_directory))
    for shard_index in output.list_file_indices("images"):
        file = output.get_file("images", shard_index)
        table = read_parquet(file)
        lists = table["candidates"].combine_chunks()
        labels, scores, boxes = lists.flatten().flatten()
        noise = rng.normal(0, _PERTURBATION_PIXELS, len(boxes.flatten())).astype(np.float32)
        noisy_boxes = pa.ListArray.from_arrays(boxes.offsets, pc.add(boxes.flatten(), noise))
        candidates = pa.StructArray.from_arrays([labels, scores, noisy_boxes], lists.type.value_type.names)
        file.write(to_parquet(set_column(table, "candidates", pa.ListArray.from_arrays(lists.offsets, candidates))))


def _correct_random_sample(output_directory: Path) -> None:
    """Draw the largest sample that one review allows, and correct each image to its best detections."""
    output = OutputDirectory.open(output_directory)
    rows = select_review_rows(output, ReviewSettings(strategy="random", count=_AUDIT_SAMPLE_SIZE))
    for shard_index in pc.unique(rows["shard"]).to_pylist():
        corrections = []
        for row in rows.filter(pc.equal(rows["shard"], shard_index)).to_pylist():
            confirmed = row["candidates"][: round(_CONFIRMED_FRACTION * len(row["candidates"]))]
            instances = [Instance("", candidate["label"], candidate["box"]) for candidate in confirmed]
            corrections.append(Correction(row["image_id"], row["sha256"], instances))
        save_corrections(output, shard_index, corrections)


def _measure_command(command: Sequence[object]) -> tuple[float, float]:
    """Run `command`, and return its CPU seconds, including start-up, and its peak resident memory in GiB."""
    with tempfile.TemporaryFile() as log_file:
        process = subprocess.Popen(list(map(str, command)), stdout=log_file, stderr=log_file)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log_file.seek(0)
            sys.exit(log_file.read().decode())
    return usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss / GIB


if __name__ == "__main__":
    typer.run(main)
