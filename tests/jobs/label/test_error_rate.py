"""`--max-error-rate`."""

import pytest

from devit_model.errors import UserError
from jobs.output.status import get_status
from tests.jobs.label.collection import read_verified_rows, write_collection
from tests.tools import write_files


def test_rate_at_the_limit_passes(label, tmp_path):
    images = write_files(write_collection(tmp_path / "in", 9), {"bad.png": b"<html>"})
    assert label(images, tmp_path / "out", max_error_rate=0.1, shard_size=10).errors == 1
    assert (tmp_path / "out/_SUCCESS").exists()


def test_failed_run_fails_again_until_its_images_are_repaired(label, tmp_path):
    images = write_collection(tmp_path / "in", 40)
    output_directory = tmp_path / "out"
    options = {"max_error_rate": 0.2, "shard_size": 40}
    label(images, output_directory, **options)
    # The first 40 files are rewritten with equal content, so they get no new rows.
    write_files(write_collection(images, 44), {"040.png": b"<html>", "041.png": b"<html>"})
    for retry_errors in (False, False, True):
        with pytest.raises(UserError, match=r'2 of 4 .*most with "not an image.*--max-error-rate 0\.2'):
            label(images, output_directory, retry_errors=retry_errors, **options)
        assert not (output_directory / "_SUCCESS").exists()
        assert len(list(output_directory.glob("changes/*.json"))) == 1
        assert "--max-error-rate" in get_status(output_directory).stopped
    label(write_collection(images, 44), output_directory, **options)
    assert list(read_verified_rows(output_directory).status) == ["ok"] * 44


def test_errors_of_a_finished_run_do_not_count(label, tmp_path):
    images = write_files(write_collection(tmp_path / "in", 2), {"bad.png": b"<html>"})
    label(images, tmp_path / "out", shard_size=10)
    assert label(write_collection(images, 3), tmp_path / "out", max_error_rate=0).errors == 1


def test_job_stops_once_the_limit_cannot_be_met(label, tmp_path):
    images = write_files(write_collection(tmp_path / "in", 20), {f"00{number}.png": b"<html>" for number in range(3)})
    with pytest.raises(UserError, match="stopped because 3 of 5 images failed"):
        label(images, tmp_path / "out", max_error_rate=0.1, shard_size=5, keep_going=True)
    assert get_status(tmp_path / "out").left == 15
