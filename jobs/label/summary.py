"""The summary that a label job returns and prints."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from jobs.output.run import join_runtime_field
from jobs.output.shard_stats import AttemptStats, ShardStats, collect_runtimes
from jobs.output.status import format_duration

_SKIPPED_PAGES_KIND = "additional TIFF pages"


@dataclass(frozen=True)
class Summary:
    """The result of `label`. `devit label --json` prints these fields.

    Attributes:
        images: Rows in the output, from this run and earlier ones.
        errors: The `error` rows among them.
        detections: Accepted detections in the output.
        labelled: Images that this run labeled or wrote an `error` row for.
        seconds: Time from the start of this run's first shard to the end of its last.
        left: Images that a sample (`limit`) left unlabeled.
        seconds_left: Estimated time for those, on `workers` workers.
        workers: Number of workers.
        missing: Rows that were kept although their image is no longer listed, or could not be read.
        unreadable: The part of `missing` that is still listed, and that the next run reads again.
        pruned: Rows that this run pruned.
        skipped: Number of files in the collection that are not labeled, by kind.
        device: The device type that this run's workers used, or if the model did not run, that of the output's rows.
            Several values are joined by commas.
        dtype: The dtype, likewise.
        devit_version: The devit version, likewise.
    """

    images: int
    errors: int
    detections: int
    labelled: int
    seconds: float
    left: int = 0
    seconds_left: float | None = None
    workers: int = 1
    missing: int = 0
    unreadable: int = 0
    pruned: int = 0
    skipped: dict[str, int] = field(default_factory=dict)
    device: str | None = None
    dtype: str | None = None
    devit_version: str | None = None

    def __str__(self) -> str:
        lines = [self._format_totals()]
        if self.pruned:
            lines.append(f"Pruned {self.pruned:,} rows whose images are no longer in the collection.")
        if unlisted_count := self.missing - self.unreadable:
            lines.append(f"{unlisted_count:,} images are missing from the collection; --prune deletes their rows.")
        if self.unreadable:
            lines.append(
                f"{self.unreadable:,} images are listed but missing or unreadable; they keep their earlier rows, and "
                "the next run reads them again."
            )
        if self.skipped:
            lines.append(format_skipped_counts(self.skipped))
        return "\n".join(lines)

    def _format_totals(self) -> str:
        if self.labelled:
            runtime = f" on {self.device} in {self.dtype}" if self.device else ""
            rate = self.labelled / self.seconds
            progress = f"Labeled {self.labelled:,} images in {self.seconds:.1f} s ({rate:.2f} images/s){runtime}."
        elif self.left:
            progress = "The sample is already labeled."
        elif self.pruned or self.missing:
            progress = "No image was labeled."
        else:
            progress = "Nothing was left to label."
        errors = f", {self.errors:,} of them unreadable (see the `error` column)" if self.errors else ""
        totals = f"The output holds {self.images:,} images{errors}, and {self.detections:,} accepted detections."
        sentences = [progress, totals]
        if self.seconds_left:
            duration = format_duration(self.seconds_left)
            sentences.append(f"The other {self.left:,} would take about {duration} with --workers {self.workers}.")
        elif self.left:
            sentences.append(f"{self.left:,} are left.")
        return " ".join(sentences)


def format_skipped_counts(skipped_counts: Mapping[str, int]) -> str:
    """Write one sentence for `skipped_counts`, the numbers of skipped files by kind."""
    return f"Skipped {', '.join(f'{count:,} {kind}' for kind, count in skipped_counts.items())}."


def build_summary(
    shard_stats: Collection[ShardStats],
    attempts: Sequence[AttemptStats],
    *,
    remaining_count: int,
    worker_count: int,
    unlisted_count: int,
    unreadable_count: int,
    pruned_count: int,
    skipped_counts: Mapping[str, int],
) -> Summary:
    """Summarize a run.

    Args:
        shard_stats: The statistics of every shard in the output.
        attempts: The statistics of this run's attempts, one for each shard that it committed.
        remaining_count: Images that a sample left unlabeled.
        worker_count: Number of workers.
        unlisted_count: Rows whose image the source no longer lists.
        unreadable_count: `ok` rows whose image is listed but could not be read.
        pruned_count: Rows that this run pruned.
        skipped_counts: Files that the listing skipped, by kind.

    Returns:
        The summary.
    """
    labeled_count = sum(attempt.labeled_count for attempt in attempts)
    seconds_left = None
    if labeled_count and remaining_count:
        busy_seconds = sum(attempt.end_time - attempt.start_time for attempt in attempts)
        seconds_left = remaining_count * busy_seconds / labeled_count / min(worker_count, remaining_count)
    runtimes = [attempt.runtime for attempt in attempts if attempt.runtime] or collect_runtimes(shard_stats)
    skipped_page_count = sum(attempt.skipped_page_count for attempt in attempts)
    all_skipped_counts = Counter(skipped_counts) + Counter({_SKIPPED_PAGES_KIND: skipped_page_count})
    start_time = min((attempt.start_time for attempt in attempts), default=0.0)
    end_time = max((attempt.end_time for attempt in attempts), default=0.0)
    return Summary(
        images=sum(stats.image_count for stats in shard_stats),
        errors=sum(stats.error_count for stats in shard_stats),
        detections=sum(stats.detection_count for stats in shard_stats),
        labelled=labeled_count,
        seconds=end_time - start_time,
        left=remaining_count,
        seconds_left=seconds_left,
        workers=worker_count,
        missing=unlisted_count + unreadable_count,
        unreadable=unreadable_count,
        pruned=pruned_count,
        skipped=dict(all_skipped_counts.most_common()),
        device=join_runtime_field(runtimes, "device"),
        dtype=join_runtime_field(runtimes, "dtype"),
        devit_version=join_runtime_field(runtimes, "devit_version"),
    )
