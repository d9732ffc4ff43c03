"""Images in tar files."""

import io
import os
import tarfile

import pytest

from benchmarks.stub_detector import make_tiny_image
from devit import UserError
from jobs.sources import SourceSettings, open_image_source
from prototypes.storage import StoragePath
from tests.jobs.label.collection import read_verified_rows
from tests.tools import write_files


def make_tar(files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def test_webdataset_shards_are_labeled_and_indexed_once(label, tmp_path):
    long_name = "x" * 120 + ".png"
    members = {"./0.png": make_tiny_image(0), "0.json": b"{}", long_name: make_tiny_image(1), "empty.jpg": b""}
    images = write_files(
        tmp_path / "in", {"a.tar": make_tar(members), "b.tar": make_tar({"0.png": make_tiny_image(2)})}
    )
    label(images / "*.tar", tmp_path / "out")
    rows = read_verified_rows(tmp_path / "out")
    assert rows.width.dropna().to_dict() == {"a.tar/0.png": 1, f"a.tar/{long_name}": 2, "b.tar/0.png": 3}
    assert rows.error["a.tar/empty.jpg"] == "the file is empty"
    assert StoragePath(rows.uri["b.tar/0.png"]).read() == make_tiny_image(2)
    write_files(images, {"b.tar": make_tar({"1.png": make_tiny_image(3), "0.png": make_tiny_image(2)})})
    assert label(images, tmp_path / "out").labelled == 1
    assert len(list(tmp_path.glob("out/archives/*.parquet"))) == 3

    for damaged in (make_tar(members)[:1024], make_tar(members)[:530], make_tar(members)[:1024] + b"x" * 9216):
        with pytest.raises(UserError, match=r"^\S+c\.tar: not a whole"):
            label(write_files(images, {"c.tar": damaged}), tmp_path / "out")


def test_links_in_a_tar_file_are_resolved_or_counted(tmp_path):
    members = [
        ("forward.png", tarfile.SYMTYPE, "day/link.png"),
        ("./a.png", tarfile.REGTYPE, make_tiny_image(1)),
        ("hard.png", tarfile.LNKTYPE, "./a.png"),
        ("a.png", tarfile.REGTYPE, make_tiny_image(2)),  # Replaces the first, but not the hard link to it.
        ("day", tarfile.DIRTYPE, ""),
        ("day/link.png", tarfile.SYMTYPE, "../a.png"),
        ("loop.png", tarfile.SYMTYPE, "loop.png"),
        ("outside.png", tarfile.SYMTYPE, "../a.png"),
        ("dangling.png", tarfile.LNKTYPE, "absent.png"),
        (os.fsdecode(b"caf\xe9.png"), tarfile.REGTYPE, make_tiny_image(3)),
        ("@eaDir/a.png", tarfile.REGTYPE, make_tiny_image(4)),
        ("a.json", tarfile.REGTYPE, b"{}"),
    ]
    with tarfile.open(tmp_path / "a.tar", "w", format=tarfile.GNU_FORMAT) as archive:
        for name, member_type, content in members:
            member = tarfile.TarInfo(name)
            member.type = member_type
            if isinstance(content, str):
                member.linkname = content
                archive.addfile(member)
            else:
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    source = open_image_source(StoragePath.from_url(tmp_path / "a.tar"), SourceSettings())
    [listing] = source.list_images(StoragePath.from_url(tmp_path / "indexes"), lambda: None)
    expected = {"forward.png": 2, "a.png": 2, "hard.png": 1, "day/link.png": 2, "caf\\xe9.png": 3}
    assert {entry["path"]: source.read_image(entry) for entry in listing.to_pylist()} == {
        f"a.tar/{name}": make_tiny_image(index) for name, index in expected.items()
    }
    assert source.skipped == {"tar links to no file": 3, "hidden files": 1, ".json files": 1}


@pytest.mark.parametrize("new_members", [{"a.png": b"longer content"}, {"0.txt": bytes(1000), "a.png": b"abc"}, {}])
def test_member_of_a_replaced_archive_is_not_read(tmp_path, new_members):
    archive = write_files(tmp_path, {"a.tar": make_tar({"a.png": b"abc"})}) / "a.tar"
    source = open_image_source(StoragePath.from_url(archive), SourceSettings())
    entry = {"path": "a.tar/a.png", "archive": "a.tar", "offset": tarfile.BLOCKSIZE, "size": 3}
    assert source.read_image(entry) == b"abc"
    archive.write_bytes(make_tar(new_members))
    with pytest.raises(UserError, match=r"^has changed since the archive was indexed"):
        source.read_image(entry)
