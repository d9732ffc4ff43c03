"""The configuration file and the loader in docs/operations.md."""

import re
import sys

import duckdb

from benchmarks.stub_detector import make_tiny_image
from tests.jobs.label.collection import read_table, write_collection
from tests.jobs.test_configuration import parse_options
from tests.tools import ROOT, write_files


def read_code_block(language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / "docs/operations.md").read_text(), re.S)[1]


def test_documented_file_supplies_all_that_label_needs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = parse_options("label", config=read_code_block("toml"))
    assert (options["images"], options["max_error_rate"], options["as_json"]) == ("s3://my-bucket/photos", 0.01, True)


def test_warehouse_follows_added_replaced_and_pruned_images(label, tmp_path, monkeypatch):
    images = write_collection(tmp_path / "in", 4)
    database_path = str(tmp_path / "warehouse.duckdb")
    monkeypatch.setattr(sys, "argv", ["load.py", str(tmp_path / "out"), database_path])
    label(images, tmp_path / "out", shard_size=2)
    exec(read_code_block("python"), {})
    (images / "000.png").unlink()
    write_files(images, {"003.png": make_tiny_image(30), "004.png": make_tiny_image(40)})
    label(images, tmp_path / "out", prune=True)
    for _ in range(2):
        exec(read_code_block("python"), {})
    rows = duckdb.connect(database_path).execute("SELECT image_id, x1 FROM detections ORDER BY ALL").fetchall()
    assert [width for _, width in rows] == [2, 3, 31, 41]
    assert [image_id for image_id, _ in rows] == list(read_table(tmp_path / "out", "detections").image_id)
