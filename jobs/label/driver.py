"""The steps of a label job, independent of the model: claim the output, plan the tasks, run them, and finalize."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from devit_model.errors import UserError
from devit_model.registry import get_capabilities
from jobs.label.error_rate import FailureMonitor, check_error_rate, count_unpublished_rows
from jobs.label.executors.base import Executor
from jobs.label.executors.ray_pool import RayExecutor
from jobs.label.executors.selection import select_executor
from jobs.label.planning.planner import plan_tasks
from jobs.label.settings import JobSettings
from jobs.label.summary import Summary, build_summary
from jobs.label.workers.config import DetectorSpec, WorkerConfig
from jobs.output.directory import OutputDirectory
from jobs.output.finalize import finalize_output, have_all_failed
from jobs.output.pending_tasks import PendingTasks, ShardTask, was_interrupted
from jobs.output.run import RunRecord, Runtime, merge_runtimes
from jobs.output.shard_metadata import select_unread_rows
from jobs.output.shard_stats import (
    AttemptStats,
    ShardStats,
    add_missing_columns,
    list_most_common_errors,
    read_shard_stats,
)
from jobs.output.tables import read_parquet
from jobs.runtime.resources import PoolRequest
from jobs.sources import ImageSource
from prototypes.progress import ProgressCallback, ignore_progress
from prototypes.storage import StoragePath

_LABELING_STAGE = "Labeling"
_MIN_LIGHT_MODEL_BATCH_SIZE = 16  # A model with smaller batches needs the memory of a whole GPU, and keeps it busy.


def run_label_job(
    source: ImageSource,
    output_directory: StoragePath,
    run: RunRecord,
    settings: JobSettings,
    detector_spec: DetectorSpec,
    progress: ProgressCallback = ignore_progress,
    *,
    allow_local: bool = True,
    pool_executor: Executor | None = None,
) -> Summary:
    """Bring an output directory up to date with a collection.

    Args:
        source: The collection.
        output_directory: A new or empty directory, or the output of an earlier run.
        run: The bank, model and detector settings of this invocation.
        settings: The job's settings.
        detector_spec: The detector that the workers load.
        progress: Called with (stage, done, total).
        allow_local: Whether a small job may run in this process.
        pool_executor: Runs every other job. Default: a `RayExecutor` for `settings`.

    Returns:
        The summary of the output and of this run.

    Raises:
        UserError: The settings contradict each other, the output belongs to another run or collection, the source is
            unavailable, or the images fail.
    """
    # Validated first, so that contradictory options leave no output directory behind.
    is_light_model = get_capabilities(run.model.config).gpu_batch_size >= _MIN_LIGHT_MODEL_BATCH_SIZE
    pool_request = PoolRequest.from_options(run.settings.device, settings.workers, settings.gpus, is_light_model)
    output = OutputDirectory.claim(output_directory, add_source_columns(run, source), settings.on_bank_change)
    output = replace(output, root=replace(output_directory, retry_timeout_seconds=settings.retry_timeout))
    # An image may have crashed the previous run's process, which only an actor pool survives.
    allow_local = allow_local and not was_interrupted(output)
    attempts: list[AttemptStats] = []
    worker_count = 1

    with closing(RayExecutor(pool_request)) as ray_executor:
        pool_executor = pool_executor or ray_executor

        def get_worker_count(image_count: int) -> int:
            return select_executor(image_count, settings, pool_executor, allow_local).get_worker_count()

        plan = plan_tasks(output, source, settings, get_worker_count, ray_executor.connect)
        output.save_per_run_settings()
        pending = plan.pending
        if pending.tasks:  # Existing shards get any new columns before a worker writes a shard that has them.
            add_missing_columns(output, source.columns, progress)
        if pending.tasks or pending.unplanned_count or not output.success_marker.exists():
            pending.save(output)
            output.success_marker.remove()
        try:
            if plan.health_check:
                config = WorkerConfig(output, source, settings, detector_spec, plan.health_check)
                image_count = sum(task.image_count for task in pending.tasks)
                executor = select_executor(image_count, settings, pool_executor, allow_local)
                worker_count = executor.get_worker_count()
                attempts = _run_tasks(executor, _select_newest_tasks(pending.tasks, settings.limit), config, progress)
            if settings.max_error_rate is not None:
                check_error_rate(output, settings.max_error_rate)
        except UserError as error:
            _save_stop_reason(replace(output, root=output_directory), pending, error)
            raise

    stats_by_shard = finalize_output(output, progress, allow_all_failed=settings.keep_going)
    shard_stats = stats_by_shard.values()
    if have_all_failed(shard_stats) and not settings.keep_going:
        error_count = sum(stats.error_count for stats in shard_stats)
        message, _ = list_most_common_errors(shard_stats, 1)[0]
        failure = UserError(
            f'{source.files}: all {error_count:,} images failed, most with "{message}"; fix the cause and pass '
            "--retry-errors, or pass --keep-going if that is expected"
        )
        _save_stop_reason(output, pending, failure)
        raise failure
    return build_summary(
        shard_stats,
        attempts,
        remaining_count=pending.count_remaining_images(stats_by_shard),
        worker_count=worker_count if attempts else 1,
        unlisted_count=plan.unlisted_count,
        unreadable_count=_count_unreadable_images(output, stats_by_shard, plan.unlisted_ids),
        pruned_count=plan.pruned_count,
        skipped_counts=source.skipped,
    )


def add_source_columns(run: RunRecord, source: ImageSource) -> RunRecord:
    """Return a copy of `run` that records the name and the type of each column that `source` adds to the rows."""
    return run.model_copy(update={"columns": [(field.name, str(field.type)) for field in source.columns]})


def _select_newest_tasks(tasks: list[ShardTask], limit: int | None) -> list[ShardTask]:
    """With a `limit`, select only enough shards for that many images, even if an earlier run left more."""
    selected_tasks = []
    image_count = 0
    for task in reversed(tasks):
        if limit and image_count >= limit:
            break
        selected_tasks.append(task)
        image_count += task.image_count
    return selected_tasks[::-1]  # In this order, a worker reads a video or a table without seeking back.


def _run_tasks(
    executor: Executor, tasks: Sequence[ShardTask], config: WorkerConfig, progress: ProgressCallback
) -> list[AttemptStats]:
    """Run `tasks`, record new runtimes in `run.json` as they appear, and stop early if too many images fail."""
    attempts = []
    recorded_runtimes = set(config.output.run.runtimes)
    total_count = sum(task.image_count for task in tasks)
    done_count = 0
    max_row_count = max(1, total_count)
    if config.settings.max_error_rate is not None:
        max_row_count += count_unpublished_rows(config.output, read_shard_stats(config.output))[0]
    monitor = FailureMonitor(str(config.source.files), config.settings, len(tasks), max_row_count)
    progress(_LABELING_STAGE, done_count, total_count)
    with closing(executor.run_tasks(tasks, config, progress)) as results:
        for task, stats in results:
            if stats.attempt:
                attempts.append(stats.attempt)
            if not recorded_runtimes.issuperset(stats.runtimes):
                _add_runtimes(config.output, stats.runtimes)
                recorded_runtimes.update(stats.runtimes)
            done_count += task.image_count
            progress(_LABELING_STAGE, done_count, total_count)
            monitor.record_shard(stats)
    return attempts


def _add_runtimes(output: OutputDirectory, runtimes: list[Runtime]) -> None:
    output.update_run(lambda run: run.model_copy(update={"runtimes": merge_runtimes([*run.runtimes, *runtimes])}))


def _save_stop_reason(output: OutputDirectory, pending: PendingTasks, error: UserError) -> None:
    with suppress(UserError):  # The output's store may be the cause of `error`.
        pending.model_copy(update={"stop_reason": str(error)}).save(output)


def _count_unreadable_images(
    output: OutputDirectory, stats_by_shard: Mapping[int, ShardStats], unlisted_ids: pa.Array
) -> int:
    """Count the `ok` rows whose last read failed, except those in `unlisted_ids`."""
    unreadable_count = 0
    for shard_index, stats in stats_by_shard.items():
        if stats.stale_count:
            rows = select_unread_rows(read_parquet(output.get_file("images", shard_index), ["image_id", "status"]))
            is_counted = (pc.field("status") == "ok") & ~pc.field("image_id").isin(unlisted_ids)
            unreadable_count += len(rows.filter(is_counted))
    return unreadable_count
