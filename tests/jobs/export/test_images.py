"""The images in exports, reviews and reports: verified by hash, decoded as for the model, without location data."""

import base64
import hashlib
import io
import json
import re
import tarfile
import unicodedata
import zipfile
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pytest
import tifffile
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from devit_model.errors import UserError
from jobs.export import export
from jobs.output.directory import OutputDirectory
from jobs.output.tables import MANIFEST_SCHEMA, to_parquet
from jobs.report import report
from jobs.review import review
from jobs.sources import SourceSettings, open_image_source
from prototypes.images.decoding import decode_image, is_image_name
from prototypes.storage import StoragePath
from tests.jobs.export.inputs import BOX, update_settings, write_hashed_run
from tests.jobs.written_runs import make_row, write_run
from tests.tools import encode_test_image, write_files

RAMP = np.linspace(0, 1, 48 * 64 * 3).reshape(3, 48, 64).transpose(1, 2, 0) * [1, 0.8, 0.9]
IMAGE = Image.fromarray((RAMP * 255).astype(np.uint8))
SECRET = "Secret Valley"
XMP = f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><exif:GPSLatitude>{SECRET}</exif:GPSLatitude></x:xmpmeta>'.encode()
COPYING_COMMANDS = {
    "copy": lambda output_directory, target, **options: export(
        output_directory, target, format="yolo", copy_images=True, **options
    ),
    "link": lambda output_directory, target, **options: export(
        output_directory, target, format="yolo", link_images=True, **options
    ),
    "review": review,
}


def list_copies(directory):
    return sorted(file for file in directory.rglob("*") if is_image_name(file.name))


def read_thumbnails(file):
    urls = re.findall(r'src="data:image/jpeg;base64,([^"]+)"', file.read_text())
    return [Image.open(io.BytesIO(base64.b64decode(url))) for url in urls]


def encode_tiff(samples, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, samples, **options)
    return buffer.getvalue()


def make_geotagged_image(format, orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Copyright] = "The photographer"
    exif[ExifTags.Base.Orientation] = orientation
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitude: (48.0, 8.0, 15.0), ExifTags.GPS.GPSMapDatum: SECRET}
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.MakerNote: SECRET.encode(), ExifTags.Base.ISOSpeedRatings: 200}
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", XMP.decode())
    options = {
        "JPEG": {"xmp": XMP, "comment": SECRET, "progressive": True, "restart_marker_rows": 1},
        "MPO": {"save_all": True, "append_images": [IMAGE]},
        "PNG": {"pnginfo": text},
        "WEBP": {"xmp": XMP},
    }.get(format, {})
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    data = encode_test_image(IMAGE, format, exif=exif.tobytes(), icc_profile=profile, **options)
    return data + SECRET.encode() if format == "JPEG" else data  # A motion photo appends a video.


@pytest.mark.parametrize("command", COPYING_COMMANDS)
@pytest.mark.parametrize("is_moved", [False, True])
def test_another_image_of_the_same_size_is_refused(tmp_path, command, is_moved):
    output_directory = write_hashed_run(tmp_path, {"a.bmp": encode_test_image(IMAGE, "BMP")})
    directory = write_files(
        tmp_path / ("other" if is_moved else "photos"), {"a.bmp": encode_test_image(IMAGE.rotate(180), "BMP")}
    )
    with pytest.raises(UserError, match=r"a\.bmp: has changed .*SHA-256"):
        COPYING_COMMANDS[command](output_directory, tmp_path / "result", images=directory if is_moved else None)
    assert not (tmp_path / "result").exists()


def test_report_does_not_draw_old_boxes_on_a_replaced_image(tmp_path, caplog):
    output_directory = write_hashed_run(
        tmp_path, {"a.png": encode_test_image(IMAGE), "b.png": encode_test_image(IMAGE)}
    )
    (tmp_path / "photos/a.png").write_bytes(encode_test_image(IMAGE.rotate(180)))
    report(output_directory, tmp_path / "report.html")
    assert set(re.findall(r'<img [^>]*alt="([^"]+)"', (tmp_path / "report.html").read_text())) == {"b.png"}
    assert "a.png: has changed" in caplog.text


def make_transparent_png():
    image = IMAGE.copy()
    image.putalpha(100)
    return encode_test_image(image)


