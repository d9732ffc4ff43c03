"""The label job's overhead, compared with a minimal Ray Data pipeline and with the model alone."""

import io
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

import typer
from PIL import Image

from benchmarks.usage import measure_resource_usage
from jobs.runtime.cluster import connect_to_ray

_SAMPLE_IMAGE_NAMES = ("coffee.png", "astronaut.png", "chelsea.png", "rocket.jpg", "motorcycle_left.png")
_IMAGE_SIZE = (640, 480)
_PIPELINE_MODULE_ARGUMENTS = {
    "devit label": ["benchmarks.stub_detector"],
    "read_images": ["benchmarks.throughput", "minimal-pipeline"],
}
ImageCountOption = Annotated[int, typer.Option("--images", help="Number of images.")]

app = typer.Typer()


@app.command("no-op")
def measure_overhead(image_count: ImageCountOption = 6000) -> None:
    """Measure the CPU time of all processes with a no-op model. A run of a tenth the size cancels the start-up cost."""
    short_run_count = image_count // 10
    seconds_per_image = {}
    with tempfile.TemporaryDirectory() as scratch_directory:
        directories = [write_jpegs(Path(scratch_directory, str(n)), n) for n in (short_run_count, image_count)]
        for name, arguments in _PIPELINE_MODULE_ARGUMENTS.items():
            short_run_seconds, full_run_seconds = (
                measure_resource_usage([sys.executable, "-m", *arguments, directory, f"{directory} {name}"]).cpu_seconds
                for directory in directories
            )
            seconds_per_image[name] = (full_run_seconds - short_run_seconds) / (image_count - short_run_count)
            print(
                f"{name}: {1000 * seconds_per_image[name]:.2f} ms of CPU per additional image; "
                f"{full_run_seconds:.1f} s for all {image_count:,}"
            )
    print(f"{seconds_per_image['read_images'] / seconds_per_image['devit label']:.2f} times as many images per core")


@app.command("model")
def compare_with_model(bank: Path, image_count: ImageCountOption = 200) -> None:
    """Compare the job's throughput with that of `Detector.candidates` on decoded images, with one process per core."""
    import devit

    core_count = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch_directory:
        image_directory = write_jpegs(Path(scratch_directory, "images"), image_count)
        job_seconds = devit.label(image_directory, bank, out=f"{scratch_directory}/output", workers=core_count).seconds
        paths = sorted(image_directory.iterdir())
        partitions = [paths[start::core_count] for start in range(core_count)]
        with ProcessPoolExecutor(core_count, multiprocessing.get_context("spawn")) as pool:
            model_seconds = max(pool.map(partial(_measure_model_seconds, bank), partitions))
    print(
        f"Images per second: {image_count / job_seconds:.2f} in the job, {image_count / model_seconds:.2f} with the "
        f"model alone; ratio {model_seconds / job_seconds:.0%}"
    )


@app.command("minimal-pipeline", hidden=True)
def run_minimal_pipeline(image_directory: str, output_directory: str) -> None:
    """Run `read_images`, a no-op `map_batches` and `write_parquet`."""
    import ray.data

    class NoOpModel:
        def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
            return {"path": batch["path"], "score": batch["image"][:, 0, 0, 0]}

    with connect_to_ray():
        ray.data.DataContext.get_current().enable_progress_bars = False
        images = ray.data.read_images(image_directory, include_paths=True)
        results = images.map_batches(NoOpModel, batch_size=32, compute=ray.data.ActorPoolStrategy(size=1))
        results.write_parquet(output_directory)


def write_jpegs(directory: Path, image_count: int) -> Path:
    """Create `directory`, fill it with copies of the sample images, and return it."""
    directory.mkdir()
    for start, name in enumerate(_SAMPLE_IMAGE_NAMES):
        buffer = io.BytesIO()
        Image.open(str(resources.files("skimage") / "data" / name)).resize(_IMAGE_SIZE).save(buffer, "JPEG", quality=90)
        for index in range(start, image_count, len(_SAMPLE_IMAGE_NAMES)):
            (directory / f"{index:06d}.jpg").write_bytes(buffer.getvalue())
    return directory


def _measure_model_seconds(bank: Path, paths: list[Path]) -> float:
    import torch

    import devit

    torch.set_num_threads(1)
    detector = devit.Detector(bank)
    images = [detector.decode_image(path.read_bytes()) for path in paths]
    detector.candidates(images[:1])  # Warm-up.
    start_time = time.perf_counter()
    for image in images:
        detector.candidates([image])
    return time.perf_counter() - start_time


if __name__ == "__main__":
    app()
