"""Plan a run without writing to its output, for `label --dry-run`."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass

from jobs.label.health_check import SourceHealthCheck
from jobs.label.planning.planner import compare_listing, extend_manifest
from jobs.label.settings import JobSettings
from jobs.output.directory import OutputDirectory
from jobs.output.run import RunRecord
from jobs.output.shard_stats import read_shard_stats
from jobs.output.tables import MANIFEST_SCHEMA
from jobs.sources import ImageSource
from prototypes.storage import StoragePath

_MAX_LISTED_PATHS = 10


@dataclass(frozen=True)
class PlanPreview:
    """What a run would do.

    Attributes:
        listed_count: Images in the collection.
        new_count: Images without a row that the run labels, including those that an interrupted run left.
        changed_count: Images with a row that the run reads again. It labels those whose content or bank has changed,
            and those that it retries.
        unplanned_count: Images that `limit` excludes.
        unlisted_count: Images that keep their rows although the source no longer lists them.
        pruned_count: Images whose rows the run prunes.
        pruned_paths: The first of those.
    """

    listed_count: int
    new_count: int
    changed_count: int
    unplanned_count: int
    unlisted_count: int
    pruned_count: int
    pruned_paths: list[str]


def preview_plan(
    root: StoragePath, run: RunRecord, source: ImageSource, settings: JobSettings, connect: Callable[[], object]
) -> PlanPreview:
    """Count the work that `plan_tasks` would find.

    Args:
        root: The output directory. It need not exist, and nothing is written to it.
        run: The bank, model, detector settings and columns of the invocation.
        source: The collection.
        settings: The job's settings.
        connect: Connects to Ray. It is called only if the source must index archives.

    Returns:
        The counts.

    Raises:
        UserError: `OutputDirectory.claim` or `plan_tasks` would refuse the run.
    """
    output = OutputDirectory.claim(root, run, settings.on_bank_change, dry_run=True)
    stats_by_shard = read_shard_stats(output)
    with tempfile.TemporaryDirectory(prefix="devit-indexes-") as scratch_directory:
        index_directory = StoragePath.from_url(scratch_directory)
        for name in (root / "archives").list_files():
            (index_directory / name).write((root / "archives" / name).read())
        with compare_listing(source, index_directory, stats_by_shard, connect) as diff:
            _, unplanned_count = extend_manifest(
                diff,
                output,
                source,
                settings,
                stats_by_shard,
                get_shard_size=lambda new_count: max(1, new_count),
                write_part=lambda part_index, part: True,
            )
            new_count, changed_count = diff.count_images_to_read()
            if new_count or changed_count:
                SourceHealthCheck.from_sample(source, diff.sample, settings.keep_going)
            unlisted_count = diff.count_unlisted_images()
            pruned = next(diff.read_unlisted(MANIFEST_SCHEMA), None) if settings.prune else None
            return PlanPreview(
                listed_count=diff.count_listed_images(),
                new_count=new_count,
                changed_count=changed_count,
                unplanned_count=unplanned_count,
                unlisted_count=0 if settings.prune else unlisted_count,
                pruned_count=unlisted_count if settings.prune else 0,
                pruned_paths=pruned["path"][:_MAX_LISTED_PATHS].to_pylist() if pruned else [],
            )