@pytest.mark.parametrize("command", COPYING_COMMANDS)
@pytest.mark.parametrize(
    ("name", "make_file", "suffix", "tolerance"),
    [
        ("float.tif", lambda: encode_tiff(RAMP.astype(np.float32), photometric="rgb"), ".png", 0),
        ("gray.tif", lambda: encode_tiff(RAMP[..., 0].astype(np.float32)), ".png", 0),
        ("16-bit.png", lambda: encode_test_image(Image.fromarray((RAMP[..., 0] * 4095).astype(np.uint16))), ".png", 0),
        ("alpha.png", make_transparent_png, ".png", 0),
        ("a.gif", lambda: encode_test_image(IMAGE, "GIF"), ".png", 0),
        ("a.ppm", lambda: encode_test_image(IMAGE, "PPM"), ".png", 0),
        ("a.jfif", lambda: encode_test_image(IMAGE, "JPEG"), ".jpg", 0),
        ("no-suffix", lambda: encode_test_image(IMAGE, "JPEG"), ".jpg", 0),
        ("a.heic", lambda: encode_test_image(IMAGE, "HEIF"), ".jpg", 2),
        ("cmyk.jpg", lambda: encode_test_image(IMAGE.convert("CMYK"), "JPEG"), ".jpg", 2),
        ("rotated.jpg", lambda: make_geotagged_image("JPEG", orientation=3), ".jpg", 2),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_copy_decodes_in_pillow_to_the_model_input(tmp_path, command, name, make_file, suffix, tolerance):
    data = make_file()
    COPYING_COMMANDS[command](write_hashed_run(tmp_path, {name: data}), tmp_path / "result")
    (copy,) = list_copies(tmp_path / "result")
    assert copy.suffix == suffix
    assert Image.open(copy).mode == "RGB"
    assert np.abs(np.asarray(Image.open(copy), int) - decode_image(data).pixels).mean() <= tolerance
    assert (tmp_path / "photos" / name).read_bytes() == data


def test_converted_names_stay_unique_and_match_the_labels(tmp_path):
    output_directory = write_hashed_run(
        tmp_path, {"a.gif": encode_test_image(IMAGE, "GIF"), "a.png": encode_test_image(IMAGE.rotate(180))}
    )
    export(output_directory, tmp_path / "set", copy_images=True)
    images = json.loads((tmp_path / "set/annotations.json").read_text())["images"]
    assert [image["file_name"] for image in images] == ["a.png", "a_2.png"]
    assert (tmp_path / "set/images/a_2.png").read_bytes() == (tmp_path / "photos/a.png").read_bytes()


def test_plain_tiff_is_linked_and_not_duplicated(tmp_path):
    export(write_hashed_run(tmp_path, {"a.tif": encode_test_image(IMAGE, "TIFF")}), tmp_path / "set", link_images=True)
    assert (tmp_path / "set/images/a.tif").is_symlink()


def test_copies_and_thumbnails_use_the_bands_of_the_run(tmp_path):
    samples = np.zeros((48, 64, 5), np.uint16)
    samples[:, 32:, 3] = 4000
    samples[:, :32, 1] = 4000
    data = encode_tiff(samples, photometric="minisblack", planarconfig="contig")
    output_directory = update_settings(write_hashed_run(tmp_path, {"a.tif": data}), bands=[4, 3, 2])
    expected = decode_image(data, bands=(4, 3, 2)).pixels
    assert expected[0, -1].tolist() == [255, 0, 0]
    for command in COPYING_COMMANDS:
        COPYING_COMMANDS[command](output_directory, tmp_path / command)
        (copy,) = list_copies(tmp_path / command)
        assert (np.asarray(Image.open(copy)) == expected).all()
        assert (decode_image(copy.read_bytes(), bands=(4, 3, 2)).pixels == expected).all()
    report(output_directory, tmp_path / "report.html")
    assert np.abs(np.asarray(read_thumbnails(tmp_path / "report.html")[0], int) - expected).mean() < 8


@pytest.mark.parametrize("command", ["copy", "review"])
@pytest.mark.parametrize("format", ["JPEG", "MPO", "PNG", "WEBP", "TIFF"])
def test_location_is_removed_without_changing_a_pixel(tmp_path, command, format):
    data = make_geotagged_image(format)
    assert SECRET.encode() in data
    COPYING_COMMANDS[command](write_hashed_run(tmp_path, {f"a.{format.lower()}": data}), tmp_path / "result")
    (file,) = list_copies(tmp_path / "result")
    copy = Image.open(file)
    assert SECRET.encode() not in file.read_bytes()
    assert ExifTags.IFD.GPSInfo not in copy.getexif()
    assert (np.asarray(copy) == decode_image(data).pixels).all()
    assert copy.getexif()[ExifTags.Base.Copyright] == "The photographer"
    if format in ("JPEG", "PNG"):
        assert copy.info["icc_profile"] == Image.open(io.BytesIO(data)).info["icc_profile"]
        assert copy.getexif().get_ifd(ExifTags.IFD.Exif) == {ExifTags.Base.ISOSpeedRatings: 200}
        assert file.read_bytes()[-100:] in data


@pytest.mark.parametrize("command", COPYING_COMMANDS)
@pytest.mark.parametrize(("format", "orientation"), [("JPEG", 3), ("PNG", 3), ("HEIF", 1)])
@pytest.mark.parametrize("keep_metadata", [False, True])
def test_converted_copy_has_a_location_only_with_keep_metadata(tmp_path, command, format, orientation, keep_metadata):
    output_directory = write_hashed_run(tmp_path, {f"a.{format.lower()}": make_geotagged_image(format, orientation)})
    COPYING_COMMANDS[command](output_directory, tmp_path / "result", keep_metadata=keep_metadata)
    (copy,) = list_copies(tmp_path / "result")
    assert (SECRET.encode() in copy.read_bytes()) == keep_metadata
    assert ExifTags.Base.Orientation not in Image.open(copy).getexif()


@pytest.mark.parametrize("keep_metadata", [False, True])
def test_cvat_zip_contains_the_original_bytes_only_with_keep_metadata(tmp_path, keep_metadata):
    data = make_geotagged_image("JPEG")
    output_directory = write_hashed_run(tmp_path, {"a.jpg": data})
    export(output_directory, tmp_path / "set.zip", format="cvat", copy_images=True, keep_metadata=keep_metadata)
    with zipfile.ZipFile(tmp_path / "set.zip") as archive:
        copy = archive.read("images/a.jpg")
    assert (copy == data) == (SECRET.encode() in copy) == keep_metadata


@pytest.mark.parametrize(
    ("path", "file_path"),
    [("b\\a.png", "b/a.png"), ("a%20b.png", "a b.png"), ("é.png", unicodedata.normalize("NFD", "é.png"))],
)
def test_path_that_is_spelled_differently_from_its_file_is_exported(tmp_path, path, file_path):
    photos = write_files(tmp_path / "photos", {file_path: encode_test_image(IMAGE)})
    output_directory = write_run(
        tmp_path, {"cat": 0.5}, [make_row(path, ("cat", 0.9, BOX), uri=str(photos / file_path))]
    )
    export(output_directory, tmp_path / "tasks.json", format="label-studio")
    (task,) = json.loads((tmp_path / "tasks.json").read_text())
    assert unquote(task["data"]["image"]) == f"/data/local-files/?d=photos/{file_path}"
    export(output_directory, tmp_path / "set", copy_images=True, images=photos.rename(tmp_path / "moved"))
    (image,) = json.loads((tmp_path / "set/annotations.json").read_text())["images"]
    assert (tmp_path / "set/images" / image["file_name"]).read_bytes() == encode_test_image(IMAGE)


def test_names_that_differ_only_in_unicode_normalization_get_different_files(tmp_path):
    paths = [unicodedata.normalize(form, "é.png") for form in ("NFC", "NFD")]
    export(write_run(tmp_path, {"cat": 0.5}, [make_row(path) for path in paths]), tmp_path / "set", copy_images=True)
    assert {unicodedata.normalize("NFC", file.name) for file in list_copies(tmp_path / "set")} == {"é.png", "é_2.png"}


def test_links_in_a_tar_file_are_exported_with_the_content_of_their_target(tmp_path):
    data = encode_test_image(IMAGE)
    photos = write_files(tmp_path / "photos", {"a.png": data})
    (photos / "hard.png").hardlink_to(photos / "a.png")
    (photos / "soft.png").symlink_to("a.png")
    with tarfile.open(tmp_path / "0.tar", "w") as archive:
        for file in sorted(photos.iterdir()):
            archive.add(file, file.name)
    source = open_image_source(StoragePath.from_url(tmp_path / "0.tar"), SourceSettings())
    listing = pa.concat_tables(source.list_images(StoragePath.from_url(tmp_path / "indexes"), lambda: None))
    entries = [entry | {"image_id": image_id} for image_id, entry in enumerate(listing.to_pylist(), 1)]
    names = [entry["path"].removeprefix("0.tar/") for entry in entries]
    sha256 = hashlib.sha256(data).hexdigest()
    rows = [make_row(f"0.tar/{name}", uri=f"tar://{name}::{tmp_path}/0.tar", sha256=sha256) for name in names]
    output_directory = write_run(tmp_path, {"cat": 0.5}, rows)
    OutputDirectory.open(output_directory).get_file("manifest", 0).write(
        to_parquet(pa.Table.from_pylist(entries, MANIFEST_SCHEMA))
    )
    export(output_directory, tmp_path / "set", copy_images=True)
    copies = {file.name: file.read_bytes() for file in list_copies(tmp_path / "set")}
    assert copies == dict.fromkeys(["a.png", "hard.png", "soft.png"], data)


def test_images_option_warns_that_it_does_not_move_absolute_paths(tmp_path, caplog):
    file = write_files(tmp_path / "photos", {"a.png": encode_test_image(IMAGE)}) / "a.png"
    output_directory = write_run(tmp_path, {"cat": 0.5}, [make_row(str(file), uri=str(file))])
    export(output_directory, tmp_path / "set", copy_images=True, images=tmp_path / "moved")
    assert "--images does not apply" in caplog.text
