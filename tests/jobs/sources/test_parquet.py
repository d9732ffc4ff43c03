"""Images in the cells of Parquet files."""

import random
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.archives import HUGGING_FACE_IMAGE_TYPE, make_image_table, make_parquet
from benchmarks.stub_detector import make_tiny_image
from devit import UserError
from tests.jobs.label.collection import read_verified_rows
from tests.jobs.sources.listing import list_collection, open_collection, read_collection
from tests.tools import write_files

IMAGE = make_tiny_image(7)
FILE_CELLS = pa.array([{"bytes": b"other", "path": None}], HUGGING_FACE_IMAGE_TYPE)


def write_table(directory, columns):
    return write_files(directory, {"a.parquet": make_parquet(pa.table(columns))}) / "a.parquet"


def test_columns_and_partition_directories_are_copied_to_the_rows(label, tmp_path):
    columns = {
        "camera": pa.array(["north"]).dictionary_encode(),
        "day": [date(2024, 5, 1)],
        "objects": [{"boxes": [[1.0, 2.0]]}],
        "width": [640],
        "mask": FILE_CELLS,
    }
    files = {
        "site=a%2Fb/year=2024/0.parquet": make_image_table({"cat.png": IMAGE}, **columns),
        "site=c/year=__HIVE_DEFAULT_PARTITION__/0.parquet": make_image_table({"cat.png": IMAGE}, lens=["wide"]),
        "_temporary/0.parquet": make_image_table({"cat.png": IMAGE}),
        "metadata.parquet": pa.table({"class": ["cat"]}),
        "site=d/empty.parquet": make_image_table({}),
    }
    images = write_files(tmp_path / "in", {path: make_parquet(table) for path, table in files.items()})
    label(images, tmp_path / "out")
    names = ["camera", "day", "objects", "manifest_width", "site", "year", "lens"]
    table = pq.read_table(tmp_path / "out/images").sort_by("path")
    assert table.column_names[-len(names) :] == names
    assert [list(row.values()) for row in table.select(names).to_pylist()] == [
        ["north", date(2024, 5, 1), {"boxes": [[1.0, 2.0]]}, 640, "a/b", "2024", None],
        [None, None, None, None, "c", None, "wide"],
    ]
    assert list_collection(images)[1] == {".parquet files": 1, "Parquet files without the image column": 1}
    assert label(images, tmp_path / "out").labelled == 0

    write_files(images, {"z.parquet": make_parquet(make_image_table({"cat.png": IMAGE}, day=["Monday"]))})
    with pytest.raises(UserError, match=r"z\.parquet: a column has another type"):
        label(images, tmp_path / "out")


@pytest.mark.parametrize(
    ("columns", "settings", "expected_name"),
    [
        ({"bytes": [IMAGE], "path": ["s3://bucket/day/a.png"]}, {}, "a.png"),  # Ray Data
        ({"path": ["dbfs:/a.png"], "content": pa.array([IMAGE], pa.large_binary())}, {}, "a.png"),  # Spark
        ({"url": ["https://example.com/a?size=2"], "md5": [b"1"], "jpg": [IMAGE]}, {}, "000000"),  # img2dataset
        ({"photo": [IMAGE], "label": [3]}, {}, "000000"),
        ({"mask": FILE_CELLS, "image": [{"bytes": IMAGE, "path": "day\\a.png"}]}, {}, "day/a.png"),
        ({"pixel.values": [{"bytes": IMAGE}], "file_name": ["../a.png"]}, {}, "a.png"),
        ({"image": FILE_CELLS, "left+right": [IMAGE]}, {"image_column": "left+right"}, "000000"),
    ],
)
def test_image_column_and_names_are_detected(tmp_path, columns, settings, expected_name):
    assert read_collection(write_table(tmp_path, columns), **settings) == {f"a.parquet/{expected_name}": IMAGE}


@pytest.mark.parametrize(
    ("binary_column", "settings"), [("thumbnail", {}), ("geometry", {}), ("image", {"uri_column": "uri"})]
)
def test_manifest_may_have_a_binary_column(tmp_path, binary_column, settings):
    write_files(tmp_path, {"a.png": IMAGE})
    manifest = write_table(tmp_path, {"uri": ["a.png"], binary_column: [b"other"]})
    assert read_collection(manifest, **settings) == {"a.png": IMAGE}


@pytest.mark.parametrize(
    ("settings", "message"),
    [({}, r"\(left, right\); name one with --image-column"), ({"image_column": "id"}, "no column id with image bytes")],
)
def test_ambiguous_or_wrong_image_column_is_refused(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        list_collection(write_table(tmp_path, {"id": [1], "left": [IMAGE], "right": [IMAGE]}), **settings)


def test_repeated_names_and_null_cells_get_their_own_rows(label, tmp_path):
    cells = [{"bytes": IMAGE, "path": "a.png"}, {"bytes": IMAGE, "path": "a.png"}, {"path": "b.png"}, None]
    label(write_table(tmp_path, {"image": pa.array(cells, HUGGING_FACE_IMAGE_TYPE)}), tmp_path / "out")
    assert read_verified_rows(tmp_path / "out").error.fillna("").to_dict() == {
        "a.parquet/a.png": "",
        "a.parquet/000001/a.png": "",
        "a.parquet/b.png": "the row has no image bytes in the column image",
        "a.parquet/000003": "the row has no image bytes in the column image",
    }


@pytest.mark.parametrize("row_group_size", [1, 7, 100])
def test_rows_are_read_in_any_order(tmp_path, monkeypatch, row_group_size):
    monkeypatch.setattr("jobs.sources.members.parquet._MAX_MEMORY_BYTES", 2000)
    rng = random.Random(row_group_size)
    files = {f"{index}.png": rng.randbytes(rng.randint(1, 300)) for index in range(60)}
    write_files(tmp_path, {"a.parquet": make_parquet(make_image_table(files), row_group_size=row_group_size)})
    source, entries = open_collection(tmp_path)
    names = rng.choices(list(files), k=100)
    with ThreadPoolExecutor(4) as pool:
        contents = list(pool.map(source.read_image, [entries[f"a.parquet/{name}"] for name in names]))
    assert contents == [files[name] for name in names]


def test_damaged_row_group_gets_error_rows(label, tmp_path):
    data = make_parquet(pa.table({"image": [IMAGE] * 4}), row_group_size=2)
    label(write_files(tmp_path / "in", {"a.parquet": data[:4] + bytes(20) + data[24:]}), tmp_path / "out")
    assert list(read_verified_rows(tmp_path / "out").error.fillna("")) == ["damaged Parquet row group"] * 2 + [""] * 2
