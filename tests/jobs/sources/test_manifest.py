"""Images named by a Parquet, CSV or text manifest."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.flaky_store import start_flaky_store
from benchmarks.stub_detector import make_tiny_image
from devit import UserError
from prototypes.storage import StoragePath
from tests.jobs.label.collection import fail_if_called, read_verified_rows, write_collection
from tests.jobs.sources.listing import list_collection, write_tree
from tests.tools import write_files

IMAGE = make_tiny_image(1)


def test_parquet_columns_are_stored_with_their_types(label, s3, tmp_path):
    write_collection(tmp_path / "in", 2)
    s3.pipe_file(f"{s3.bucket}/x.bin", make_tiny_image(7))
    uris = [f"s3://{s3.bucket}/x.bin", "in/000.png", None, f"{tmp_path}/in/001.png", "in/000.png", "in/absent.png"]
    other_columns = {
        "camera": pa.array(list("abcdef")).dictionary_encode(),
        "tags": [[1], [], None, [2, 3], [], []],
        "Width": pa.array(range(6), pa.uint8()),
        "nothing": pa.nulls(6),
    }
    pq.write_table(pa.table({"URL": uris, **other_columns}), tmp_path / "list.parquet")
    label(tmp_path / "list.parquet", tmp_path / "out")
    rows = read_verified_rows(tmp_path / "out")
    assert list(rows.index) == [uris[0], uris[1], uris[3], uris[5]] and list(rows.width[:3]) == [8, 1, 2]
    assert (
        list(rows.camera) == list("abdf") and list(rows.tags.iloc[2]) == [2, 3] and rows.manifest_Width.dtype == "uint8"
    )
    assert (rows.uri["in/000.png"], rows.error["in/absent.png"]) == (
        f"{tmp_path}/in/000.png",
        "no such file or directory",
    )

    pq.write_table(pa.table({"URL": uris, **other_columns, "camera": list("zbcdef")}), tmp_path / "list.parquet")
    (tmp_path / "in/000.png").unlink()
    # The deleted image keeps its row.
    assert label(tmp_path / "list.parquet", tmp_path / "out", fail_if_called).errors == 1
    assert list(read_verified_rows(tmp_path / "out").camera) == list("zbdf")

    s3.pipe_file(f"{s3.bucket}/x.bin", make_tiny_image(8))
    write_files(tmp_path, {"in/001.png": make_tiny_image(9)})
    label(tmp_path / "list.parquet", tmp_path / "out")
    assert list(read_verified_rows(tmp_path / "out").width[:3]) == [9, 1, 10]

    pq.write_table(pa.table({"URL": uris, "camera": range(6)}), tmp_path / "list.parquet")
    with pytest.raises(UserError, match=r"camera \(string\), which this source has as int64"):
        label(tmp_path / "list.parquet", tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.csv", 'path,site\n"a, b.png",007\n001.png,\n'),
        ("LIST.CSV", "\ufeffPhotos of May;\r\n\r\nFile Name ; site\r\na, b.png;007\r\n;\r\n 001.png\r\n"),
        ("list.tsv", "site\turi\n007\ta, b.png\n\t001.png\t\n"),
        ("list.txt", "\ufeffa, b.png\r\n\r\n001.png"),
        ("list.csv", '"a, b.png"\n001.png\n'),
    ],
)
def test_text_manifest_dialects_are_read(label, tmp_path, name, text):
    write_files(tmp_path, {"a, b.png": make_tiny_image(0), "001.png": make_tiny_image(1), name: text.encode()})
    label(tmp_path / name, tmp_path / "out")
    rows = read_verified_rows(tmp_path / "out")
    assert rows.width.to_dict() == {"a, b.png": 1, "001.png": 2}
    assert "site" not in text or rows.site.dropna().to_dict() == {"a, b.png": "007"}


@pytest.mark.parametrize(
    ("text", "clean_text"),
    [
        ("path,count\na.png,1\nTotal,1\n", "path,count\na.png,1\n"),
        ("site,path\nx,a.png\n,\nGRAND TOTAL:,1\n,\n\n", "site,path\nx,a.png\n"),
        ("a.png\nTotal: 1\n", "a.png\n"),
        ("Photos;\npath;site\na.png;x\nTotal;\n", "path,site\na.png,x\n"),
    ],
)
def test_trailing_total_row_does_not_change_the_listing(tmp_path, text, clean_text):
    write_files(tmp_path, {"a.png": IMAGE, "list.csv": text.encode(), "clean.csv": clean_text.encode()})
    assert list_collection(tmp_path / "list.csv") == list_collection(tmp_path / "clean.csv")


@pytest.mark.parametrize(
    ("text", "expected_paths"),
    [
        ("brand,path\nTotal,a.png\n", ["a.png"]),
        ("path\na.png\ntotal.png\n", ["a.png", "total.png"]),
        ("path\ntotal\na.png\n", ["total", "a.png"]),
    ],
)
def test_row_that_may_name_an_image_is_not_dropped_as_a_total(tmp_path, text, expected_paths):
    entries, _ = list_collection(write_files(tmp_path, {"list.csv": text.encode()}) / "list.csv")
    assert list(entries) == expected_paths


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", b"photo,site\na.png,1\n", "--uri-column"),
        ("a.csv", b"a.png,1\nb.png,2\n", "--uri-column"),
        ("a.csv", b"uri,site\na,b.png,1\n", "row 2 has 3 cells"),
        ("a.csv", b'uri\n"a.png\nb.png\n', "unexpected end of data"),
        ("a.csv", "uri\na.png\n".encode("utf-16"), "not UTF-8"),
        ("a.csv", b"uri,a,A\na.png,1,2\n", "same name"),
        ("a.csv", b"uri\n\n", "holds no images"),
        ("a.txt", b"https://me:hunter2@localhost/a.png?X-Amz-Signature=hunter2", "holds credentials"),
        ("a.parquet", b"uri\na.png\n", "magic bytes"),
    ],
)
def test_malformed_manifest_raises_with_the_cause(label, tmp_path, name, data, message):
    with pytest.raises(UserError, match=message) as raised:
        label(write_files(tmp_path, {name: data}) / name, tmp_path / "out")
    assert "hunter2" not in str(raised.value) and not (tmp_path / "out").exists()


def test_uri_column_option_applies_to_all_manifests_of_a_pattern(label, tmp_path):
    write_files(
        write_collection(tmp_path, 2), {f"{index}.csv": f"url,Photo\nx,00{index}.png".encode() for index in range(2)}
    )
    label(tmp_path / "*.csv", tmp_path / "out", uri_column="photo")
    assert read_verified_rows(tmp_path / "out").url.to_dict() == {"000.png": "x", "001.png": "x"}


def test_manifest_paths_are_resolved_to_the_names_of_the_files(label, root, tmp_path):
    file_names = {
        "cam\\a.png": "cam/a.png",
        ".\\cam\\b.png": "cam/b.png",
        "my%20photo.png": "my photo.png",
        "caf\u00e9.png": "cafe\u0301.png",
        "100%25.png": "100%25.png",
    }
    images = {name: make_tiny_image(index) for index, name in enumerate(file_names.values())}
    write_tree(root, {**images, "100%.png": make_tiny_image(9), "list.txt": "\n".join(file_names).encode()})
    label((root / "list.txt").url, tmp_path / "out")
    rows = read_verified_rows(tmp_path / "out")
    assert rows.width.to_dict() == {path: width for width, path in enumerate(file_names, 1)}
    assert [StoragePath(uri).read() for uri in rows.uri] == list(images.values())


def test_shuffled_manifest_gets_versions_from_one_listing(s3, s3_endpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("jobs.sources.manifest_readers.LISTING_BATCH_SIZE", 40)
    uris = [f"s3://{s3.bucket}/in/{index:03d}.png" for index in range(120)]
    s3.pipe(dict.fromkeys(uris, IMAGE))
    random.Random(0).shuffle(uris)
    manifest = write_files(tmp_path, {"list.txt": "\n".join(uris).encode()}) / "list.txt"
    methods = []
    with start_flaky_store(s3_endpoint) as proxy:
        proxy.fault = lambda method, _: methods.append(method)
        listed_rows, _ = list_collection(manifest, source_endpoint=proxy.endpoint)
        assert methods.count("GET") == 1
        assert methods.count("HEAD") < 10
        proxy.fault = lambda method, _: "deny" if method == "GET" else None
        assert list_collection(manifest, source_endpoint=proxy.endpoint)[0] == listed_rows
    etag = s3.info(uris[0])["ETag"].strip('"')
    assert {row["version"] for row in listed_rows.values()} == {f"+{len(IMAGE)}-{etag}"}
