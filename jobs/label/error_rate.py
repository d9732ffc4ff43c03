"""Stop a job in which too many images fail."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

import pyarrow.compute as pc

from devit_model.errors import UserError
from jobs.label.settings import JobSettings
from jobs.output.directory import OutputDirectory
from jobs.output.shard_stats import ShardStats, list_most_common_errors, read_shard_stats
from jobs.output.tables import read_parquet

# The job stops early once this fraction of its images has failed, given enough failures and shards to judge by.
_MAX_FAILURE_FRACTION = 0.9
_MIN_FAILURE_COUNT = 50
_MIN_SHARD_COUNT = 8
_REMEDY = "fix the cause and pass --retry-errors, or raise the limit"


@dataclass
class FailureMonitor:
    """Counts the failures of a running job.

    Attributes:
        collection_name: For error messages.
        settings: Provides `keep_going` and `max_error_rate`.
        task_count: Number of tasks in this run.
        max_row_count: The most rows that `check_error_rate` can count after this run.
    """

    collection_name: str
    settings: JobSettings
    task_count: int
    max_row_count: int
    _shard_stats: list[ShardStats] = field(default_factory=list)
    _labeled_count: int = 0
    _failed_count: int = 0

    def record_shard(self, stats: ShardStats) -> None:
        """Count the shard that `stats` describes.

        Raises:
            UserError: Nearly every image fails, or the rest of the run cannot bring the rate down to `max_error_rate`.
        """
        self._shard_stats.append(stats)
        if stats.attempt is None:
            return
        self._labeled_count += stats.attempt.labeled_count
        self._failed_count += stats.attempt.failed_count
        max_error_rate = self.settings.max_error_rate
        if max_error_rate is not None and self._failed_count / self.max_row_count > max_error_rate:
            raise self._make_error(f"this exceeds --max-error-rate {max_error_rate:g}; {_REMEDY}")
        max_fraction = max(_MAX_FAILURE_FRACTION, max_error_rate or 0)
        is_failing = self._failed_count >= max(_MIN_FAILURE_COUNT, max_fraction * self._labeled_count)
        has_enough_shards = len(self._shard_stats) >= min(_MIN_SHARD_COUNT, self.task_count)
        if is_failing and has_enough_shards and max_fraction < 1 and not self.settings.keep_going:
            raise self._make_error("pass --keep-going if that is expected")

    def _make_error(self, advice: str) -> UserError:
        message, _ = list_most_common_errors(self._shard_stats, 1)[0]
        return UserError(
            f"{self.collection_name}: stopped because {self._failed_count:,} of {self._labeled_count:,} images "
            f'failed, most with "{message}"; {advice}'
        )


def check_error_rate(output: OutputDirectory, max_error_rate: float) -> None:
    """Check the rows that were written since the last run that finished.

    The rows of a run that failed this check count again, so a scheduler's retry cannot pass by having nothing to do.

    Args:
        output: The output directory, before it is finalized.
        max_error_rate: The largest acceptable fraction of `error` rows.

    Raises:
        UserError: The fraction is larger.
    """
    stats_by_shard = read_shard_stats(output)
    row_count, error_counts = count_unpublished_rows(output, stats_by_shard)
    error_count = sum(error_counts.values())
    if error_count and error_count / row_count > max_error_rate:
        message, _ = list_most_common_errors((stats_by_shard[index] for index in error_counts), 1)[0]
        raise UserError(
            f'{output.root}: {error_count:,} of {row_count:,} newly labeled images failed, most with "{message}"; '
            f"this exceeds --max-error-rate {max_error_rate:g}; {_REMEDY}"
        )


def count_unpublished_rows(
    output: OutputDirectory, stats_by_shard: Mapping[int, ShardStats]
) -> tuple[int, dict[int, int]]:
    """Count the rows that are newer than the last record in `changes/`.

    Args:
        output: The output directory.
        stats_by_shard: The statistics of its committed shards.

    Returns:
        The number of those rows, and for each shard that has `error` rows among them, their number.
    """
    recorded_versions, record_index = output.read_recorded_versions()
    record = json.loads(output.get_file("changes", record_index).read()) if record_index else {}
    row_count = 0
    error_counts = {}
    for shard_index, stats in stats_by_shard.items():
        file = output.get_file("images", shard_index)
        recorded_version = recorded_versions.get(f"images/{file.name}")
        if recorded_version is None:
            row_count += stats.image_count
            error_counts[shard_index] = stats.error_count
        elif recorded_version != stats.file_versions.get("images"):
            rows = read_parquet(file, ["labelled_at", "status"])
            rows = rows.filter(pc.field("labelled_at") >= datetime.fromisoformat(record["finished_at"]))
            row_count += len(rows)
            error_counts[shard_index] = len(rows.filter(pc.field("status") == "error"))
    return row_count, {shard_index: count for shard_index, count in error_counts.items() if count}
