"""Building, saving and loading a bank."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from torchvision.transforms.v2.functional import pil_to_tensor

import devit
from devit_model import pretrained
from devit_model.structures.prototypes import apply_whitening
from jobs.demo import EXAMPLES, read_sample_image
from prototypes.bank.models import load_model
from prototypes.storage import StoragePath
from prototypes.support.features import build_prototypes, extract_support_features
from tests.tools import make_coco_annotations, open_sample_image, write_coco, write_files


def test_rebuilt_bank_has_the_fingerprint_of_the_saved_one(examples, bank):
    assert devit.build_bank(examples, fit=False).compute_fingerprint() == devit.load_bank(bank).compute_fingerprint()


def test_instance_features_are_saved_outside_the_fingerprint_and_the_model(bank, tmp_path):
    plain_bank = replace(devit.load_bank(bank), instances={})
    instances = {"features": torch.rand(3, 384).half(), "labels": torch.tensor([0, 0, 1])}
    replace(plain_bank, instances=instances).save(tmp_path / "bank")
    loaded_bank = devit.load_bank(tmp_path / "bank")
    torch.testing.assert_close(loaded_bank.instances, instances)
    assert loaded_bank.model.state.keys() == plain_bank.model.state.keys()
    assert loaded_bank.compute_fingerprint() == plain_bank.compute_fingerprint()


def test_bank_metadata_is_readable_without_torch(bank):
    code = (
        "import json, sys; from prototypes.bank.header import describe_bank;"
        "print(json.dumps([describe_bank(sys.argv[1]), 'torch' in sys.modules]))"
    )
    description, torch_loaded = json.loads(subprocess.check_output([sys.executable, "-c", code, bank]))
    assert not torch_loaded
    assert description["format_version"] == 6
    assert {record["name"]: record["examples"] for record in description["classes"]} == {
        "coin": 5,
        "wheel": 2,
        "carton": 3,
        "indicator": 2,
    }


def test_loading_a_bank_imports_neither_torchvision_nor_transformers(bank):
    code = "import sys, devit; devit.load_bank(sys.argv[1]); print({'torchvision', 'transformers'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code, bank], text=True).strip() == "set()"


@pytest.mark.slow
def test_one_example_smaller_than_a_patch_makes_a_bank(tmp_path):
    write_files(tmp_path, {"coins.png": read_sample_image("coins.png")})
    bank = devit.build_bank(
        write_coco(tmp_path, make_coco_annotations({"coins.png": [("speck", [100, 100, 2, 2])]})), effort=0.01
    )
    assert bank.prototypes.classes.norm().item() == pytest.approx(1)
    assert 0 < bank.classes[0].threshold < 1


@pytest.mark.slow
def test_one_example_of_one_class_detects_the_other_instances(tmp_path):
    write_files(tmp_path, {"coins.png": read_sample_image("coins.png")})
    bank = devit.build_bank(
        write_coco(tmp_path, make_coco_annotations({"coins.png": [("coin", [131, 29, 49, 45])]})), fit=False
    )
    assert 18 <= len(devit.Detector(bank).detect(open_sample_image("coins.png"))) <= 26


def test_unannotated_instances_are_not_learned_as_background(detector):
    (image_features,) = detector.get_stages().encoder([pil_to_tensor(open_sample_image("coins.png").convert("RGB"))])
    boxes = torch.tensor(EXAMPLES["coins.png"]["coin"]).float()
    boxes[:, 2:] += boxes[:, :2]
    scale = image_features.get_box_scale(303, 384)
    prototypes = build_prototypes([extract_support_features(image_features, boxes * scale, torch.zeros(5).long())], 1)
    unannotated = extract_support_features(
        image_features, torch.tensor([[84.0, 107, 122, 144], [251, 171, 297, 217]]) * scale, torch.zeros(2).long()
    )
    features = apply_whitening(unannotated.features, prototypes.feature_whitening)
    assert ((features @ prototypes.background.T).amax(1) < (features @ prototypes.classes.T)[:, 0]).all()


def test_mask_excludes_the_rest_of_its_box_from_the_features(detector):
    (image_features,) = detector.get_stages().encoder(
        [pil_to_tensor(open_sample_image("coffee.png").resize((644, 448)))]
    )
    mask = torch.zeros(448, 644, dtype=torch.bool)
    mask[140:280, 140:280] = True
    boxes = torch.tensor([[0.0, 0, 644, 448], [140, 140, 280, 280]])
    features = extract_support_features(image_features, boxes, torch.zeros(2).long(), [mask, None]).features
    torch.testing.assert_close(features[0], features[1])


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda data: b"", "not a devit bank"),
        (lambda data: b"name,threshold\ncoin,0.5\n", "not a devit bank"),
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: data.replace(b'version\\":6', b'version\\":9'), "upgrade devit"),
        (lambda data: safetensors.torch.save({"weight": torch.ones(3)}), "not a devit bank"),
    ],
)
def test_damaged_bank_raises_an_error_that_names_the_cause(bank, tmp_path, corrupt, cause):
    (tmp_path / "damaged").write_bytes(corrupt(bank.read_bytes()))
    with pytest.raises(devit.UserError, match=cause):
        devit.load_bank(tmp_path / "damaged")


def test_a_bank_is_refused_with_another_model_naming_both(bank, tmp_path):
    load_model("devit-s").save(StoragePath.from_url(tmp_path / "mine.safetensors"))
    with pytest.raises(devit.UserError, match=r"devit-s.*mine.safetensors"):
        devit.load_bank(bank, tmp_path / "mine.safetensors")


def test_a_bank_is_refused_with_other_pretrained_weights(bank, tmp_path, monkeypatch):
    write_files(tmp_path, {f"{name}/model.safetensors": b"other" for name in pretrained.REVISIONS})
    monkeypatch.setenv("DEVIT_WEIGHTS", str(tmp_path))
    with pytest.raises(devit.UserError, match=r"needs the weights .* of facebook/dinov2-small"):
        devit.load_bank(bank)


def test_a_bank_keeps_its_own_heads_when_the_shipped_ones_change(bank, tmp_path):
    old_bank = devit.load_bank(bank)
    key = next(key for key in old_bank.model.state if key.startswith("heads.") and key.endswith(".bias"))
    old_bias = old_bank.model.state[key] + 1
    old_model = replace(old_bank.model, state=old_bank.model.state | {key: old_bias})
    replace(old_bank, model=old_model).save(tmp_path / "old")
    assert torch.equal(devit.load_bank(tmp_path / "old", "devit-s").model.state[key], old_bias)


def test_building_never_overwrites_a_file_that_is_not_a_bank(examples):
    original_content = (examples / "annotations.json").read_bytes()
    with pytest.raises(devit.UserError, match="is not a devit bank"):
        devit.build_bank(examples, examples / "annotations.json")
    assert (examples / "annotations.json").read_bytes() == original_content
