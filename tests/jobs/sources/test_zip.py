"""Images in zip files."""

import io
import stat
import struct
import zipfile

import pytest

from benchmarks.archives import make_zip
from benchmarks.stub_detector import make_tiny_image
from devit import UserError
from prototypes.images.decoding import ImageError
from prototypes.storage import StoragePath
from tests.jobs.label.collection import read_verified_rows
from tests.jobs.sources.listing import list_collection, open_collection, read_collection
from tests.tools import write_files

IMAGE = make_tiny_image(7)


class UnseekableBuffer(io.BytesIO):
    """Makes `zipfile` write each member's CRC and sizes after its content, as streaming writers do."""

    def seek(self, *_):
        raise OSError


@pytest.mark.parametrize("compression", ["STORED", "DEFLATED", "BZIP2", "LZMA", "ZSTANDARD"])
def test_streamed_zip64_members_are_read_with_any_compression(tmp_path, compression):
    files = {"a.png": IMAGE, f"{'directory/' * 60}b.bmp": bytes(100_000), "empty.png": b""}
    buffer = UnseekableBuffer()
    with zipfile.ZipFile(buffer, "w", getattr(zipfile, f"ZIP_{compression}")) as archive:
        for name, data in files.items():
            with archive.open(name, "w", force_zip64=True) as member:
                member.write(data)
    write_files(tmp_path, {"a.ZIP": b"a self-extractor's code" + buffer.getvalue()})
    assert read_collection(tmp_path) == {f"a.ZIP/{name}": data for name, data in files.items()}


def test_names_from_macos_and_windows_are_decoded_and_other_members_are_counted(tmp_path):
    link = zipfile.ZipInfo("link.png")
    link.external_attr = stat.S_IFLNK << 16
    names = ["cafXX.png", "fYr.png", "日本.png", "day\\a.png", "./b.png", "day/", "__MACOSX/._b.png", "b.json", link]
    data = make_zip(dict.fromkeys(names, IMAGE)).replace(b"fXX", "fé".encode()).replace(b"fYr", "für".encode("cp437"))
    entries, skipped = list_collection(write_files(tmp_path, {"a.zip": data}))
    assert list(entries) == [f"a.zip/{name}.png" for name in ("café", "für", "日本", "day/a", "b")]
    assert skipped == {"hidden files": 1, ".json files": 1, "symbolic links in zip files": 1}


@pytest.mark.parametrize(
    ("offset", "value", "message"),
    [(6, 1, "is encrypted"), (8, 9, "deflate64 is not supported"), (60, 0xFFFF, "does not match its CRC")],
)
def test_unreadable_member_gets_an_error_row(label, tmp_path, offset, value, message):
    data = bytearray(make_zip({"a.png": IMAGE, "b.png": IMAGE}, zipfile.ZIP_STORED))
    struct.pack_into("<H", data, offset, value)
    label(write_files(tmp_path / "in", {"a.zip": data}), tmp_path / "out")
    rows = read_verified_rows(tmp_path / "out")
    assert message in rows.error["a.zip/a.png"]
    assert StoragePath(rows.uri["a.zip/b.png"]).read() == IMAGE


def test_member_is_not_decompressed_beyond_its_declared_size(tmp_path):
    source, entries = open_collection(write_files(tmp_path, {"a.zip": make_zip({"a.png": bytes(10**6)})}))
    with pytest.raises(ImageError, match="damaged zip member"):
        source.read_image(entries["a.zip/a.png"] | {"size": 10})
    with pytest.raises(UserError, match="larger than the limit"):
        source.read_image(entries["a.zip/a.png"] | {"size": 2**33})


def test_truncated_archive_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"a\.zip: not a whole zip file"):
        list_collection(write_files(tmp_path, {"a.zip": make_zip({"a.png": IMAGE})[:-30]}))
