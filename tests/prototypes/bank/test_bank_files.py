"""What a bank file stores, which versions of it open, and where it can be written."""

import io
import json
import os
import shutil
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tifffile
import torch
from PIL import Image
from typer.testing import CliRunner

import devit
from devit_model.state_dicts import drop_key_prefix
from jobs.cli import app
from prototypes.bank import model_paths
from prototypes.bank.header import read_shareable_bank
from prototypes.bank.schema import LabelIssue, ModelRecord, ValidationReport
from prototypes.bank.write_access import check_output_directory, check_output_file
from prototypes.builders import base
from prototypes.images.decoding import decode_image, encode_png
from prototypes.storage import StoragePath
from tests.tools import encode_test_image, make_coco_annotations, open_sample_image, write_coco, write_files

LABEL_ISSUE = LabelIssue(image="patient-4711.jpg", box="7", marked="coin", reason="looks like wheel")
MODEL_PATH = "/home/alice/secret-project/model.safetensors"
NOBODY_UID = 65534
RGB = np.array(open_sample_image("coffee.png").resize((150, 100)))


def write_old_bank(bank, file, version=4):
    """Copy `bank` with the metadata of an earlier format version, including a label issue and a local model path."""
    fields = devit.describe_bank(bank) | {"format_version": version}
    del fields["bands"]
    fields["model"]["name"] = MODEL_PATH
    fields["findings"]["doubts"] = [LABEL_ISSUE.model_dump()]
    tensors = drop_key_prefix("instances", safetensors.torch.load_file(bank))
    safetensors.torch.save_file(tensors, file, {"devit": json.dumps(fields)})
    return file


def write_examples(directory, data):
    write_files(directory, {"a.tif": data})
    return write_coco(directory, make_coco_annotations({"a.tif": [("cup", [42, 4, 62, 72])]}))


