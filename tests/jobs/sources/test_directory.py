"""Image files below a directory: patterns, special names, and what a listing skips."""

import errno
import json
import os
from datetime import datetime

import duckdb
import pytest
from PIL import ExifTags, Image

from benchmarks.stub_detector import RUN, make_tiny_image
from devit import UserError
from tests.jobs.label.collection import read_table, read_verified_rows, write_collection
from tests.jobs.sources.listing import list_collection, write_tree
from tests.tools import S3_SECRET, encode_test_image, write_files

IMAGE = make_tiny_image(1)
IMAGE_PATHS = ["2023/a.png", "2024-01/a.png", "2024-01/b.jpg", "2024-02/deep/a.png", "[1]/a.png", "top.png"]


@pytest.mark.parametrize(
    ("pattern", "paths"),
    [
        ("*.png", ["top.png"]),
        ("2024-*", IMAGE_PATHS[1:4]),
        ("**/a.png", [IMAGE_PATHS[0], IMAGE_PATHS[1], IMAGE_PATHS[3], IMAGE_PATHS[4]]),
        ("2024-01/?.jpg", ["b.jpg"]),
        ("[1]", ["a.png"]),
        ("[1]/*.png", ["a.png"]),
    ],
)
def test_pattern_selects_files_and_existing_names_are_literal(label, tmp_path, root, pattern, paths):
    for name in IMAGE_PATHS:
        (root / name).write(make_tiny_image(1))
    label((root / pattern).url, tmp_path / "out")
    assert list(read_verified_rows(tmp_path / "out").index) == paths


def test_pattern_without_matches_raises_and_writes_nothing(label, tmp_path):
    with pytest.raises(UserError, match=r"\*\.jpg: matches nothing"):
        label(write_collection(tmp_path / "in", 1) / "*.jpg", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_output_directory_is_excluded_from_the_listing(label, tmp_path):
    label(write_collection(tmp_path, 2), tmp_path / "out")
    write_files(tmp_path / "out", {"export/a.png": make_tiny_image(5)})
    assert label(tmp_path, tmp_path / "out").images == 2


def test_special_characters_in_s3_keys_are_preserved(label, s3):
    keys = sorted(["a b#1?.png", "100%25 [1]*.png", "кот/猫.PNG", "a::b.png", "x?key=1.png", "<script>=1+1.png"])
    s3.pipe({f"{s3.bucket}/in/{key}": make_tiny_image(1) for key in [*keys, "._a.png", "Thumbs.db"]}, batch_size=1)
    label(f"s3://{s3.bucket}/in", f"s3://{s3.bucket}/out")
    s3.pipe_file(f"{s3.bucket}/in/a::b.png", make_tiny_image(2))
    assert label(f"s3://{s3.bucket}/in", f"s3://{s3.bucket}/out").labelled == 1
    rows = read_table(f"{s3.bucket}/out", filesystem=s3)
    assert list(rows.path) == keys and list(rows.uri) == [f"s3://{s3.bucket}/in/{key}" for key in keys]
    assert rows.error.isna().all() and rows.width.sum() == 13
    assert not any(
        S3_SECRET.encode() in data for data in s3.cat(f"{s3.bucket}/out", recursive=True, on_error="omit").values()
    )


def test_public_bucket_at_another_endpoint_needs_no_credentials(label, s3, s3_endpoint, tmp_path, monkeypatch):
    s3.pipe_file(f"{s3.bucket}/a.png", make_tiny_image(1))
    resources = [f"arn:aws:s3:::{s3.bucket}", f"arn:aws:s3:::{s3.bucket}/*"]
    statement = {
        "Effect": "Allow",
        "Principal": {"AWS": ["*"]},
        "Action": ["s3:GetObject", "s3:ListBucket"],
        "Resource": resources,
    }
    s3.call_s3(
        "put_bucket_policy", Bucket=s3.bucket, Policy=json.dumps({"Version": "2012-10-17", "Statement": [statement]})
    )
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"{s3_endpoint}/wrong")
    options = {"source_endpoint": s3_endpoint, "source_region": "us-east-1", "source_anonymous": True}
    assert label(f"s3://{s3.bucket}", tmp_path / "out", **options).detections == 1


