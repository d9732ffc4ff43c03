"""A worker brings one shard after another up to date with the manifest."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from devit_model.errors import UserError
from devit_model.version import __version__
from jobs.label.workers.config import WorkerConfig
from jobs.label.workers.crash_tracker import MAX_STALLED_ATTEMPTS, CrashTracker, RemoteCrashTracker, RetryPolicy
from jobs.label.workers.pipeline import ImageResult, LabelingPipeline
from jobs.label.workers.rows import make_results_table
from jobs.label.workers.shard_update import CRASH_ERROR, ShardUpdate
from jobs.label.workers.watchdog import ModelWatchdog
from jobs.output.pending_tasks import ShardTask
from jobs.output.run import Runtime, merge_runtimes
from jobs.output.shard_metadata import ShardMetadata
from jobs.output.shard_stats import AttemptStats, ShardStats, write_derived_files
from jobs.output.tables import make_images_schema, read_parquet

_CONVERSION_BATCH_SIZE = 256  # Results are converted to Arrow in batches, which frees their Python objects.


class Worker:
    """Runs shard tasks. It loads the detector when the first image needs it.

    Args:
        config: The output, the source and the detector.
        crash_tracker: Counts the attempts at each shard, across all workers of the job.
        watchdog: Times the model. By default there is no timeout.
    """

    def __init__(
        self,
        config: WorkerConfig,
        crash_tracker: CrashTracker | RemoteCrashTracker,
        watchdog: ModelWatchdog | None = None,
    ) -> None:
        self._config = config
        self._crash_tracker = crash_tracker
        self._pipeline = LabelingPipeline(
            config.source, config.detector_spec, crash_tracker.add_tiles, watchdog, config.thread_count
        )

    def run_task(self, task: ShardTask) -> ShardStats:
        """Label a shard's pending images, commit the shard, and write its derived files.

        Args:
            task: The shard, and the manifest parts that have entries for it.

        Returns:
            The shard's statistics.

        Raises:
            UserError: The source is unavailable, or workers keep crashing on the shard.
        """
        start_time = time.time()
        earlier_loading_seconds = self._pipeline.loading_seconds
        output = self._config.output
        has_masks = output.run.settings.masks
        images_file = output.get_file("images", task.shard_index)
        old_rows = read_parquet(images_file) if images_file.exists() else make_images_schema(has_masks).empty_table()
        old_metadata = ShardMetadata.from_table(old_rows)
        if old_metadata.revision >= task.revision:  # Committed by an earlier attempt, or by another job.
            return write_derived_files(output, task.shard_index)

        update = ShardUpdate(self._config, task, old_rows, old_metadata)
        tables = [make_results_table([], has_masks)]
        skipped_page_count = 0
        results = filter(update.record_result, self._label_images(task.shard_index, update.pending_images))
        while batch := list(islice(results, _CONVERSION_BATCH_SIZE)):
            tables.append(make_results_table(batch, has_masks))
            skipped_page_count += sum(result.page_count - 1 for result in batch)
        new_rows = pa.concat_tables(tables)
        failed_ids = set(new_rows.filter(pc.is_valid(new_rows["error"]))["image_id"].to_pylist())
        if failed_ids or update.retained_ids:  # An outage of the source must not be recorded as faults of images.
            self._config.health_check.verify(self._config.source)

        runtime = self._get_runtime() if len(new_rows) > len(failed_ids) else None
        runtimes = merge_runtimes([*old_metadata.runtimes, runtime]) if runtime else old_metadata.runtimes
        metadata = ShardMetadata(task.revision, runtimes, sorted(update.unread_ids))
        output.commit(task.shard_index, update.merge_rows(new_rows), metadata)
        loading_seconds = self._pipeline.loading_seconds - earlier_loading_seconds
        attempt = AttemptStats(
            labeled_count=len(new_rows),
            failed_count=len(failed_ids - update.old_error_ids),
            start_time=start_time + loading_seconds,  # The rate excludes loading the model.
            end_time=time.time(),
            runtime=runtime,
            skipped_page_count=skipped_page_count,
        )
        return write_derived_files(output, task.shard_index, attempt)

    def _get_runtime(self) -> Runtime:
        device_config = self._pipeline.get_detector().device_config
        return Runtime(device=device_config.device.type, dtype=device_config.dtype_name, devit_version=__version__)

    def _label_images(self, shard_index: int, pending_images: list[ImageResult]) -> Iterator[ImageResult]:
        """Yield the final result of each pending image. A failed read is attempted once more, after all others."""
        policy = self._crash_tracker.begin_attempt(shard_index)
        if policy.is_stalled and not (self._config.settings.keep_going and policy.crashing_ids):
            raise UserError(
                f"shard {shard_index}: at least {MAX_STALLED_ATTEMPTS} consecutive worker crashes with no new image "
                "completed; increase the workers' memory or reduce --workers, or if the log shows a timeout of the "
                "model, increase --model-timeout"
            )
        for image in pending_images:
            if image.entry["image_id"] in policy.crashing_ids:
                yield ImageResult(image.entry, error=CRASH_ERROR, labeled_at=datetime.now(UTC))
        pending_images = [image for image in pending_images if image.entry["image_id"] not in policy.crashing_ids]
        for is_last_attempt in (False, True):
            copies = map(replace, pending_images)  # Copies, so that their detections are freed once they are stored.
            pending_images = []
            if policy.isolates_images:
                results = self._label_in_isolation(shard_index, copies, policy)
            else:
                results = self._pipeline.label_images(copies)
            for result in results:
                if result.sha256 is None and not is_last_attempt:
                    pending_images.append(ImageResult(result.entry, result.previous_sha256))
                else:
                    yield result

    def _label_in_isolation(
        self, shard_index: int, images: Iterable[ImageResult], policy: RetryPolicy
    ) -> Iterator[ImageResult]:
        """Label one image at a time, suspects first, and report each to the crash tracker before reading it."""
        self._pipeline.get_detector()  # Loaded first, so that a crash during loading is not attributed to an image.
        for image in sorted(images, key=lambda image: image.entry["image_id"] not in policy.suspect_ids):
            self._crash_tracker.set_current_image(shard_index, image.entry["image_id"])
            yield from self._pipeline.label_images([replace(image)])
        self._crash_tracker.set_current_image(shard_index, None)
