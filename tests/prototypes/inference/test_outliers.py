"""Score penalties for boxes that are unlike a class's examples."""

import json
from dataclasses import replace

import pytest
import torch

import devit
from devit_model.ops.outliers import (
    CLASS_CENTROIDS,
    MAX_AREA_FRACTIONS,
    MIN_SIMILARITIES,
    penalize_dissimilar_boxes,
    penalize_full_image_boxes,
)
from devit_model.structures.detections import DetectionBatch
from prototypes.images.tensors import to_tensor
from tests.tools import open_sample_image, write_coco

FULL_IMAGE = [0.0, 0.0, 0.99, 0.99]


def test_only_boxes_below_the_minimum_similarity_lose_score():
    features = torch.tensor([[[0.0, 1.0], [1.0, 0.1]]])  # One row of two patches.
    boxes = torch.tensor([[0.0, 0, 14, 14], [14, 0, 28, 14]])
    detections = DetectionBatch(boxes, torch.tensor([0.9, 0.6]), torch.tensor([0, 0]))
    statistics = {CLASS_CENTROIDS: torch.tensor([[1.0, 0.0]]), MIN_SIMILARITIES: torch.tensor([0.5])}
    penalized = penalize_dissimilar_boxes(detections, features, statistics)
    assert penalized.boxes.tolist() == boxes.flip(0).tolist()
    assert penalized.scores.tolist() == pytest.approx([0.6, 0], abs=1e-6)


@pytest.mark.parametrize(
    ("box", "max_area_fraction", "is_accepted"),
    [(FULL_IMAGE, 0.1, False), (FULL_IMAGE, 0.6, True), ([0.1, 0.1, 0.9, 0.9], 0.1, True)],
)
def test_full_image_box_is_accepted_only_for_a_class_with_a_large_example(box, max_area_fraction, is_accepted):
    detections = DetectionBatch(torch.tensor([box]), torch.tensor([0.99]), torch.tensor([0]))
    statistics = {MAX_AREA_FRACTIONS: torch.tensor([max_area_fraction])}
    assert (penalize_full_image_boxes(detections, torch.tensor([0.2]), statistics).scores.item() >= 0.2) == is_accepted


def test_unfitted_bank_of_faint_defects_accepts_nothing_in_unrelated_images(data, detector, tmp_path, monkeypatch):
    task = data / "tasks/deeppcb"
    document = json.loads((task / "support/annotations.json").read_text())
    document["images"] = document["images"][:3]
    image_ids = {image["id"] for image in document["images"]}
    document["annotations"] = [
        annotation for annotation in document["annotations"] if annotation["image_id"] in image_ids
    ]
    bank_file = tmp_path / "bank.safetensors"
    devit.build_bank(write_coco(tmp_path, document), bank_file, images=task / "support/images", fit=False)
    bank = devit.load_bank(bank_file)
    image = detector.load_image(open_sample_image("chelsea.png"))
    image_features = detector.get_stages().encoder([to_tensor(image)])
    monkeypatch.setattr(detector.get_stages().encoder, "forward", lambda images, **_: image_features)

    def count_accepted(*statistic_names):
        variant = detector.with_bank(
            replace(bank, fitted_state={name: bank.fitted_state[name] for name in statistic_names})
        )
        return len(variant.select_accepted(variant.candidates([image])[0], min_score=0.1))

    assert count_accepted() > 0
    assert count_accepted(CLASS_CENTROIDS, MIN_SIMILARITIES) == 0
    assert count_accepted(MAX_AREA_FRACTIONS) < count_accepted()
