"""The last step of every command that modifies an output: repair it, record the changes, and write `_SUCCESS`."""

import json
import logging
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import UTC, datetime

from jobs.output.correction_files import list_lapsed_paths
from jobs.output.correction_inheritance import inherit_corrections
from jobs.output.directory import FILE_SUFFIXES, VERSIONED_KINDS, OutputDirectory
from jobs.output.pending_tasks import read_pending_tasks
from jobs.output.run import BankRecord, RunRecord
from jobs.output.shard_stats import ShardStats, collect_runtimes, compute_derivation_key, repair_derived_files
from jobs.output.tables import read_parquet
from prototypes.migrations import RUN_RECORD_VERSION
from prototypes.progress import ProgressCallback
from prototypes.storage.disk import STAGED_SUFFIX

logger = logging.getLogger("devit")

_MAX_LISTED_PATHS = 5
_MAX_STAGED_FILE_AGE_SECONDS = 3600  # An older staged file belongs to a writer that was killed.


def change_run(output: OutputDirectory, transform: Callable[[RunRecord], RunRecord]) -> None:
    """Apply `transform` to the stored run of `output`, and remove `_SUCCESS` first if derived files become stale."""

    def apply_transform(run: RunRecord) -> RunRecord:
        new_run = transform(run)
        if compute_derivation_key(new_run) != compute_derivation_key(run):
            output.success_marker.remove()
        return new_run

    output.update_run(apply_transform)


def finalize_output(
    output: OutputDirectory, progress: ProgressCallback, allow_all_failed: bool = False
) -> dict[int, ShardStats]:
    """Bring the derived files and records up to date, and write `_SUCCESS` if no work is left.

    Args:
        output: The output directory. Its `run.json` is read again, since the thresholds may have changed.
        progress: Called with (stage, done, total).
        allow_all_failed: Write `_SUCCESS` even if every row is an `error` row.

    Returns:
        The statistics of each committed shard, by shard index.
    """
    output = output.reload()
    inherit_corrections(output)
    stats_by_shard = repair_derived_files(output, progress)
    if _retire_banks(output, stats_by_shard.values()):
        output = output.reload()
        stats_by_shard = repair_derived_files(output, progress)
    runtimes = collect_runtimes(stats_by_shard.values())
    output.update_run(lambda run: run.model_copy(update={"runtimes": runtimes}))
    changed_paths = _record_changes(output, stats_by_shard)
    _warn_of_lapsed_corrections(output, stats_by_shard, changed_paths)
    _remove_abandoned_files(output)
    pending = read_pending_tasks(output, stats_by_shard)
    has_work_left = pending.unplanned_count or pending.list_uncommitted_tasks(stats_by_shard)

    if have_all_failed(stats_by_shard.values()) and not allow_all_failed:
        output.success_marker.remove()
    elif stats_by_shard and not has_work_left and not _is_outdated(output, pending.revision):
        output.success_marker.create(b"")
        # Another job may have removed the marker just before it was written.
        if _is_outdated(output, pending.revision):
            output.success_marker.remove()
    return stats_by_shard


def have_all_failed(shard_stats: Collection[ShardStats]) -> bool:
    """Check whether the shards that `shard_stats` describes have `error` rows and no others."""
    has_errors = any(stats.error_count for stats in shard_stats)
    return has_errors and all(stats.error_count == stats.image_count for stats in shard_stats)


def _retire_banks(output: OutputDirectory, shard_stats: Iterable[ShardStats]) -> bool:
    """Mark as `retired` exactly the earlier banks that have no rows, and return whether that changed the run."""
    used_fingerprints = {fingerprint for stats in shard_stats for fingerprint in stats.count_rows_by_bank(output.run)}

    def mark_banks(run: RunRecord) -> list[BankRecord]:
        kept_fingerprints = {run.bank, *used_fingerprints}
        return [bank.model_copy(update={"retired": bank.fingerprint not in kept_fingerprints}) for bank in run.banks]

    if mark_banks(output.run) == output.run.banks:
        return False
    change_run(output, lambda run: run.with_changes(banks=mark_banks(run)))
    return True


def _warn_of_lapsed_corrections(
    output: OutputDirectory, stats_by_shard: Mapping[int, ShardStats], changed_paths: Collection[str]
) -> None:
    """Name the lapsed corrections in the shards whose `images/` file is among `changed_paths`."""
    paths = []
    for shard_index, stats in stats_by_shard.items():
        file = output.get_file("images", shard_index)
        if stats.lapsed_count and f"images/{file.name}" in changed_paths:
            images = read_parquet(file, ["image_id", "path", "sha256"])
            paths += list_lapsed_paths(images, output.read_corrections(shard_index))
    if paths:
        logger.warning(
            f"Corrections that have lapsed, because the image's content has changed: {len(paths):,} "
            f"({', '.join(paths[:_MAX_LISTED_PATHS])}). They apply again if the content is restored"
        )


def _is_outdated(output: OutputDirectory, revision: int) -> bool:
    """Check whether another job has added a manifest part after `revision`, or has changed the thresholds."""
    if output.get_file("manifest", revision + 1).exists():
        return True
    return compute_derivation_key(output.reload().run) != compute_derivation_key(output.run)


def _record_changes(output: OutputDirectory, stats_by_shard: Mapping[int, ShardStats]) -> Collection[str]:
    """Record in `changes/` the files that differ from all earlier records, even a killed run's. Returns their paths."""
    current_versions = {
        f"{kind}/{output.get_file(kind, shard_index).name}": stats.file_versions[kind]
        for kind in VERSIONED_KINDS
        for shard_index, stats in sorted(stats_by_shard.items())
        if kind in stats.file_versions
    }
    while True:  # Repeats if another job creates the same record first.
        recorded_versions, last_index = output.read_recorded_versions()
        changed_versions = {
            path: version for path, version in current_versions.items() if recorded_versions.get(path) != version
        }
        if not changed_versions:
            return ()
        record = {
            "format_version": RUN_RECORD_VERSION,
            "finished_at": datetime.now(UTC).isoformat(timespec="microseconds"),
            "added": [path for path in changed_versions if path not in recorded_versions],
            "rewritten": [path for path in changed_versions if path in recorded_versions],
            "versions": changed_versions,
        }
        if output.get_file("changes", last_index + 1).create(json.dumps(record, indent=1).encode()):
            return changed_versions.keys()


def _remove_abandoned_files(output: OutputDirectory) -> None:
    """Remove the hidden staged files that killed writers left on a local disk."""
    if not output.root.is_local:
        return
    for kind in FILE_SUFFIXES:
        for name, details in (output.root / kind).list_files().items():
            is_staged = name.startswith(".") and name.endswith(STAGED_SUFFIX)
            if is_staged and time.time() - details["mtime"] > _MAX_STAGED_FILE_AGE_SECONDS:
                (output.root / kind / name).remove()
