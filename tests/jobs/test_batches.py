"""`DetectBatch` in a user's own Ray Data pipeline."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray.data

import devit
from benchmarks.archives import make_image_table, make_parquet
from jobs.demo import read_sample_image
from tests.tools import open_sample_image, write_files


def test_pipeline_gets_the_same_detections_and_an_error_row_for_a_bad_image(bank, detector, cluster, tmp_path):
    table = make_image_table({"coins.png": read_sample_image("coins.png"), "bad.png": b"<html>"}, label=[1, 2])
    write_files(tmp_path / "in", {"site=north/0.parquet": make_parquet(table)})
    dataset = ray.data.read_parquet(str(tmp_path / "in")).map_batches(
        devit.DetectBatch, fn_constructor_args=[bank], batch_size=8, compute=ray.data.ActorPoolStrategy(size=1)
    )
    dataset.write_parquet(tmp_path / "out")

    error_row, valid_row = pd.read_parquet(tmp_path / "out").sort_values("path").to_dict("records")
    expected = detector.detect(np.asarray(open_sample_image("coins.png")))
    assert "not an image" in error_row["error"]
    assert [valid_row[name] for name in ("width", "path", "label", "site")] == [384, "coins.png", 1, "north"]
    np.testing.assert_allclose(valid_row["detections"][0]["box"], expected.boxes[0], atol=1)
    assert abs(len(valid_row["detections"]) - len(expected)) <= 1


def test_batch_of_only_undecodable_images_keeps_its_other_columns(detector):
    batch_step = devit.DetectBatch(detector.bank, column="photo", _backbones=detector._engine.backbones)
    rows = batch_step({"photo": np.array([None, b"<html>"], object), "position": np.eye(2)}).to_pylist()
    assert [row["error"] for row in rows] == ["the file is empty", "not an image in a known format"]
    assert [row["position"] for row in rows] == [[1, 0], [0, 1]]


@pytest.mark.parametrize("image_column", ["bytes", "jpg"])
def test_arrow_batch_keeps_the_types_and_the_values_of_its_other_columns(detector, image_column):
    batch_step = devit.DetectBatch(detector.bank, _backbones=detector._engine.backbones)
    widths = pa.array([None, 7], pa.uint8())
    table = batch_step(pa.table({image_column: [None, b"<html>"], "width": widths}))
    assert table.column_names == ["input_width", "width", "height", "detections", "error"]
    assert table["input_width"].combine_chunks().equals(widths)
    assert table["error"].to_pylist() == ["the file is empty", "not an image in a known format"]
    with pytest.raises(devit.UserError, match="no column bytes or image, only width"):
        batch_step({"width": np.zeros(2)})
