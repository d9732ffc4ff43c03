"""The layout of an output directory, and the atomic write that commits a shard.

run.json        the bank, model and settings that produced the labels
manifest/       append-only parts that give each image an id and a shard; a later entry supersedes an earlier one
images/         one row per image, with all its candidates; writing a shard's file commits the shard
corrections/    append-only human boxes, one file per shard
detections/     the accepted detections, derived from images/ and corrections/
coco/           the same, as COCO documents
tallies/        each shard's statistics, derived from images/
backlog.json    the tasks of the latest run
changes/        the files that each run added or rewrote
_SUCCESS        exists while no work is left
"""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.parquet as pq

from devit_model.errors import UserError
from jobs.output.correction_files import CORRECTIONS_SCHEMA, parse_corrections
from jobs.output.labels import INPUT_COLUMNS, compute_labels
from jobs.output.rerun import merge_runs, shorten_fingerprint
from jobs.output.run import BankChangePolicy, RunRecord, parse_run
from jobs.output.shard_metadata import ShardMetadata
from jobs.output.tables import BANK_COLUMN, SOURCE_COLUMN, get_revision, make_shard_schema, read_parquet, to_parquet
from prototypes.storage import PathNotFoundError, StoragePath, Url, get_file_version

logger = logging.getLogger("devit")

RESULT_KINDS = ("images", "detections", "coco")  # The subdirectories that users read.
VERSIONED_KINDS = (*RESULT_KINDS, "corrections")  # Those whose versions `tallies/` and `changes/` record.
FILE_SUFFIXES = {
    "manifest": ".parquet",
    "images": ".parquet",
    "corrections": ".parquet",
    "detections": ".parquet",
    "coco": ".json",
    "tallies": ".json",
    "changes": ".json",
}
_DERIVED_KINDS = ("detections", "coco", "tallies")
_RUN_FILE_NAME = "run.json"
_LOSS_MARKER_SUFFIX = ".lost"


