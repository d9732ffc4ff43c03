"""Report what a label job would do, without writing to its output."""

from contextlib import closing
from dataclasses import dataclass

from jobs.label.driver import add_source_columns
from jobs.label.executors.ray_pool import RayExecutor
from jobs.label.planning.preview import preview_plan
from jobs.label.settings import JobSettings
from jobs.label.summary import format_skipped_counts
from jobs.output.run import RunRecord
from jobs.runtime.resources import PoolRequest
from jobs.sources import ImageSource
from prototypes.storage import StoragePath


@dataclass(frozen=True)
class LabelPreview:
    """The result of `preview_label`. `devit label --dry-run --json` prints these fields.

    Attributes:
        listed: Images in the collection.
        new: Images without a row, which the run would label.
        changed: Images with a row that it would read again, and label if their content or the bank has changed.
        unchanged: Images whose rows are up to date.
        left: Images that a sample (`limit`) would leave out.
        missing: Rows that it would keep although their image is no longer listed.
        pruned: Rows that it would delete.
        pruned_paths: The first ten of those.
        skipped: Number of files in the collection that are not labeled, by kind.
    """

    listed: int
    new: int
    changed: int
    unchanged: int
    left: int
    missing: int
    pruned: int
    pruned_paths: list[str]
    skipped: dict[str, int]

    def __str__(self) -> str:
        lines = [
            f"Of {self.listed:,} listed images, {self.new:,} would be labeled, {self.changed:,} would be read again "
            f"and relabeled if needed, and {self.unchanged:,} are up to date."
        ]
        if self.left:
            lines.append(f"--limit would leave out {self.left:,}.")
        if self.missing:
            lines.append(f"{self.missing:,} images are missing from the collection; --prune would delete their rows.")
        if self.pruned:
            lines.append(f"{self.pruned:,} rows would be pruned, including:")
            lines += [f"  {path}" for path in self.pruned_paths]
        if self.skipped:
            lines.append(format_skipped_counts(self.skipped))
        return "\n".join([*lines, "Nothing was written."])


def preview_label_job(
    source: ImageSource, output_directory: StoragePath, run: RunRecord, settings: JobSettings
) -> LabelPreview:
    """Plan what `run_label_job` would do with the same `source`, `output_directory`, `run` and `settings`.

    Raises:
        UserError: The job would be refused before it labels an image.
    """
    pool_request = PoolRequest.from_options(run.settings.device, settings.workers, settings.gpus)
    with closing(RayExecutor(pool_request)) as executor:
        plan = preview_plan(output_directory, add_source_columns(run, source), source, settings, executor.connect)
    return LabelPreview(
        listed=plan.listed_count,
        new=plan.new_count,
        changed=plan.changed_count,
        unchanged=max(0, plan.listed_count - plan.new_count - plan.changed_count - plan.unplanned_count),
        left=plan.unplanned_count,
        missing=plan.unlisted_count,
        pruned=plan.pruned_count,
        pruned_paths=plan.pruned_paths,
        skipped=dict(source.skipped.most_common()),
    )
