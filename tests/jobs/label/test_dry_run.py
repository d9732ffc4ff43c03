"""`label --dry-run` predicts the run, and writes nothing."""

import pytest

from benchmarks.stub_detector import RUN, make_tiny_image
from devit_model.errors import UserError
from jobs.label.dry_run import preview_label_job
from jobs.label.settings import JobSettings
from jobs.sources import SourceSettings, open_image_source
from prototypes.storage import StoragePath
from tests.jobs.label.collection import write_collection
from tests.tools import write_files


def preview_job(images, out, run=RUN, **settings):
    output_directory = StoragePath.from_url(out)
    source = open_image_source(StoragePath.from_url(images), SourceSettings(), output_directory)
    return preview_label_job(source, output_directory, run, JobSettings(**settings))


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_preview_of_a_first_run_creates_no_output(tmp_path):
    images = write_files(write_collection(tmp_path / "in", 5), {"notes.txt": b"text"})
    preview = preview_job(images, tmp_path / "out", limit=2)
    assert (preview.listed, preview.new, preview.left, preview.unchanged) == (5, 2, 3, 0)
    assert sum(preview.skipped.values()) == 1
    assert not (tmp_path / "out").exists()


def test_preview_of_a_rerun_agrees_with_the_rerun_and_changes_no_file(label, tmp_path):
    images = write_collection(tmp_path / "in", 6)
    output_directory = tmp_path / "out"
    label(images, output_directory, shard_size=6)
    (images / "000.png").unlink()
    write_files(images, {"001.png": make_tiny_image(90), "a.png": make_tiny_image(91), "b.png": make_tiny_image(92)})
    files = read_all_files(output_directory)

    assert preview_job(images, output_directory).missing == 1
    preview = preview_job(images, output_directory, prune=True)
    with pytest.raises(UserError, match="bank"):
        preview_job(images, output_directory, RUN.model_copy(update={"bank": "other"}))
    assert read_all_files(output_directory) == files

    assert (preview.new, preview.changed, preview.unchanged, preview.pruned_paths) == (2, 1, 4, ["000.png"])
    assert "1 rows would be pruned, including:\n  000.png" in str(preview)
    summary = label(images, output_directory, prune=True)
    assert (summary.labelled, summary.pruned) == (preview.new + preview.changed, preview.pruned)