@dataclass(frozen=True)
class OutputDirectory:
    """An output directory of `label`, at `root`, with the content of its `run.json` as `run`."""

    root: StoragePath
    run: RunRecord
    request: tuple[RunRecord, BankChangePolicy] | None = None  # The arguments of `claim`.

    @classmethod
    def open(cls, url: Url | StoragePath) -> OutputDirectory:
        """Open an output for reading. Its run may be unfinished.

        Args:
            url: The output directory.

        Returns:
            The output, with the run that `run.json` holds.

        Raises:
            UserError: `url` is not an output directory, or a shard or its corrections have been deleted.
        """
        root = StoragePath.from_url(url)
        root.get_details()
        if not (root / _RUN_FILE_NAME).exists():
            raise UserError(f"{root}: holds no run.json, so it is not the output of `devit label`")
        output = cls(root, _read_run(root))
        recorded_versions, _ = output.read_recorded_versions()
        output._check_no_shard_is_missing(recorded_versions)
        output._check_no_corrections_are_missing(recorded_versions)
        return output

    @classmethod
    def claim(
        cls, root: StoragePath, run: RunRecord, on_bank_change: BankChangePolicy = "error", dry_run: bool = False
    ) -> OutputDirectory:
        """Start a run in an empty directory, or join the compatible run that the directory holds.

        Args:
            root: The output directory.
            run: The run that is about to start.
            on_bank_change: What happens to the rows of another bank.
            dry_run: Write nothing.

        Returns:
            The output, with the result of `merge_runs`. An existing `run.json` is not modified; see
            `save_per_run_settings`.

        Raises:
            UserError: `root` holds other files or an incompatible run, or its store ignores conditional writes.
        """
        run_file = root / _RUN_FILE_NAME
        if not run_file.exists():
            if root.exists():
                if not root.is_directory():
                    raise UserError(f"{root}: is a file; --out must be a directory")
                other_file = next((name for name, _ in root.walk() if not name.startswith(".")), None)
                if other_file and not run_file.exists():  # Another job may have started meanwhile.
                    raise UserError(
                        f"{root}: is not empty (it holds {other_file}) and has no run.json; choose a new --out"
                    )
            if dry_run:
                return cls(root, run)
            root.check_conditional_writes()
            run_file.create(run.with_changes().serialize())
        output = cls(root, merge_runs(_read_run(root), run, on_bank_change, root), (run, on_bank_change))
        output._check_no_corrections_are_missing(output.read_recorded_versions()[0])
        return output

    @property
    def success_marker(self) -> StoragePath:
        """The marker file of a finished run."""
        return self.root / "_SUCCESS"

    def reload(self) -> OutputDirectory:
        """Read `run.json` again."""
        return OutputDirectory(self.root, _read_run(self.root))

    def update_run(self, transform: Callable[[RunRecord], RunRecord]) -> None:
        """Atomically replace the stored run by `transform(stored_run)`, in the current format version."""
        run_file = self.root / _RUN_FILE_NAME

        def serialize_if_changed(content: bytes | None) -> bytes | None:
            new_content = transform(parse_run(content, run_file)).serialize()
            return None if new_content == content else new_content

        run_file.update(serialize_if_changed)

    def save_per_run_settings(self) -> None:
        """Store the bank, the columns and the per-run settings of the run that was passed to `claim`."""
        assert self.request
        requested_run, policy = self.request

        def merge_request(stored_run: RunRecord) -> RunRecord:
            run = merge_runs(stored_run, requested_run, policy, self.root)
            if run.settings.multi_label != stored_run.settings.multi_label:
                multi_label = run.settings.multi_label
                logger.warning(f"{self.root}: multi_label changes to {multi_label}; rewriting detections/ and coco/")
                self.success_marker.remove()
            if run.bank != stored_run.bank:
                logger.warning(
                    f"{self.root}: the bank changes from {shorten_fingerprint(stored_run.bank)} to "
                    f"{shorten_fingerprint(run.bank)}; the classes are {', '.join(run.thresholds)}"
                )
                self.success_marker.remove()
            return run

        self.update_run(merge_request)

    def with_thresholds(self, thresholds: Mapping[str, float]) -> OutputDirectory:
        """Make a reader of this output that accepts candidates by `thresholds`, by class name. Nothing is written."""
        return replace(self, run=self.run.with_thresholds(thresholds))

    def get_file(self, kind: str, index: int) -> StoragePath:
        """Get the path of the file `index` in the subdirectory `kind`."""
        return self.root / kind / f"{index:06d}{FILE_SUFFIXES[kind]}"

    def list_file_versions(self, kind: str) -> dict[int, str]:
        """Map the index of each file in the subdirectory `kind` to its version string."""
        versions = {}
        for name, details in (self.root / kind).list_files().items():
            stem = name.removesuffix(FILE_SUFFIXES[kind])
            if stem.isdecimal():
                versions[int(stem)] = get_file_version(details)
        return versions

    def list_file_indices(self, kind: str) -> set[int]:
        """List the indices of the files in the subdirectory `kind`."""
        return set(self.list_file_versions(kind))

    def read_shards(self, columns: Sequence[str] | None = None, model_only: bool = False) -> Iterator[pa.Table]:
        """Call `read_shard` with `columns` and `model_only` for each committed shard, one at a time."""
        shard_indices = sorted(self.list_file_indices("images"))
        corrected_indices = self.list_file_indices("corrections")
        return (self._read_shard(index, columns, model_only, index in corrected_indices) for index in shard_indices)

    def read_shard(self, shard_index: int, columns: Sequence[str] | None = None, model_only: bool = False) -> pa.Table:
        """Read a shard's images with their effective labels.

        Args:
            shard_index: A committed shard.
            columns: The columns of `images/` to read. None means all.
            model_only: Keep the model's candidates on corrected images too. `label_source` still marks those images.

        Returns:
            `columns`, and always `bank_fingerprint`, `label_source` ("human" if a correction is in effect, else
            "model"), `correction_revision` (0 if the image was never corrected) and `shard`. Each candidate has the
            output's class name and the field `accepted`. The candidates of a corrected image are its human boxes.

        Raises:
            UserError: A file is damaged, or the output's bank or classes have changed since `run` was read.
        """
        return self._read_shard(shard_index, columns, model_only, may_have_corrections=True)

    def read_corrections(self, shard_index: int) -> pa.Table:
        """Read all revisions of the corrections of the shard `shard_index`, as a table of `CORRECTIONS_SCHEMA`."""
        file = self.get_file("corrections", shard_index)
        try:
            return parse_corrections(file.read(), file)
        except PathNotFoundError:
            return parse_corrections(None, file)

    def commit(self, shard_index: int, images: pa.Table, metadata: ShardMetadata) -> None:
        """Write a shard, unless another attempt has committed the same or a later revision.

        Args:
            shard_index: The shard.
            images: Its rows.
            metadata: Its revision, runtimes and unread images.
        """
        data = to_parquet(metadata.attach_to(images))

        def select_if_newer(content: bytes | None) -> bytes | None:
            if content and get_revision(pq.read_schema(pa.BufferReader(content))) >= metadata.revision:
                return None
            return data

        self.get_file("images", shard_index).update(select_if_newer)

    def read_recorded_versions(self) -> tuple[dict[str, str], int]:
        """Merge the records in `changes/`.

        Returns:
            The last recorded version of each file, by relative path, and the index of the last record (0 if none).

        Raises:
            UserError: A record is damaged.
        """
        record_indices = sorted(self.list_file_indices("changes"))
        versions: dict[str, str] = {}
        for index in record_indices:
            file = self.get_file("changes", index)
            try:
                versions |= json.loads(file.read())["versions"]
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(f"{file}: damaged; delete it and run `devit label` again") from error
        return versions, max(record_indices, default=0)

    def _read_shard(
        self, shard_index: int, columns: Sequence[str] | None, model_only: bool, may_have_corrections: bool
    ) -> pa.Table:
        stored_columns = None if columns is None else list(dict.fromkeys([*columns, *INPUT_COLUMNS]))
        images = read_parquet(self.get_file("images", shard_index), stored_columns)
        corrections = self.read_corrections(shard_index) if may_have_corrections else CORRECTIONS_SCHEMA.empty_table()
        images = compute_labels(images, corrections, self.run, model_only)
        images = images.append_column("shard", pa.repeat(pa.scalar(shard_index, pa.int32()), len(images)))
        for field in make_shard_schema(self.run.settings.masks, ()):  # Earlier format versions have fewer columns.
            if field.name not in images.column_names:
                images = images.append_column(field, pa.nulls(len(images), field.type))
        if columns is None:
            return images
        names = dict.fromkeys([*columns, BANK_COLUMN, SOURCE_COLUMN, "correction_revision", "shard"])
        return images.select([name for name in names if name in images.column_names])

    def _check_no_shard_is_missing(self, recorded_versions: Mapping[str, str]) -> None:
        # All evidence of a shard is written after its commit, so `images/` is listed last: a running job cannot make
        # a shard appear to be missing.
        is_finished = self.success_marker.exists()
        expected_paths = {name for name in recorded_versions if name.startswith("images/")}
        expected_indices = set().union(*map(self.list_file_indices, _DERIVED_KINDS))
        committed_indices = self.list_file_indices("images")
        if is_finished and self.success_marker.exists():  # A finished run has no gap in its shard indices.
            expected_indices.update(range(max(committed_indices, default=0)))
        expected_paths |= set(map(self._get_shard_path, expected_indices))
        if missing_paths := sorted(expected_paths - set(map(self._get_shard_path, committed_indices))):
            total = f" (one of {len(missing_paths):,} missing shards)" if len(missing_paths) > 1 else ""
            raise UserError(
                f"{self.root / missing_paths[0]}: is missing{total}; restore it, or run `devit label` again to "
                "relabel its images"
            )

    def _check_no_corrections_are_missing(self, recorded_versions: Mapping[str, str]) -> None:
        names = {path.removeprefix("corrections/") for path in recorded_versions if path.startswith("corrections/")}
        directory = self.root / "corrections"
        stored_names = {name.removesuffix(_LOSS_MARKER_SUFFIX) for name in directory.list_files()} if names else set()
        if missing_names := sorted(names - stored_names):
            file = directory / missing_names[0]
            raise UserError(
                f"{file}: is missing, and corrections cannot be rebuilt; restore it, or create the empty file "
                f"{file.name}{_LOSS_MARKER_SUFFIX} beside it to continue without them"
            )

    def _get_shard_path(self, shard_index: int) -> str:
        return f"images/{self.get_file('images', shard_index).name}"


def _read_run(root: StoragePath) -> RunRecord:
    run_file = root / _RUN_FILE_NAME
    return parse_run(run_file.read(), run_file)
