import numpy as np
import pytest
import torch
import torch.nn.functional as F

from devit_model.errors import UserError
from devit_model.models.labels import IGNORED
from devit_model.models.student.domain_filter import apply_domain_filter, fit_domain_filter
from prototypes.bank.schema import DistillationReport
from prototypes.distillation.agreement import measure_agreement
from prototypes.distillation.distiller import check_agreement
from prototypes.distillation.sample_store import SampleStore
from prototypes.fitting.training_images import TrainingImage
from prototypes.images.decoding import DecodedImage
from prototypes.storage import StoragePath
from prototypes.structures.detections import Detections
from prototypes.unlabeled.diversity import iterate_diverse_indices
from prototypes.unlabeled.pseudo_labels import make_human_targets, make_pseudo_labels

CLASSES = ["cat", "dog"]
THRESHOLDS = dict.fromkeys(CLASSES, 0.5)
REPORT = DistillationReport(teacher="0", training_images=40, validation_images=10, steps=7, f1=0, speedup=1)


def get_box(index):
    return [10 * index, 0, 10 * index + 8, 8]


def make_candidates(*entries):
    records = [{"label": label, "score": score, "box": get_box(index)} for label, score, index in entries]
    return Detections.from_records(sorted(records, key=lambda record: -record["score"]), 1000, 100, CLASSES)


def make_image(labels):
    boxes = torch.tensor([get_box(index) for index in range(len(labels))]).reshape(-1, 4) / torch.tensor(
        [1000, 100] * 2
    )
    return TrainingImage(None, boxes, torch.tensor(labels, dtype=torch.long), torch.ones(len(labels)), True)


def test_only_clear_detections_are_labels_and_doubtful_ones_are_not_background():
    entries = [("cat", 0.9, 0), ("dog", 0.8, 0), ("dog", 0.6, 1), ("cat", 0.51, 2), ("cat", 0.4, 3), ("cat", 0.1, 4)]
    targets = make_pseudo_labels(make_candidates(*entries), THRESHOLDS)
    assert targets.labels.tolist() == [0, 1, IGNORED, IGNORED]
    assert (targets.boxes[:, 0] * 100).round().tolist() == [0, 1, 2, 3]
    assert 1 > targets.confidences[0] > targets.confidences[1] > 0.5


def test_an_image_without_candidates_is_background():
    assert make_pseudo_labels(make_candidates(), THRESHOLDS).boxes.shape == (0, 4)


def test_human_boxes_win_and_unmarked_objects_are_ignored():
    human_targets = make_human_targets(make_image([1]).boxes, [1])
    predicted = make_pseudo_labels(make_candidates(("cat", 0.9, 0), ("cat", 0.9, 1)), THRESHOLDS)
    assert human_targets.add_ignore_regions(predicted).labels.tolist() == [1, IGNORED]


@pytest.mark.parametrize("seed", range(5))
def test_a_diverse_sample_covers_rare_scenes_and_has_no_duplicates(seed):
    rng = np.random.default_rng(seed)
    scene_indices = np.array([0] * 200 + [1, 2, 3])
    descriptors = 255 * rng.random((4, 192))[scene_indices] + rng.normal(0, 0.01, (203, 192))
    indices = list(iterate_diverse_indices(np.concatenate([descriptors, descriptors]).astype(np.float32)))
    assert sorted(index % 203 for index in indices) == list(range(203))
    assert {scene_indices[index % 203] for index in indices[:5]} == {0, 1, 2, 3}


@pytest.mark.parametrize("tile_size", [None, 256])
def test_stored_boxes_cover_their_objects(tmp_path, tile_size):
    pixels = np.zeros((700, 1500, 3), np.uint8)
    pixels[300:330, 900:940] = 255
    targets = make_human_targets(torch.tensor([[900 / 1500, 300 / 700, 940 / 1500, 330 / 700]]), [1])
    store = SampleStore(StoragePath.from_url(tmp_path))
    store.write("human", "key", DecodedImage(pixels, 1500, 700), targets, tile_size)

    images = [image for image in store.read("human") if 1 in image.labels]
    assert images
    for image in images:
        stored_pixels = image.load_pixels()
        x0, y0, x1, y1 = (image.boxes[0] * torch.tensor(stored_pixels.shape[:0:-1] * 2)).round().long().tolist()
        assert stored_pixels[:, y0:y1, x0:x1].float().mean() > 230
        assert max(stored_pixels.shape) == (tile_size or 1024)


def test_thresholds_separate_each_class_from_its_false_positives():
    entries = [("cat", 0.7, index) for index in range(20)] + [("dog", 0.2, index) for index in range(20, 40)]
    entries += [("cat", 0.4, index) for index in range(50, 90)] + [("dog", 0.05, index) for index in range(50, 90)]
    entries.append(("cat", 0.9, 40))  # On an ignore region.
    agreement = measure_agreement([make_image([0] * 20 + [1] * 20 + [IGNORED])], [make_candidates(*entries)], 2)
    assert 0.4 < agreement.thresholds[0] < 0.7
    assert agreement.thresholds[1] < 0.2
    assert agreement.precisions.tolist() == agreement.recalls.tolist() == [1, 1]
    check_agreement(agreement, CLASSES, REPORT)


def test_a_student_that_misses_a_class_is_refused_with_its_figures():
    candidates = make_candidates(*[("cat", 0.7, index) for index in range(20)])
    agreement = measure_agreement([make_image([0] * 20 + [1] * 20)], [candidates], 2)
    with pytest.raises(UserError, match=r"after 7 steps.* is 0\.50 \(lowest: dog 0\.00, cat 1\.00\).*--allow-worse"):
        check_agreement(agreement, CLASSES, REPORT)


def test_a_student_is_refused_if_the_held_out_images_are_empty():
    with pytest.raises(UserError, match="accepts nothing in 10 held-out images"):
        check_agreement(measure_agreement([make_image([])], [make_candidates()], 2), CLASSES, REPORT)


def test_the_domain_filter_lowers_only_unfamiliar_images_and_needs_a_separable_domain():
    torch.manual_seed(0)
    descriptors = F.normalize(torch.eye(64)[0] + 0.02 * torch.randn(31, 64), dim=1)
    unrelated = F.normalize(torch.randn(11, 64), dim=1)
    state = fit_domain_filter(descriptors[:30], unrelated[:10])
    logits = apply_domain_filter(torch.zeros(2, 1), torch.stack([descriptors[30], unrelated[10]]), 2, state)
    assert logits[0] == 0
    assert logits[1] < -5
    assert fit_domain_filter(unrelated[:5], unrelated[4:]) == {}
