"""Decode and batch images in the background, so that the model does not wait for them."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

from devit_model.errors import UserError
from jobs.label.workers.image_result import ImageResult
from jobs.sources import SourceSettings
from prototypes.images.content import ImageContent, get_buffered_size
from prototypes.images.decoding import DecodedImage
from prototypes.storage import StorageUnavailableError
from prototypes.storage.timeouts import OperationTimeoutError, start_daemon_thread, wait_for_result

_MAX_DECODED_BATCHES = 3  # The batch that the model runs on, and two more.
_MAX_DECODED_BYTES = 768 * 2**20  # A larger image is decoded when no other is in memory.


class _ConsumerClosedError(Exception):
    """Ends the producer thread, once no more batches are requested."""


class BatchPrefetcher:
    """A producer thread that decodes images into batches, within limits on their number and their memory.

    It serves one call of `iterate_batches`. The two threads share only the queues and `_is_closed`.

    Args:
        decode: Converts a file's content to the model's input.
        batch_size: Images per batch.
        thread_count: Number of images that are decoded at the same time.
        settings: Provides `image_timeout`, which is extended for large images, and `keep_going`.
    """

    def __init__(
        self, decode: Callable[[ImageContent], Any], batch_size: int, thread_count: int, settings: SourceSettings
    ) -> None:
        self._decode = decode
        self._batch_size = batch_size
        self._thread_count = thread_count
        self._settings = settings
        self._ready_batches: SimpleQueue[list[ImageResult] | None] = SimpleQueue()  # None: the producer has ended.
        self._consumed_batches: SimpleQueue[list[ImageResult]] = SimpleQueue()
        self._is_closed = False
        self._running_decodes: deque[tuple[ImageResult, Future[Any], float]] = deque()  # With their start times.
        self._partial_batch: list[ImageResult] = []
        self._image_count = 0  # From the start of decoding, until the batch is consumed.
        self._byte_count = 0  # Of those images.
        self._reduces_jpegs = False  # Known once `decode` has returned a reduced image.

    def iterate_batches(self, results: Iterable[ImageResult]) -> Generator[list[ImageResult]]:
        """Yield `results` in batches. The caller must drop the images of a batch before it requests the next.

        Args:
            results: Consumed in the producer thread; its exceptions reach the caller. A result that has `data` gets an
                `image` or an `error`. Any other is passed through, and does not count toward `batch_size`.
        """
        producer = start_daemon_thread(partial(self._produce_batches, results))
        try:
            for batch in iter(self._ready_batches.get, None):
                yield batch
                self._consumed_batches.put(batch)
            producer.result()
        finally:
            self._is_closed = True
            self._consumed_batches.put([])  # Wakes the producer.

    def _produce_batches(self, results: Iterable[ImageResult]) -> None:
        try:
            for result in results:
                self._raise_if_closed()
                if result.data is None:
                    self._ready_batches.put([result])
                else:
                    self._start_decoding(result, result.data)
            while self._running_decodes:
                self._finish_oldest_decode()
            self._send_batch()
        finally:
            self._ready_batches.put(None)

    def _raise_if_closed(self) -> None:
        if self._is_closed:
            raise _ConsumerClosedError

    def _start_decoding(self, result: ImageResult, data: ImageContent) -> None:
        result.memory_bytes = get_buffered_size(data) + result.decoding_cost.estimate_peak_bytes(self._reduces_jpegs)
        self._wait_for_capacity(result.memory_bytes)
        if len(self._running_decodes) >= self._thread_count:
            self._finish_oldest_decode()
        self._image_count += 1
        self._byte_count += result.memory_bytes
        self._running_decodes.append((result, start_daemon_thread(partial(self._decode, data)), time.monotonic()))

    def _wait_for_capacity(self, byte_count: int) -> None:
        """Wait until one more image of `byte_count` bytes is within the limits, or is the only one in memory."""
        while self._image_count and (
            self._image_count >= _MAX_DECODED_BATCHES * self._batch_size
            or self._byte_count + byte_count > _MAX_DECODED_BYTES
        ):
            if self._running_decodes:
                self._finish_oldest_decode()
            elif self._image_count == len(self._partial_batch):  # The consumer has nothing else to release.
                self._send_batch()
            else:
                released_sizes = [result.memory_bytes for result in self._consumed_batches.get() if result.memory_bytes]
                self._raise_if_closed()
                self._image_count -= len(released_sizes)
                self._byte_count -= sum(released_sizes)

    def _finish_oldest_decode(self) -> None:
        result, future, start_time = self._running_decodes.popleft()
        timeout_seconds = self._settings.image_timeout + result.decoding_cost.max_seconds
        self._byte_count -= result.memory_bytes
        result.memory_bytes = max(1, get_buffered_size(result.data or b""))  # Zero marks a passed-through result.
        result.data = None
        try:
            image = wait_for_result(future, timeout_seconds, time.monotonic() - start_time)
        except Exception as error:
            # A large raster is read from its store while it is decoded.
            if isinstance(error, StorageUnavailableError) and not self._settings.keep_going:
                raise
            result.error = describe_decoding_error(error)
        else:
            result.image = image
            result.captured_at = image.captured_at
            result.page_count = image.page_count
            if isinstance(image, DecodedImage):  # Otherwise the model decodes it, on its device.
                result.memory_bytes += image.pixels.nbytes
                self._reduces_jpegs |= image.pixels.shape[1] < image.width and not image.windows
        self._byte_count += result.memory_bytes
        self._partial_batch.append(result)
        if len(self._partial_batch) == self._batch_size:
            self._send_batch()

    def _send_batch(self) -> None:
        self._ready_batches.put(self._partial_batch)
        self._partial_batch = []


def describe_decoding_error(error: Exception) -> str:
    """Return the message that the `error` row of an image gets if decoding it raises `error`."""
    if isinstance(error, OperationTimeoutError):
        return f"decoding {error}"
    if isinstance(error, UserError):
        return str(error)
    return f"decoding failed: {type(error).__name__}: {str(error).partition('\n')[0]}"