def test_exif_capture_time_is_stored_in_the_rows(label, tmp_path):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2021:03:04 05:06:07"
    photo = encode_test_image(Image.new("RGB", (8, 8)), "JPEG", exif=exif)
    label(write_files(write_collection(tmp_path / "in", 1), {"a.jpg": photo}), tmp_path / "out")
    rows = duckdb.sql(f"SELECT captured_at FROM '{tmp_path}/out/images/*.parquet' ORDER BY path").fetchall()
    assert rows == [(None,), (datetime(2021, 3, 4, 5, 6, 7),)]


def test_skipped_files_are_counted_by_kind(root):
    other_files = ["a.xml", "b/c.XML", "a.zip", "a.tar", "README", "a.001", ".DS_Store", ".git/a/b.png", ".git/c"]
    system_files = ["b/@eaDir/c.png/thumb.png", "b/@eaDir/d.png", "@Recycle/old.png"]
    write_tree(root, dict.fromkeys(["a.png", "b/z.png", *other_files, *system_files], IMAGE))
    rows, skipped = list_collection(root)
    assert list(rows) == ["a.png", "b/z.png"]
    assert skipped == {
        ".xml files": 2,
        ".zip files": 1,
        ".tar files": 1,
        "files with no extension": 2,
        "hidden files": 1,
        "hidden directories": 1,
        "system directories": 2,
    }
    assert list_collection(root / "*.png")[1] == {}


@pytest.mark.parametrize("max_lookahead", [1, 5000])
def test_devit_output_directories_are_skipped(root, monkeypatch, max_lookahead):
    monkeypatch.setattr("jobs.sources.output_filter._MAX_LOOKAHEAD", max_lookahead)
    coco_export = b'{"info": {"description": "Model-labelled by devit"'
    outputs = {
        "export/JPEGImages/a.png": IMAGE,
        "export/devit-export.json": b"{}",
        "deep/review/images/a.png": IMAGE,
        "deep/review/devit-review.json": b"{}",
        "run/a/a.png": IMAGE,
        "run/run.json": RUN.serialize(),
        "old-yolo/images/train/a.png": IMAGE,
        "old-yolo/index.csv": '\ufeff"name","subset","image_id","path","uri"\r\n'.encode(),
        "old-coco/images/a.png": IMAGE,
        "old-coco/annotations.json": coco_export,
    }
    other_files = {"experiment/run.json": b"{}", "experiment/index.csv": b"name", "site/annotations.json": coco_export}
    originals = ["a.png", "deep/z.png", "experiment/images/a.png", "export-2/a.png", "site/images/b.png"]
    write_tree(root, outputs | other_files | dict.fromkeys(originals, IMAGE))
    rows, skipped = list_collection(root)
    assert list(rows) == originals
    assert skipped["devit output directories"] == 5
    assert list(list_collection(root / "export")[0]) == ["JPEGImages/a.png"]


def test_unreadable_directories_are_counted_and_prevent_pruning(tmp_path, monkeypatch, caplog):
    paths = ["a.png", "lost+found/a.png", ".Trash-1000/a.png", "locked/a.png"]
    images = write_files(tmp_path / "in", dict.fromkeys(paths, IMAGE))
    scandir = os.scandir

    def deny_subdirectories(path):  # Permissions do not apply to root.
        if str(path).startswith(f"{images}/"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_subdirectories)
    rows, skipped = list_collection(images)
    assert list(rows) == ["a.png"]
    assert skipped == {"system directories": 1, "hidden directories": 1, "unreadable directories": 1}
    assert "locked: permission denied" in caplog.text
    with pytest.raises(UserError, match="--prune would drop the rows of unreadable directories"):
        list_collection(images, prune=True)


def test_name_that_is_not_utf8_is_counted(tmp_path, caplog):
    rows, skipped = list_collection(write_files(tmp_path / "in", {"z.png": IMAGE, os.fsdecode(b"caf\xe9.png"): IMAGE}))
    assert list(rows) == ["z.png"]
    assert skipped == {"files whose name is not UTF-8": 1}
    assert "caf\\xe9.png" in caplog.text


def test_link_loop_and_a_fifo_become_error_rows(label, tmp_path):
    images = write_collection(tmp_path / "in", 1)
    (images / "loop.png").symlink_to("loop.png")
    os.mkfifo(tmp_path / "fifo")
    (images / "fifo.png").symlink_to(tmp_path / "fifo")
    label(images, tmp_path / "out")
    errors = read_verified_rows(tmp_path / "out").error.dropna().to_dict()
    assert errors == {"fifo.png": "not a regular file", "loop.png": os.strerror(errno.ELOOP)}
