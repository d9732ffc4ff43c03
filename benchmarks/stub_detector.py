"""Run the label job with a stub detector that takes no time and needs no torch.

Usage: python -m benchmarks.stub_detector IMAGES OUT
"""

import io
import sys
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from devit_model.config import ModelConfig
from jobs.label.driver import run_label_job
from jobs.label.executors.base import Executor
from jobs.label.settings import JobSettings
from jobs.label.summary import Summary
from jobs.output.run import PER_RUN_SETTINGS, RunRecord
from jobs.sources import SourceSettings, open_image_source
from prototypes.bank.schema import ClassRecord, ModelRecord
from prototypes.images.content import ImageContent
from prototypes.images.decoding import DecodedImage, decode_image
from prototypes.inference.settings import DetectorSettings
from prototypes.progress import ProgressCallback, ignore_progress
from prototypes.storage import StoragePath, Url

type BatchCallback = Callable[[Sequence[DecodedImage]], object]

_CLASS_NAMES = ("cat", "dog")
_MIN_DECODE_SIZE = 768
RUN = RunRecord(
    bank="stub",
    classes=[ClassRecord(name=name, examples=1, threshold=0.5) for name in _CLASS_NAMES],
    model=ModelRecord(name="stub", config=ModelConfig(), weights={}),
    settings=DetectorSettings.model_validate({}),
)


@dataclass(frozen=True)
class StubDetections:
    """The attributes of `Detections` that the job reads."""

    width: int
    height: int
    boxes: NDArray[np.float32]  # [detections, 4]
    scores: NDArray[np.float32]  # [detections]
    labels: list[str]

    def __len__(self) -> int:
        return len(self.labels)


def ignore_batch(images: Sequence[DecodedImage]) -> None:
    """Do nothing with `images`."""


@dataclass(frozen=True)
class StubDetector:
    """Detects a cat above its threshold and a dog below it, each on the whole image. It is its own `DetectorSpec`.

    Attributes:
        on_batch: Called with each batch before it is labeled. Tests inject faults through it.
        batch_size: The maximum number of images in a batch.
    """

    on_batch: BatchCallback = ignore_batch
    batch_size: int = 1

    @property
    def device_config(self) -> SimpleNamespace:
        """The attributes of `DeviceConfig` that the job records."""
        return SimpleNamespace(device=SimpleNamespace(type="cpu"), dtype_name="float32")

    def load(self) -> Any:
        """Return this detector."""
        return self

    def distribute(self, thread_count: int) -> StubDetector:
        """Return this detector, which any node can unpickle. It ignores `thread_count`."""
        return self

    def decode_image(self, data: ImageContent) -> DecodedImage:
        """Decode the image file `data`, as the default model's detector does."""
        return decode_image(data, _MIN_DECODE_SIZE)

    def candidates(
        self, images: Sequence[DecodedImage], progress: ProgressCallback = ignore_progress
    ) -> list[StubDetections]:
        """Return two detections for each of `images`. It never calls `progress`."""
        self.on_batch(images)
        return [_make_detections(image) for image in images]


def _make_detections(image: DecodedImage) -> StubDetections:
    cat_score = 0.5 + zlib.crc32(image.pixels[0, :8].tobytes()) / 2**33  # In [0.5, 1), from the first pixels.
    boxes = np.array([[0, 0, image.width, image.height]] * len(_CLASS_NAMES), np.float32)
    scores = np.array([cat_score, cat_score / 2], np.float32)
    return StubDetections(image.width, image.height, boxes, scores, list(_CLASS_NAMES))


def make_tiny_image(number: int) -> bytes:
    """Encode a PNG that identifies `number`: its width is `number % 256 + 1`, and its color holds the low 16 bits."""
    buffer = io.BytesIO()
    Image.new("RGB", (number % 256 + 1, 4), (number % 256, number // 256 % 256, 0)).save(buffer, "PNG")
    return buffer.getvalue()


def label(
    images: Url,
    out: Url,
    on_batch: BatchCallback = ignore_batch,
    batch_size: int = 1,
    progress: ProgressCallback = ignore_progress,
    pooled: bool = True,
    pool_executor: Executor | None = None,
    detector_class: type[StubDetector] = StubDetector,
    **settings: Any,
) -> Summary:
    """Run the label job, as `devit.label` does.

    Args:
        images: The collection.
        out: The output directory.
        on_batch: Called with each batch before it is labeled.
        batch_size: The detector's batch size.
        progress: Called with (stage, done, total).
        pooled: Use the pool even for a job that is small enough to run in this process.
        pool_executor: Replaces the Ray actor pool.
        detector_class: The stub to run.
        **settings: The fields of `JobSettings`, and the detector settings in `PER_RUN_SETTINGS`.

    Returns:
        The job's summary.
    """
    detector_options = {name: settings.pop(name) for name in PER_RUN_SETTINGS if name in settings}
    run = RUN.model_copy(update={"settings": DetectorSettings(**detector_options)})
    job_settings = JobSettings(**settings)
    output_directory = StoragePath.from_url(out)
    source_settings = SourceSettings.from_job_settings(job_settings)
    return run_label_job(
        open_image_source(StoragePath.from_url(images), source_settings, output_directory),
        output_directory,
        run,
        job_settings,
        detector_class(on_batch, batch_size),
        progress,
        allow_local=not pooled,
        pool_executor=pool_executor,
    )


if __name__ == "__main__":
    print(label(sys.argv[1], sys.argv[2]))
