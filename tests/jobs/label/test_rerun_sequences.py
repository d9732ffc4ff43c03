"""Random sequences of changes to a collection, its labels and its bank, crashes and reruns, with invariants."""

import hashlib
import itertools
import os
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from benchmarks.stub_detector import make_tiny_image
from devit_model.errors import UserError
from jobs.corrections.job import correct
from jobs.output.directory import OutputDirectory
from jobs.output.remap import remap
from jobs.output.status import get_status
from jobs.sources import ImageSource
from prototypes.storage import StoragePath
from tests.jobs.written_runs import use_stub_bank, write_annotations

pytestmark = pytest.mark.slow

# "mounted" is a mount point, which is empty when unmounted. "linked" holds links to a disk, which then dangle.
DIRECTORIES = st.sampled_from(["local", "mounted", "linked"])
INDICES = st.integers(0, 11)
WRITE_COUNTS = st.none() | st.integers(0, 8)  # The writes before a crash. None: the command completes.
EXPECTED_REFUSALS = ("holds no images", "can be read", "images failed", "--force")


def compute_hash(file):
    """Return the SHA-256 of `file`, or None if it does not exist."""
    return hashlib.sha256(Path(file).read_bytes()).hexdigest() if Path(file).exists() else None


def read_rows(directory):
    return [row for file in sorted(directory.glob("*.parquet")) for row in pq.read_table(file).to_pylist()]


class FaultInjector:
    """Injects read failures, and crashes the job before one of its writes."""

    def __init__(self, monkeypatch):
        self.unreadable_paths = set()
        self.writes_until_crash = None
        read = ImageSource.read_image

        def read_or_fail(source, entry):
            if entry["path"] in self.unreadable_paths:
                raise UserError("permission denied")
            return read(source, entry)

        monkeypatch.setattr(ImageSource, "read_image", read_or_fail)
        for name in ("write", "create", "remove"):
            monkeypatch.setattr(StoragePath, name, self._wrap_write(getattr(StoragePath, name)))

    @contextmanager
    def crash_after(self, write_count):
        """End the enclosed command before the write that follows `write_count` others. None lets it complete."""
        self.writes_until_crash = write_count
        try:
            with suppress(KeyboardInterrupt):
                yield
        finally:
            self.writes_until_crash = None

    def _wrap_write(self, write):
        def write_or_crash(*arguments):
            if self.writes_until_crash is not None:
                self.writes_until_crash -= 1
                if self.writes_until_crash < 0:
                    raise KeyboardInterrupt
            return write(*arguments)

        return write_or_crash


