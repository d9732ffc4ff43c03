from dataclasses import replace

import numpy as np
import pytest
import torch

import devit
from devit_model.backends.device import DeviceConfig
from devit_model.ops.boxes import compute_max_iou
from prototypes.builders.devit_owl import is_proposer_adequate
from prototypes.fitting import adapted_proposer
from prototypes.images.decoding import convert_pil_image
from prototypes.validation.results import ValidationDetections
from tests.prototypes.support.factories import COIN_BOXES, encode_first_sample, write_coin_examples
from tests.simulated_device import DEVICE, SimulatedDevice
from tests.tools import THREE_COINS, make_coco_annotations, open_sample_image, run_devit, write_coco, write_three_coins

pytestmark = pytest.mark.slow

EFFORT = 0.03  # A few steps of each stage.


@pytest.fixture(scope="module")
def padded_examples(tmp_path_factory):
    """Coins whose boxes have a margin, unlike those of the frozen proposer."""
    boxes = [[x - 0.16 * width, y - 0.16 * height, 1.32 * width, 1.32 * height] for x, y, width, height in COIN_BOXES]
    return write_coin_examples(tmp_path_factory.mktemp("coins"), boxes)


@pytest.fixture(scope="module")
def build_process(padded_examples):
    process = run_devit(
        "bank", "build", padded_examples, "--out", padded_examples.with_name("bank"), "--effort", EFFORT
    )
    assert process.returncode == 0, process.stderr
    return process


@pytest.fixture(scope="module")
def fitted_bank_file(padded_examples, build_process):
    return padded_examples.with_name("bank")


def test_the_default_build_fits_and_reports_its_progress_and_components(build_process, fitted_bank_file):
    assert "Training the proposer's LoRA adapters" in build_process.stderr
    for expected_text in ("fitted with effort", "Precision", "second look", "tuned scores"):
        assert expected_text in build_process.stdout
    assert devit.load_bank(fitted_bank_file).fitted_state["adapted_proposer.adapters.0.qkv.up"].any()
    assert fitted_bank_file.stat().st_size < 25e6


def test_fitting_is_deterministic(fitted_bank_file, padded_examples):
    expected_fingerprint = devit.load_bank(fitted_bank_file).compute_fingerprint()
    assert devit.build_bank(padded_examples, effort=EFFORT).compute_fingerprint() == expected_fingerprint


@pytest.mark.parametrize(("frozen_ap_advantage", "is_used"), [(0.01, True), (0.1, False)])
def test_the_adapted_proposer_is_dropped_only_if_its_short_trial_is_clearly_worse(
    frozen_ap_advantage, is_used, tmp_path, detector, monkeypatch
):
    validate_frozen_proposer = adapted_proposer._validate_frozen_proposer

    def validate_with_advantage(*arguments):
        frozen_state, _ = validate_frozen_proposer(*arguments)
        return frozen_state, 0.5 + frozen_ap_advantage

    monkeypatch.setattr(ValidationDetections, "compute_ap", lambda detections: 0.5)
    monkeypatch.setattr(adapted_proposer, "_validate_frozen_proposer", validate_with_advantage)
    bank = devit.build_bank(write_three_coins(tmp_path), effort=0.01)
    assert ("tuned proposer", is_used) in [(choice.part, choice.used) for choice in bank.validation_report.choices]
    assert any(key.startswith("adapted_proposer.") for key in bank.fitted_state) == is_used
    detections = detector.with_bank(bank).detect(tmp_path / "coins.png", min_score=0)
    assert compute_max_iou(torch.tensor(THREE_COINS).float(), torch.from_numpy(detections.boxes[:3])).min() > 0.7


def test_a_single_example_is_fitted_only_if_the_frozen_proposer_misses_it(tmp_path, detector):
    annotation_file = write_coin_examples(tmp_path, COIN_BOXES[:1])
    assert devit.build_bank(annotation_file).fusion_config is None
    sample = encode_first_sample(annotation_file, detector)
    tiny_object_sample = replace(sample, boxes=torch.tensor([[300.0, 2, 304, 6]]), labels=torch.tensor([0]))
    assert not is_proposer_adequate([tiny_object_sample])


def test_a_fitted_bank_detects_the_unannotated_instances_and_nothing_in_an_unrelated_image(fitted_bank_file, detector):
    fitted_detector = detector.with_bank(devit.load_bank(fitted_bank_file))
    assert 18 <= len(fitted_detector.detect(open_sample_image("coins.png"))) <= 26
    assert len(fitted_detector.detect(open_sample_image("chelsea.png"))) == 0
    assert fitted_detector._engine.backbones is detector._engine.backbones


def test_a_class_added_to_a_fitted_bank_does_not_change_the_fitted_class(fitted_bank_file, detector, tmp_path):
    image = open_sample_image("chelsea.png")
    image.save(tmp_path / "cat.png")
    annotation_file = write_coco(tmp_path, make_coco_annotations({"cat.png": [("eye", [135, 85, 75, 65])]}))
    base = devit.load_bank(fitted_bank_file)
    extended = devit.build_bank(annotation_file, base=base)
    expected, actual = (detector.with_bank(bank).detect(image, min_score=0) for bank in (base, extended))
    coin_scores = actual.scores[np.array(actual.labels) == "coin"]
    np.testing.assert_allclose(coin_scores, expected.scores[: len(coin_scores)], atol=1e-4)
    assert actual.labels[0] == "eye"
    assert actual.scores[0] >= extended.classes[1].threshold


def test_batched_inference_on_another_device_matches_single_images_on_the_cpu(fitted_bank_file, monkeypatch):
    images = [convert_pil_image(open_sample_image(name).resize((200, 100))) for name in ("coins.png", "chelsea.png")]
    cpu_detector = devit.Detector(fitted_bank_file, precision="fp32")
    expected_results = [cpu_detector.candidates([image])[0] for image in images]
    interpolate = torch.nn.functional.interpolate

    def interpolate_as_on_cpu(batch, *args, **kwargs):
        """The CPU resizes images in uint8. Other devices use floats, which round differently."""
        return interpolate(batch.byte() if kwargs.get("antialias") else batch, *args, **kwargs).to(batch.dtype)

    monkeypatch.setattr(DeviceConfig, "select", lambda *options: DeviceConfig(DEVICE, torch.float32))
    monkeypatch.setattr(torch.nn.functional, "interpolate", interpolate_as_on_cpu)
    with SimulatedDevice():
        actual_results = devit.Detector(fitted_bank_file).candidates(images)

    for expected, actual in zip(expected_results, actual_results, strict=True):
        assert actual.labels == expected.labels
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)
        np.testing.assert_allclose(actual.boxes[:5], expected.boxes[:5], atol=0.05)
