"""The label job's CPU time per image, with a stand-in for a fast GPU.

The stand-in returns 100 candidates, of which 10 are accepted, at 3,000 images a second, and uses almost no CPU time.
"""

import io
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, override

import imagecodecs
import numpy as np
import typer
from PIL import Image

from benchmarks.stub_detector import RUN, StubDetections, StubDetector, label
from benchmarks.throughput import write_jpegs
from benchmarks.usage import measure_resource_usage
from jobs.label.executors.local import LocalExecutor
from prototypes.images.jpeg import EncodedJpeg
from prototypes.progress import ProgressCallback, ignore_progress

_IMAGES_PER_SECOND = 3000
_CANDIDATE_COUNT = 100
_ACCEPTED_COUNT = 10
_BATCH_SIZE = 32
_SHARD_SIZE = 1000  # The default for a million images.
_DECODING_SAMPLE_SIZE = 100
# Images per second and core: the first decodes on the CPU, and the second must reach 3,000 on four cores.
_TARGET_RATES = {"cpu": 400, "device": _IMAGES_PER_SECOND / 4}
_GENERATOR = np.random.default_rng(0)

app = typer.Typer()


class StandInDetector(StubDetector):
    """Returns random candidates, which compress as badly as real ones."""

    @override
    def candidates(self, images: Sequence[Any], progress: ProgressCallback = ignore_progress) -> list[StubDetections]:
        time.sleep(len(images) / _IMAGES_PER_SECOND)
        values = _GENERATOR.random((len(images), _CANDIDATE_COUNT, 5), np.float32)
        boxes = values[..., :4] * np.float32([500, 340, 120, 120])
        boxes[..., 2:] += boxes[..., :2] + 20
        scores = values[..., 4] / 2  # Below the threshold of 0.5.
        scores[:, :_ACCEPTED_COUNT] += 0.5
        first_class, second_class = (record.name for record in RUN.classes)
        labels = [first_class] * (_CANDIDATE_COUNT // 2) + [second_class] * (_CANDIDATE_COUNT // 2)
        return [
            StubDetections(image.width, image.height, image_boxes, image_scores, labels)
            for image, image_boxes, image_scores in zip(images, boxes, scores, strict=True)
        ]


class DeviceDecodingDetector(StandInDetector):
    """Leaves the decoding of JPEGs to its device."""

    @override
    def decode_image(self, data: Any) -> Any:
        return EncodedJpeg.parse(data) or super().decode_image(data)


@app.command("measure")
def measure_rates(
    image_count: Annotated[int, typer.Option("--images", min=2 * _SHARD_SIZE, help="Number of images.")] = 21_000,
    decoders: Annotated[list[str] | None, typer.Option("--decoder", help="cpu or device. Default: both.")] = None,
    use_ray: Annotated[bool, typer.Option("--ray/--in-process", help="Where the one worker runs.")] = True,
) -> None:
    """Measure the CPU time of all processes. A run of one shard cancels the start-up cost."""
    with tempfile.TemporaryDirectory() as scratch_directory:
        directories = [write_jpegs(Path(scratch_directory, str(count)), count) for count in (_SHARD_SIZE, image_count)]
        sample = [path.read_bytes() for path in sorted(directories[0].iterdir())[:_DECODING_SAMPLE_SIZE]]
        pillow_seconds = _measure_cpu_seconds(lambda: [Image.open(io.BytesIO(data)).load() for data in sample])
        codec_seconds = _measure_cpu_seconds(lambda: [imagecodecs.jpeg8_decode(data).size for data in sample])
        print(
            f"Decoding alone: {1000 * codec_seconds / len(sample):.2f} ms with libjpeg-turbo, "
            f"{1000 * pillow_seconds / len(sample):.2f} ms through Pillow"
        )
        for decoder in decoders or _TARGET_RATES:
            short_run_seconds, full_run_seconds = (
                _measure_job(directory, f"{directory}-{decoder}", decoder, use_ray) for directory in directories
            )
            seconds_per_image = (full_run_seconds - short_run_seconds) / (image_count - _SHARD_SIZE)
            print(
                f"Decoding on the {decoder}: {1000 * seconds_per_image:.2f} ms of CPU per image, or "
                f"{1 / seconds_per_image:,.0f} images/s per core (target: {_TARGET_RATES[decoder]:.0f})"
            )


@app.command("run", hidden=True)
def run_job(images: Path, out: str, decoder: str, use_ray: bool = True) -> None:
    """Label `images` into `out` with one worker, which decodes on the `decoder`."""
    summary = label(
        images,
        out,
        batch_size=_BATCH_SIZE,
        pool_executor=None if use_ray else LocalExecutor(),
        detector_class=DeviceDecodingDetector if decoder == "device" else StandInDetector,
        shard_size=_SHARD_SIZE,
        workers=1,
    )
    if summary.detections != _ACCEPTED_COUNT * summary.images:
        sys.exit(f"expected {_ACCEPTED_COUNT} accepted detections per image: {summary}")


def _measure_job(images: Path, out: str, decoder: str, use_ray: bool) -> float:
    if use_ray:
        command = [sys.executable, "-m", "benchmarks.stand_in", "run", images, out, decoder]
        return measure_resource_usage(command).cpu_seconds
    run_job(images.with_name(str(_SHARD_SIZE)), f"{out}-warm-up", decoder, use_ray)  # Completes the lazy imports.
    return _measure_cpu_seconds(lambda: run_job(images, out, decoder, use_ray))


def _measure_cpu_seconds(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


if __name__ == "__main__":
    from benchmarks import stand_in  # Ray pickles the classes of `__main__` by value, with their globals.

    stand_in.app()
