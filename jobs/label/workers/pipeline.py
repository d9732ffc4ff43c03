"""Read, decode and label images. Threads read and decode while the model runs."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from datetime import UTC, datetime
from itertools import batched, chain
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from devit_model.errors import UserError
from jobs.label.workers.config import DEFAULT_THREAD_COUNT, DetectorSpec
from jobs.label.workers.decoding_cost import DecodingCost
from jobs.label.workers.image_result import ImageResult
from jobs.label.workers.prefetcher import BatchPrefetcher, describe_decoding_error
from jobs.label.workers.watchdog import ModelWatchdog
from jobs.sources import ImageEntry, ImageSource
from jobs.sources.concurrency import map_concurrently
from prototypes.images.content import ImageContent, compute_content_sha256
from prototypes.images.decoding import DecodedImage, ImageError
from prototypes.storage import OperationTimeoutError, PathNotFoundError, StorageUnavailableError
from prototypes.storage.s3 import MAX_CONNECTION_COUNT

if TYPE_CHECKING:
    from prototypes.inference.detector import Detector
    from prototypes.structures.detections import Detections

__all__ = ["ImageResult", "LabelingPipeline"]

_MIN_PENDING_READS = 10
_PENDING_READ_BATCHES = 2
_MAX_PENDING_READ_BYTES = 256 * 2**20
_MIN_REPORTED_TILE_COUNT = 32  # An image with fewer tiles does not hold up the count of images for long.
_PILLOW_CACHED_BLOCKS = 4  # Allocating fresh memory for each image would add a quarter to the decoding time.
_PROBE_IMAGE_SIZE = 64
_PROBE_IMAGE_VALUE = 128
_IMAGE_ERROR_TYPES = (ImageError, OperationTimeoutError, PathNotFoundError, StorageUnavailableError)
_NO_CONTENT_HASH = ""  # None would denote a failed read, which is repeated.


class LabelingPipeline:
    """Reads, decodes and labels images. It loads the model when the first image needs it.

    Args:
        source: The collection.
        detector_spec: The detector to load.
        add_tiles: Called during large images, with the numbers of tiles to add to the completed and total counts.
        watchdog: Times the loading of the model, and each call of it. By default there is no timeout.
        thread_count: Number of images that are decoded at the same time.

    Attributes:
        loading_seconds: The time that loading the detector took, or 0 until it is loaded.
    """

    def __init__(
        self,
        source: ImageSource,
        detector_spec: DetectorSpec,
        add_tiles: Callable[[int, int], None] = lambda completed_count, total_count: None,
        watchdog: ModelWatchdog | None = None,
        thread_count: int = DEFAULT_THREAD_COUNT,
    ) -> None:
        self._batch_size = 1
        self.loading_seconds = 0.0
        self._source = source
        self._detector_spec = detector_spec
        self._add_tiles = add_tiles
        self._detector: Detector | None = None
        self._last_read_entry: ImageEntry | None = None
        self._watchdog = watchdog or ModelWatchdog()
        self._thread_count = thread_count
        self._completed_tile_count = 0  # Of the current image.
        Image.core.set_blocks_max(_PILLOW_CACHED_BLOCKS)

    def get_detector(self) -> Detector:
        """Return the detector, and load it on the first call."""
        if self._detector is None:
            start_time = time.time()
            with self._watchdog:
                self._detector = self._detector_spec.load()
            self._batch_size = self._detector.batch_size
            self.loading_seconds = time.time() - start_time
        return self._detector

    def label_images(self, results: Iterable[ImageResult]) -> Iterator[ImageResult]:
        """Read, decode and label images.

        Args:
            results: A new `ImageResult` for each image.

        Yields:
            The same objects, completed. The order may differ.

        Raises:
            StorageUnavailableError: The source keeps failing, and `keep_going` is not set.
            UserError: One image alone exceeds the memory of the device, and `keep_going` is not set.
        """
        fetched_results = map_concurrently(
            self._fetch_image, results, self._count_concurrent_reads(), _get_file_size, _MAX_PENDING_READ_BYTES
        )
        for result in fetched_results:
            if result.data is None:
                yield _add_timestamp(result)
            else:  # The first image that needs the model. The prefetcher consumes all others.
                yield from self._label_fetched_images(chain([result], fetched_results))

    def _count_concurrent_reads(self) -> int:
        """A fast device needs many reads to hide a store's latency. On a disk, more threads would only cost time."""
        is_url = self._last_read_entry is not None and "://" in self._last_read_entry["path"]  # In a manifest.
        if self._source.files.root.is_local and not is_url:
            return _MIN_PENDING_READS
        return min(max(_MIN_PENDING_READS, _PENDING_READ_BATCHES * self._batch_size), MAX_CONNECTION_COUNT)

    def _label_fetched_images(self, results: Iterable[ImageResult]) -> Iterator[ImageResult]:
        decode = self.get_detector().decode_image
        prefetcher = BatchPrefetcher(decode, self._batch_size, self._thread_count, self._source.settings)
        with closing(prefetcher.iterate_batches(results)) as batches:
            for batch in batches:
                decoded_results = [result for result in batch if result.image]
                # The batch size shrinks after an out-of-memory error.
                for model_batch in batched(decoded_results, self._batch_size, strict=False):
                    self._detect_batch(model_batch)
                for result in batch:
                    result.image = None
                    yield _add_timestamp(result)

    def _fetch_image(self, result: ImageResult) -> ImageResult:
        try:
            data = self._read_with_retries(result.entry)
            result.sha256 = compute_content_sha256(data)
        except ImageError as error:  # The source was read, but the frame or archive member in it is damaged.
            result.error = str(error)
            result.sha256 = _NO_CONTENT_HASH
            return result
        except UserError as error:
            if isinstance(error, StorageUnavailableError) and not self._source.settings.keep_going:
                raise StorageUnavailableError(f"{self._source.files}: {result.entry['path']}: {error}") from error
            result.error = str(error)
            return result
        self._last_read_entry = result.entry
        if not result.is_unchanged:
            try:
                result.decoding_cost = DecodingCost.from_header(data, self._source.settings.image_timeout)
                result.data = data
            except OperationTimeoutError as error:
                result.error = describe_decoding_error(error)
        return result

    def _read_with_retries(self, entry: ImageEntry) -> ImageContent:
        """A timeout is attributed to the image only if the source serves another image. Otherwise it is retried."""
        deadline = time.monotonic() + self._source.settings.retry_timeout
        while True:
            try:
                return self._source.read_image(entry)
            except OperationTimeoutError as error:
                if self._is_source_responsive():
                    raise OperationTimeoutError(f"reading {error}") from error
                if time.monotonic() >= deadline:
                    raise StorageUnavailableError(f"the store keeps failing: {error}") from error

    def _is_source_responsive(self) -> bool:
        """Before the first successful read this is unknown, and the worker's check before the commit decides."""
        try:
            if self._last_read_entry is not None:
                self._source.read_image(self._last_read_entry)
        except UserError as error:
            return not isinstance(error, OperationTimeoutError | StorageUnavailableError)
        return True

    def _report_tiles(self, stage: str, completed_count: int, total_count: int) -> None:
        """Convert the detector's counts for one image to increments."""
        self._watchdog.restart()
        if total_count >= _MIN_REPORTED_TILE_COUNT:
            if completed_count == 0:
                self._add_tiles(0, total_count)
            else:
                self._add_tiles(completed_count - self._completed_tile_count, 0)
        self._completed_tile_count = completed_count

    def _run_model(self, images: Sequence[DecodedImage]) -> list[Detections]:
        detector = self.get_detector()
        with self._watchdog:
            return detector.candidates(images, self._report_tiles)

    def _detect_batch(self, batch: Sequence[ImageResult]) -> None:
        """Run the model on decoded images. A batch that fails is bisected until the failing image is found."""
        try:
            batch_detections = self._run_model([result.image for result in batch])
        except Exception as error:
            # The detector may decode an image only now, and reads a large raster from its store.
            if isinstance(error, StorageUnavailableError) and not self._source.settings.keep_going:
                raise
            is_unreadable = isinstance(error, _IMAGE_ERROR_TYPES)
            # Only text is kept, since the traceback would hold the failed attempt's tensors.
            error_type = type(error).__name__
            message = str(error).partition("\n")[0]
        else:
            for result, detections in zip(batch, batch_detections, strict=True):
                result.detections = detections
            return
        is_out_of_memory = error_type in ("OutOfMemoryError", "MemoryError") or "allocate memory" in message
        if half_size := len(batch) // 2:
            if is_out_of_memory:
                self._batch_size = min(self._batch_size, half_size)
            self._detect_batch(batch[:half_size])
            self._detect_batch(batch[half_size:])
        elif is_unreadable:
            batch[0].error = message
        elif is_out_of_memory and not self._source.settings.keep_going:
            path = batch[0].entry["path"]
            raise UserError(f"{path}: out of memory on this image alone; use a larger --gpus, or fewer --workers")
        else:
            # If the model also fails on a uniform gray image, the fault is not the image's, and the error ends the job.
            probe_pixels = np.full((_PROBE_IMAGE_SIZE, _PROBE_IMAGE_SIZE, 3), _PROBE_IMAGE_VALUE, np.uint8)
            self._run_model([DecodedImage(probe_pixels, _PROBE_IMAGE_SIZE, _PROBE_IMAGE_SIZE)])
            batch[0].error = f"the model failed: {error_type}: {message}"


def _get_file_size(result: ImageResult) -> int:
    return result.entry["size"] or 0


def _add_timestamp(result: ImageResult) -> ImageResult:
    result.labeled_at = datetime.now(UTC)
    return result
