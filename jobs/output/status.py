"""The progress of a run, computed from its output directory alone."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from jobs.output.directory import OutputDirectory
from jobs.output.pending_tasks import read_pending_tasks
from jobs.output.rerun import shorten_fingerprint
from jobs.output.run import join_runtime_field
from jobs.output.shard_stats import AttemptStats, collect_runtimes, list_most_common_errors, read_shard_stats
from prototypes.storage import Url

_RATE_WINDOW_SECONDS = 3600  # Bounded, so that the rate follows a pool that grows or shrinks.
_MAX_LISTED_ERRORS = 5
_SECONDS_PER_UNIT = {"days": 86400, "h": 3600, "min": 60}


@dataclass(frozen=True)
class Status:
    """The state of an output directory. `devit status --json` prints these fields.

    Attributes:
        finished: Whether `_SUCCESS` exists.
        done: Number of `ok` rows.
        failed: Number of `error` rows.
        left: Number of images that remain to be labeled.
        detections: Number of accepted detections.
        rate: Images per second, over the last hour of the latest run.
        seconds_left: Estimated time for the remaining images, at that rate.
        idle_seconds: Time since the last shard was committed.
        errors: The most common error messages, with their numbers of rows.
        stopped: The message of the error that stopped the latest run, if any.
        device: The device type that the workers ran the model on. Several values are joined by commas. None if no
            image is labeled yet.
        dtype: The dtype, likewise.
        devit_version: The devit version, likewise.
        corrected: Number of images whose correction is in effect.
        lapsed: Number of images whose content has changed since their last correction.
        banks: Number of `ok` rows by bank fingerprint.
    """

    finished: bool
    done: int
    failed: int
    left: int
    detections: int
    rate: float | None
    seconds_left: float | None
    idle_seconds: float | None
    errors: dict[str, int]
    stopped: str | None
    device: str | None
    dtype: str | None
    devit_version: str | None
    corrected: int
    lapsed: int
    banks: dict[str, int]

    def __str__(self) -> str:
        if self.finished:
            state = "Finished"
        elif self.stopped:
            state = f"Stopped: {self.stopped}"
        else:
            state = "Unfinished"
        lines = [
            state,
            f"{self.done:,} done, {self.failed:,} failed, {self.left:,} left; {self.detections:,} detections",
        ]
        if self.corrected or self.lapsed:
            lapsed_text = f"; lapsed, because the image has changed: {self.lapsed:,}" if self.lapsed else ""
            lines.append(f"Corrected images: {self.corrected:,}{lapsed_text}")
        if len(self.banks) > 1:
            counts = (f"{shorten_fingerprint(fingerprint)}: {count:,}" for fingerprint, count in self.banks.items())
            lines.append(f"Images by bank: {', '.join(counts)}")
        if self.device:
            lines.append(f"Device: {self.device}; dtype: {self.dtype}; devit version: {self.devit_version}")
        if self.rate:
            estimate = f"; about {format_duration(self.seconds_left)} remaining" if self.seconds_left else ""
            lines.append(f"{self.rate:,.2f} images/s{estimate}")
        if self.idle_seconds is not None and not self.finished:
            lines.append(f"The last shard was committed {format_duration(self.idle_seconds)} ago")
        lines += [f"{count:>9,}  {message}" for message, count in self.errors.items()]
        return "\n".join(lines)


def get_status(out: Url) -> Status:
    """Get the counts, the rate and the most common errors of a run that is in progress, stopped or finished.

    Args:
        out: The output directory of `label`.

    Returns:
        The status.

    Raises:
        UserError: `out` is not an output directory, or one of its shards is missing or damaged.
    """
    output = OutputDirectory.open(out)
    stats_by_shard = read_shard_stats(output)
    shard_stats = stats_by_shard.values()
    pending = read_pending_tasks(output, stats_by_shard)
    attempts = [stats.attempt for stats in shard_stats if stats.attempt and stats.attempt.labeled_count]
    last_end_time = max((attempt.end_time for attempt in attempts), default=0)
    rate = _compute_rate(attempts, pending.start_time, last_end_time)
    error_count = sum(stats.error_count for stats in shard_stats)
    remaining_count = pending.count_remaining_images(stats_by_shard)
    runtimes = collect_runtimes(shard_stats)
    bank_counts: Counter[str] = Counter()
    for stats in shard_stats:
        bank_counts.update(stats.count_rows_by_bank(output.run))
    return Status(
        finished=output.success_marker.exists(),
        done=sum(stats.image_count for stats in shard_stats) - error_count,
        failed=error_count,
        left=remaining_count,
        detections=sum(stats.detection_count for stats in shard_stats),
        rate=rate,
        seconds_left=remaining_count / rate if rate else None,
        idle_seconds=max(0, time.time() - last_end_time) if attempts else None,
        errors=dict(list_most_common_errors(shard_stats, _MAX_LISTED_ERRORS)),
        stopped=pending.stop_reason,
        device=join_runtime_field(runtimes, "device"),
        dtype=join_runtime_field(runtimes, "dtype"),
        devit_version=join_runtime_field(runtimes, "devit_version"),
        corrected=sum(stats.corrected_count for stats in shard_stats),
        lapsed=sum(stats.lapsed_count for stats in shard_stats),
        banks=dict(+bank_counts),
    )


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit of which it has at least two, such as "2.5 h"."""
    for unit, unit_seconds in _SECONDS_PER_UNIT.items():
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.1f} {unit}"
    return f"{seconds:.0f} s"


def _compute_rate(attempts: Sequence[AttemptStats], run_start_time: float, last_end_time: float) -> float | None:
    """Compute the recent images per second. A run that has committed no shard yet gets the previous run's rate."""
    window_start_time = last_end_time - _RATE_WINDOW_SECONDS
    if run_start_time < last_end_time:
        window_start_time = max(window_start_time, run_start_time)
    recent_attempts = [attempt for attempt in attempts if attempt.end_time >= window_start_time]
    elapsed_seconds = last_end_time - min((attempt.start_time for attempt in recent_attempts), default=0)
    labeled_count = sum(attempt.labeled_count for attempt in recent_attempts)
    return labeled_count / elapsed_seconds if elapsed_seconds > 0 else None