def encode_four_bands():
    """Encode a TIFF whose bands 4, 3 and 2 are `RGB`."""
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, np.dstack([RGB[..., 0] // 8, RGB[..., ::-1]]), photometric="minisblack", planarconfig=1)
    return buffer.getvalue()


@contextmanager
def make_read_only_directory():
    """Create a read-only directory. Root ignores permissions, so it runs as `nobody` meanwhile."""
    uid = os.geteuid()
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o555)
        os.seteuid(uid or NOBODY_UID)
        try:
            yield Path(directory)
        finally:
            os.seteuid(uid)


@pytest.mark.slow
def test_a_bank_is_built_from_the_selected_bands_and_records_them(tmp_path):
    examples = write_examples(tmp_path / "bands", encode_four_bands())
    file = tmp_path / "bank"
    result = CliRunner().invoke(app, f"bank build {examples} --no-fit --bands 4,3,2 --out {file}")
    assert "Bands: 4,3,2" in result.stdout
    assert devit.describe_bank(file)["bands"] == [4, 3, 2]

    bank = devit.load_bank(file)
    expected = devit.build_bank(write_examples(tmp_path / "rgb", encode_test_image(Image.fromarray(RGB))), fit=False)
    assert bank.bands == (4, 3, 2)
    torch.testing.assert_close(bank.prototypes.classes, expected.prototypes.classes)
    assert bank.compute_fingerprint() != replace(bank, bands=None).compute_fingerprint()

    CliRunner().invoke(app, f"bank show {file} --examples {examples} --draw {tmp_path / 'visualization'}")
    visualization = np.array(Image.open(next((tmp_path / "visualization").iterdir())))
    np.testing.assert_allclose(visualization[85:].mean((0, 1)), RGB[85:].mean((0, 1)), atol=3)


@pytest.mark.slow
def test_building_from_rendered_copies_requires_their_bands(tmp_path):
    examples = write_examples(tmp_path, encode_png(decode_image(encode_four_bands(), bands=(4, 3, 2))))
    with pytest.raises(devit.UserError, match="give --bands 4,3,2"):
        devit.build_bank(examples, fit=False)


def test_a_version_4_bank_opens_with_all_its_fields_and_the_same_fingerprint(bank, tmp_path):
    file = write_old_bank(bank, tmp_path / "old")
    old_bank = devit.load_bank(file)
    assert old_bank.compute_fingerprint() == devit.load_bank(bank).compute_fingerprint()
    assert (old_bank.bands, old_bank.validation_report.label_issues, old_bank.model.record.name) == (
        None,
        [LABEL_ISSUE],
        MODEL_PATH,
    )
    assert old_bank.instances == {}
    assert devit.describe_bank(file)["format_version"] == 4


def test_a_download_can_replace_thresholds_and_drops_their_stale_estimates(bank, tmp_path):
    file = StoragePath.from_url(bank)
    (tmp_path / "copy").write_bytes(read_shareable_bank(file, {"coin": 0.9}))
    coin, *other_classes = devit.load_bank(tmp_path / "copy").classes
    assert (coin.name, coin.threshold, coin.precision, coin.recall) == ("coin", 0.9, None, None)
    assert other_classes == devit.load_bank(bank).classes[1:]
    with pytest.raises(devit.UserError, match="no class 'cat'"):
        read_shareable_bank(file, {"cat": 0.5})


def test_a_version_3_bank_is_refused_but_may_be_replaced(bank, tmp_path):
    file = write_old_bank(bank, tmp_path / "old", version=3)
    with pytest.raises(devit.UserError, match=r"format version is 3.*devit bank build"):
        devit.load_bank(file)
    check_output_file(StoragePath.from_url(file), "bank")


@pytest.mark.parametrize("method", ["save", "download"])
def test_a_copy_of_a_version_4_bank_has_no_file_names_or_paths(bank, tmp_path, method):
    old_bank = write_old_bank(bank, tmp_path / "old")
    copy = tmp_path / "copy"
    if method == "save":
        devit.load_bank(old_bank).save(copy)
    else:
        copy.write_bytes(read_shareable_bank(StoragePath.from_url(old_bank)))
    assert b"patient-4711" not in copy.read_bytes()
    assert b"alice" not in copy.read_bytes()
    assert devit.describe_bank(copy)["model"]["name"] == "model.safetensors"
    assert devit.load_bank(copy).compute_fingerprint() == devit.load_bank(old_bank).compute_fingerprint()


@pytest.mark.slow
def test_bank_build_prints_label_issues_but_does_not_store_them(tmp_path, monkeypatch):
    calibrate_bank = base.calibrate_bank
    monkeypatch.setattr(
        base,
        "calibrate_bank",
        lambda *arguments, **options: replace(
            calibrate_bank(*arguments, **options), validation_report=ValidationReport(label_issues=[LABEL_ISSUE])
        ),
    )
    examples = write_examples(tmp_path / "examples", encode_test_image(Image.fromarray(RGB)))
    result = CliRunner().invoke(app, f"bank build {examples} --no-fit --out {tmp_path / 'bank'}")
    assert LABEL_ISSUE.image in result.stdout
    assert LABEL_ISSUE.image.encode() not in (tmp_path / "bank").read_bytes()


def test_a_model_file_is_found_through_the_cache_or_beside_the_bank(bank, tmp_path, monkeypatch):
    monkeypatch.setattr(model_paths, "cached_assets_path", lambda *names: tmp_path / "cache")
    write_files(tmp_path, {"models/model.pth": b"weights"})
    model_file = StoragePath.from_url(tmp_path / "models/model.pth")
    config = devit.describe_bank(bank)["model"]["config"]
    record = ModelRecord(name="model.pth", config=config, weights={"file": "0" * 64})
    bank_file = StoragePath.from_url(tmp_path / "shared/bank")

    model_paths.cache_model_path(record.model_copy(update={"name": model_file.url}))
    assert model_paths.find_model_file(record, bank_file) == model_file
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(devit.UserError, match=r"model.pth, which was not found.*--model"):
        model_paths.find_model_file(record, bank_file)
    (tmp_path / "models").rename(tmp_path / "shared")
    assert model_paths.find_model_file(record, bank_file) == bank_file.parent / "model.pth"


@pytest.mark.parametrize("name", ["bank", "new/bank"])
def test_a_read_only_output_is_refused_before_the_examples_are_read(name):
    with make_read_only_directory() as directory:
        with pytest.raises(devit.UserError, match="cannot write"):
            devit.build_bank(directory / "missing-examples", directory / name)
        with pytest.raises(devit.UserError, match="cannot write"):
            devit.draw_examples(directory / "missing-examples", directory / name)


def test_an_output_below_a_file_is_refused_before_the_examples_are_read(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(devit.UserError, match="cannot write"):
        devit.build_bank(tmp_path / "missing-examples", tmp_path / "file/bank")


def test_checking_an_output_leaves_nothing_behind(tmp_path):
    check_output_file(StoragePath.from_url(tmp_path / "new/bank"), "bank")
    check_output_directory(StoragePath.from_url(tmp_path / "new"))
    assert not list(tmp_path.iterdir())


def test_an_s3_output_is_probed_before_the_examples_are_read(s3, tmp_path):
    check_output_file(StoragePath.from_url(f"s3://{s3.bucket}/banks/bank"), "bank")
    assert not s3.find(s3.bucket)
    with pytest.raises(devit.UserError, match="no such bucket"):
        devit.build_bank(tmp_path / "missing-examples", f"s3://{s3.bucket}-missing/bank")