class CollectionMachine(RuleBasedStateMachine):
    """A collection and its output. Hypothesis calls the rules in random order."""

    def __init__(self, label, faults, root):
        super().__init__()
        self.label_with_stub = label
        self.fingerprint = "first"
        self.on_bank_change = "error"
        self.human_boxes = {}  # The label and the `y1` of each correction, by image id and content hash.
        self.faults = faults
        self.faults.unreadable_paths = set()
        self.root = root
        self.images = root / "images"
        self.output_directory = root / "out"
        self.numbers = itertools.count()
        self.is_mounted = True
        self.ok_ids = set()
        self.prunable_ids = set()
        for directory in (self.images / "local", self.images / "mounted", self.images / "linked", root / "disk"):
            directory.mkdir(parents=True)
        for directory in ["local", "mounted", "linked"] * 2:
            self.add_image(directory)
        self.rerun_job(prune=False, force=False)
        self.correct_image(index=0, class_index=0, write_count=None)

    def label(self, images, output_directory, **options):
        with use_stub_bank(self.fingerprint, cat=0.5, dog=0.5):
            return self.label_with_stub(images, output_directory, on_bank_change=self.on_bank_change, **options)

    def list_class_names(self):
        return list(OutputDirectory.open(self.output_directory).run.thresholds)

    def read_human_boxes(self):
        """Read the human box of each corrected image as an export would, in the form of `human_boxes`."""
        rows = (row for shard in OutputDirectory.open(self.output_directory).read_shards() for row in shard.to_pylist())
        return {
            (row["image_id"], row["sha256"]): (box["label"], box["box"][3])
            for row in rows
            for box in row["candidates"]
            if row["label_source"] == "human"
        }

    def select_expected_boxes(self):
        """Select the `human_boxes` of the content that the rows have now."""
        keys = {(row["image_id"], row["sha256"]) for row in read_rows(self.output_directory / "images")}
        boxes_by_hash = {sha256: box for (_, sha256), box in self.human_boxes.items()}
        for key in self.read_human_boxes().keys() - self.human_boxes.keys():  # Inherited under a new image id.
            self.human_boxes[key] = boxes_by_hash[key[1]]
        return {key: box for key, box in self.human_boxes.items() if key in keys}

    def list_paths(self):
        return sorted(f"{file.parent.name}/{file.name}" for file in self.images.glob("*/*"))

    def select_path(self, index):
        paths = [path for path in self.list_paths() if (self.images / path).exists()]
        return paths[index % len(paths)] if paths else None

    def write_image(self, file):
        number = next(self.numbers)
        file.write_bytes(make_tiny_image(number))
        os.utime(file, (number, number))  # The clock is too coarse to give each write its own time.

    @rule(directory=DIRECTORIES)
    def add_image(self, directory):
        directory = directory if self.is_mounted else "local"
        file = self.images / directory / f"{next(self.numbers)}.png"
        if directory == "linked":
            file.symlink_to(self.root / "disk" / file.name)
        self.write_image(file)

    @rule(index=INDICES)
    def replace_image(self, index):
        if path := self.select_path(index):
            self.write_image(self.images / path)

    @rule(index=INDICES)
    def delete_image(self, index):
        if path := self.select_path(index):
            (self.images / path).unlink()

    @rule(index=INDICES)
    def move_image(self, index):
        if path := self.select_path(index):
            (self.images / path).rename(self.images / f"local/{next(self.numbers)}.png")

    @rule()
    def move_collection(self):
        self.images = self.images.rename(self.root / f"images-{next(self.numbers)}")

    @precondition(lambda self: self.is_mounted)
    @rule()
    def unmount_disks(self):
        (self.root / "disk").rename(self.root / "unmounted-disk")
        (self.images / "mounted").rename(self.root / "unmounted")
        (self.images / "mounted").mkdir()
        self.is_mounted = False

    @precondition(lambda self: not self.is_mounted)
    @rule()
    def mount_disks(self):
        (self.root / "unmounted-disk").rename(self.root / "disk")
        (self.root / "unmounted").replace(self.images / "mounted")
        self.is_mounted = True

    @rule(index=INDICES, is_replaced=st.booleans())
    def toggle_unreadable(self, index, is_replaced):
        if path := self.select_path(index):
            self.faults.unreadable_paths ^= {path}
            if is_replaced:
                self.write_image(self.images / path)

    @rule(write_count=st.integers(0, 14), prune=st.booleans())
    def crash_during_rerun(self, write_count, prune):
        with self.faults.crash_after(write_count):
            self.rerun_job(prune, force=False)

    @rule(
        fingerprint=st.sampled_from(["first", "second", "third"]),
        policy=st.sampled_from(["keep", "relabel"]),
        write_count=WRITE_COUNTS,
    )
    def change_bank(self, fingerprint, policy, write_count):
        self.fingerprint = fingerprint
        self.on_bank_change = policy
        with self.faults.crash_after(write_count):
            self.rerun_job(prune=False, force=False)

    @rule(index=INDICES, class_index=INDICES, write_count=WRITE_COUNTS)
    def correct_image(self, index, class_index, write_count):
        rows = [row for row in read_rows(self.output_directory / "images") if row["status"] == "ok"]
        if not rows:
            return
        row = rows[index % len(rows)]
        key = row["image_id"], row["sha256"]
        class_names = [*self.list_class_names(), f"added-{next(self.numbers)}"]
        label = class_names[class_index % len(class_names)]
        y1 = 3 + next(self.numbers) / 1024
        file = write_annotations(self.root / "annotations/a.json", {row["path"]: [(label, (0, 0, 1, y1))]})
        with self.faults.crash_after(write_count):
            correct(self.output_directory, file, confirm_unchanged=True)
            self.human_boxes[key] = label, y1
            self.check_detections()
        if self.read_human_boxes().get(key) == (label, y1):  # A crash may follow the commit.
            self.human_boxes[key] = label, y1

    @rule(class_index=INDICES, target_index=INDICES, write_count=WRITE_COUNTS)
    def rename_or_merge_class(self, class_index, target_index, write_count):
        class_names = self.list_class_names()
        name = class_names.pop(class_index % len(class_names))
        class_names.append(f"renamed-{next(self.numbers)}")
        new_name = class_names[target_index % len(class_names)]
        with self.faults.crash_after(write_count):
            remap(self.output_directory, {name: new_name})
        remap(self.output_directory, {name: new_name})
        for key, (label, y1) in self.human_boxes.items():
            self.human_boxes[key] = new_name if label == name else label, y1
        self.check_detections()

    @precondition(lambda self: len(self.list_class_names()) > 1)
    @rule(class_index=INDICES)
    def drop_and_restore_class(self, class_index):
        class_names = self.list_class_names()
        name = class_names[class_index % len(class_names)]
        remap(self.output_directory, drop=name)
        assert name not in {row["label"] for row in read_rows(self.output_directory / "detections")}
        remap(self.output_directory, undo=True)

    @rule()
    def rerun_with_defaults(self):
        self.rerun_job(prune=False, force=False)

    @rule(prune=st.booleans(), force=st.booleans())
    def rerun_job(self, prune, force):
        old_rows = read_rows(self.output_directory / "images")
        if prune:
            self.prunable_ids |= self.find_unlisted_ids(old_rows + read_rows(self.output_directory / "manifest"))
        try:
            summary = self.label(self.images, self.output_directory, shard_size=4, prune=prune, force=force)
        except UserError as error:
            assert any(cause in str(error) for cause in EXPECTED_REFUSALS), error
            return
        rows = read_rows(self.output_directory / "images")
        self.check_uris(rows, summary)
        self.check_counts(old_rows, rows, summary)
        self.check_detections()

    def check_detections(self):
        """After a command completes, `detections/` has exactly the corrections that are in effect."""
        rows = read_rows(self.output_directory / "detections")
        stored_boxes = {row["image_id"]: (row["label"], row["y1"]) for row in rows if row["source"] == "human"}
        assert stored_boxes == {image_id: box for (image_id, _), box in self.select_expected_boxes().items()}

    def find_unlisted_ids(self, rows):
        paths = self.list_paths()
        return {row["image_id"] for row in rows if row["path"] not in paths}

    def check_uris(self, rows, summary):
        """Every `uri` names the bytes that were labeled, or is reported as missing."""
        rows_by_path = {row["path"]: row for row in rows}
        for path in self.list_paths():
            file = self.images / path
            if file.exists() and path not in self.faults.unreadable_paths:
                row = rows_by_path[path]
                assert (row["status"], row["uri"], row["sha256"]) == ("ok", str(file), compute_hash(file))
                assert row["bank_fingerprint"] == self.fingerprint or self.on_bank_change == "keep"
        unlisted_ids = self.find_unlisted_ids(rows)
        stale_ids = {row["image_id"] for row in rows if row["sha256"] not in (None, compute_hash(row["uri"]))}
        assert summary.missing - summary.unreadable == len(unlisted_ids)
        assert summary.unreadable >= len(stale_ids - unlisted_ids)

    def check_counts(self, old_rows, rows, summary):
        """The summary's counts add up."""
        old_times = {row["image_id"]: row["labelled_at"] for row in old_rows}
        assert summary.images == len(rows) == len(self.list_paths()) + summary.missing - summary.unreadable
        assert summary.errors == sum(row["status"] == "error" for row in rows)
        assert summary.labelled == sum(row["labelled_at"] != old_times.get(row["image_id"]) for row in rows)
        assert (
            summary.detections
            == len(read_rows(self.output_directory / "detections"))
            == summary.images - summary.errors
        )
        run_status = get_status(self.output_directory)
        assert (run_status.finished, run_status.done + run_status.failed, run_status.left) == (True, len(rows), 0)

    @invariant()
    def check_no_correction_is_lost(self):
        assert self.read_human_boxes() == self.select_expected_boxes()

    @invariant()
    def check_no_row_is_lost_or_duplicated(self):
        rows = read_rows(self.output_directory / "images")
        ok_ids = {row["image_id"] for row in rows if row["status"] == "ok"}
        error_ids = {row["image_id"] for row in rows} - ok_ids
        assert self.ok_ids - ok_ids <= self.prunable_ids
        assert not self.ok_ids & error_ids
        self.ok_ids = ok_ids
        for column in ("image_id", "path", "uri"):
            assert len({row[column] for row in rows}) == len(rows), column

    def teardown(self):
        """Once every fault is removed, one rerun gives exactly the collection's images."""
        if not self.is_mounted:
            self.mount_disks()
        self.faults.unreadable_paths = set()
        self.add_image("local")
        self.label(self.images, self.output_directory, prune=True, force=True)
        expected = {path: compute_hash(self.images / path) for path in self.list_paths()}
        assert {row["path"]: row["sha256"] for row in read_rows(self.output_directory / "images")} == expected


def test_no_sequence_of_changes_and_crashes_loses_duplicates_or_misplaces_a_row_or_correction(
    label, tmp_path, monkeypatch
):
    faults = FaultInjector(monkeypatch)
    run_state_machine_as_test(
        lambda: CollectionMachine(label, faults, Path(tempfile.mkdtemp(dir=tmp_path))),
        settings=settings(
            max_examples=int(os.environ.get("DEVIT_SEQUENCE_COUNT", "5")),
            stateful_step_count=25,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
