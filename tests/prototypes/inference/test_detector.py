"""The detector, with real weights and a bank of the demo's examples."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.ops import box_iou

import devit
from devit_model.structures.detections import DetectionBatch
from jobs.demo import EXAMPLES
from prototypes.images.decoding import convert_pil_image
from prototypes.images.tensors import to_tensor
from prototypes.inference.engine import InferenceEngine
from tests.tools import encode_test_image, make_coco_annotations, open_sample_image, write_coco, write_files

COINS = open_sample_image("coins.png").copy()


@pytest.fixture(scope="module")
def make_detector(detector):
    """Create detectors with other settings, which share the session's pretrained networks."""
    return lambda bank=detector.bank, **settings: devit.Detector(bank, detector._engine.backbones, **settings)


@pytest.fixture(scope="module")
def small_bank(detector):
    """The bank with small inputs for both networks, for tests that do not depend on accuracy."""
    model = detector.bank.model
    config = replace(model.config, min_size=140, max_size=196, proposals=36)
    return replace(detector.bank, model=replace(model, record=model.record.model_copy(update={"config": config})))


@pytest.fixture(scope="module")
def coin_candidates(detector):
    return detector.detect(COINS, min_score=0)


@pytest.fixture(scope="module")
def coin_detections(detector, coin_candidates):
    return detector.select_accepted(coin_candidates)


@pytest.fixture(scope="module")
def coin_features(detector):
    return detector.get_stages().encoder([to_tensor(detector.load_image(COINS))])[0]


@pytest.fixture
def cache_coin_features(detector, coin_features, monkeypatch):
    """Skip the shared encoder, for a test that passes it only `COINS`."""
    monkeypatch.setattr(detector.get_stages().encoder, "forward", lambda images, **_: [coin_features] * len(images))


def compute_best_ious(detections, boxes):
    """Return the highest IoU of each of `boxes` with any of `detections`."""
    return box_iou(torch.tensor(boxes).float(), torch.from_numpy(detections.boxes)).amax(1)


def test_unannotated_coins_are_detected(coin_detections):
    assert set(coin_detections.labels) == {"coin"}
    assert 22 <= len(coin_detections) <= 25
    expected_boxes = [[84, 107, 122, 144], [315, 156, 380, 218], [92, 245, 136, 288]]
    assert (compute_best_ious(coin_detections, expected_boxes) > 0.75).all()


def test_wheels_are_detected_in_another_photograph(detector):
    detections = detector.detect(open_sample_image("motorcycle_right.png"))
    wheels = detections.where(np.array(detections.labels) == "wheel")
    assert len(wheels) >= 2
    assert (compute_best_ious(wheels, [[84, 235, 236, 403], [464, 279, 629, 452]]) > 0.7).all()


@pytest.mark.parametrize("name", ["chelsea.png", "rocket.jpg", "brick.png"])
def test_images_without_the_classes_get_no_detections(detector, name):
    assert detector.detect(open_sample_image(name)).labels == []


def test_boxes_refer_to_the_full_size_of_a_reduced_jpeg(detector):
    detections = detector.detect(encode_test_image(COINS.resize((3840, 3030)), "JPEG"), min_score=0.1)
    assert (detections.width, detections.height) == (3840, 3030)
    assert compute_best_ious(detections, [[3150, 1560, 3800, 2180]]) > 0.75


@pytest.mark.parametrize("size", [(1, 1), (10, 4000), (4000, 10)])
def test_extreme_sizes_give_finite_boxes_inside_the_image(detector, small_bank, size):
    candidates = detector.with_bank(small_bank).detect(Image.new("RGB", size, "gray"), min_score=0)
    assert (candidates.boxes >= 0).all()
    assert (candidates.boxes <= size * 2).all()
    assert np.isfinite(candidates.scores).all()


def test_batched_results_equal_single_image_results(small_bank):
    detector = devit.Detector(small_bank, precision="fp32")
    images = [open_sample_image(name) for name in ("motorcycle_left.png", "coins.png", "motorcycle_right.png")]
    detector.batch_size = len(images)
    for actual, image in zip(detector.detect_batch(iter(images), min_score=0), images, strict=True):
        expected = detector.detect(image, min_score=0)
        assert actual.labels == expected.labels
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.01)
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)


@pytest.mark.usefixtures("cache_coin_features")
def test_detect_batch_returns_accepted_detections_across_batches(make_detector, coin_detections):
    detector = make_detector()
    detector.batch_size = 2
    assert [len(detections) for detections in detector.detect_batch([COINS] * 3)] == [len(coin_detections)] * 3
    assert detector.detect_batch([]) == []


@pytest.mark.usefixtures("cache_coin_features")
def test_classifier_and_region_propagation_are_enabled_by_default(make_detector, coin_candidates):
    without_classifier = make_detector(classify=False).detect(COINS, min_score=0)
    without_propagation = make_detector(propagate=False).detect(COINS, min_score=0)
    assert np.abs(coin_candidates.scores[:20] - without_classifier.scores[:20]).max() > 0.005
    assert 0.7 < compute_best_ious(without_propagation, coin_candidates.boxes[:20].tolist()).mean() < 0.995


@pytest.mark.usefixtures("cache_coin_features")
def test_replace_prototypes_changes_only_the_new_detector(detector, coin_candidates):
    class_prototypes = detector.bank.prototypes.classes
    negated = detector.replace_prototypes(-class_prototypes).detect(COINS, min_score=0)
    assert negated.scores[:20].mean() < coin_candidates.scores[:20].mean()
    without_coins = detector.replace_prototypes(class_prototypes, torch.tensor([False, True, True, True]))
    assert "coin" not in without_coins.detect(COINS, min_score=0).labels
    assert detector.detect(COINS, min_score=0).records() == coin_candidates.records()


def test_images_are_decoded_with_the_bands_of_the_bank_unless_the_setting_overrides_them(detector, make_detector):
    pixels = np.array(open_sample_image("coffee.png").resize((30, 20)))
    data = encode_test_image(Image.fromarray(pixels))
    reversed_bank = replace(detector.bank, bands=(3, 2, 1))
    for image in (data, pixels):
        np.testing.assert_array_equal(detector.load_image(image).pixels, pixels)
        np.testing.assert_array_equal(detector.with_bank(reversed_bank).load_image(image).pixels, pixels[..., ::-1])
        overridden = make_detector(reversed_bank, bands="2").load_image(image)
        np.testing.assert_array_equal(overridden.pixels, pixels[..., [1, 1, 1]])


def test_crowded_image_is_not_limited_to_100_detections(detector, tmp_path):
    crowded_image = Image.fromarray(np.tile(np.asarray(COINS), (3, 2)))
    write_files(tmp_path, {"crowd.png": encode_test_image(crowded_image)})
    instances = [("coin", box) for box in EXAMPLES["coins.png"]["coin"]]
    examples = write_coco(tmp_path, make_coco_annotations({"crowd.png": instances}))
    detections = detector.with_bank(devit.build_bank(examples, fit=False)).detect(crowded_image)
    assert 115 <= len(detections) <= 150  # Of 144.


def test_tiling_detects_each_object_once_and_untruncated(make_detector):
    canvas = Image.new("L", (1000, 303), 70)
    for left in (100, 500):  # Coins lie across both tile boundaries.
        canvas.paste(COINS, (left, 0))
    detector = make_detector(tile=448)
    events = []
    (candidates,) = detector.candidates([convert_pil_image(canvas)], lambda *event: events.append(event))
    assert events[0] == ("Tiles", 0, 3)
    assert events[-1] == ("Tiles", 3, 3)
    boxes = torch.from_numpy(detector.select_accepted(candidates, min_score=0.3).boxes)
    assert 42 <= len(boxes) <= 50  # Of 48.
    assert box_iou(boxes, boxes).triu(1).max() < 0.3
    sizes = boxes[:, 2:] - boxes[:, :2]
    assert (sizes.amin(1) / sizes.amax(1)).min() > 0.7


def test_test_time_augmentation_adjusts_the_same_boxes(make_detector, coin_detections):
    averaged = make_detector(tta=2).detect(COINS)
    assert 0.85 < compute_best_ious(averaged, coin_detections.boxes[:15].tolist()).mean() < 0.999


@pytest.mark.usefixtures("cache_coin_features")
def test_masks_outline_the_objects_within_their_boxes(make_detector):
    detections = make_detector(masks=True, max_detections=6).detect(COINS)
    assert len(detections) == 6
    for (x0, y0, x1, y1), mask in zip(detections.boxes, detections.to_supervision().mask, strict=True):
        assert mask.sum() / ((x1 - x0) * (y1 - y0)) == pytest.approx(np.pi / 4, abs=0.12)  # Coins are round.
        assert mask[int(y0 + y1) // 2, int(x0 + x1) // 2]
        assert not mask[int(y0) + 1, int(x0) + 1]


def test_duplicate_class_name_does_not_shift_other_labels(detector):
    classes = detector.bank.classes
    detector = detector.with_bank(replace(detector.bank, classes=[classes[0], classes[0], *classes[2:]]))
    detections = DetectionBatch(torch.ones(4, 4), torch.ones(4), torch.arange(4))
    labels = detector.rescale_detections(detections, (8, 8), convert_pil_image(Image.new("RGB", (8, 8)))).labels
    assert labels == ["coin", "coin", "carton", "indicator"]


@pytest.mark.usefixtures("cache_coin_features")
def test_bank_with_1203_classes_detects_the_coins(detector):
    bank = detector.bank
    extra_count = 1203 - len(bank.classes)
    torch.manual_seed(0)

    def append_random_rows(rows):
        return torch.cat([rows, F.normalize(torch.randn(extra_count, rows.shape[1]), dim=1)])

    prototypes = replace(
        bank.prototypes,
        classes=append_random_rows(bank.prototypes.classes),
        embeddings=append_random_rows(bank.prototypes.embeddings),
    )
    extra_classes = [bank.classes[0].model_copy(update={"name": f"other {index}"}) for index in range(extra_count)]
    large_bank = replace(bank, classes=bank.classes + extra_classes, prototypes=prototypes, fitted_state={})
    detections = detector.with_bank(large_bank).detect(COINS)
    assert set(detections.labels) == {"coin"}
    assert len(detections) >= 20


@pytest.mark.parametrize(
    ("settings", "cause"), [({"tile": 50}, "at least 256"), ({"top_k": -2}, "top_k"), ({"topk": 2}, "topk")]
)
def test_invalid_settings_are_refused(make_detector, settings, cause):
    with pytest.raises(devit.UserError, match=cause):
        make_detector(**settings)


@pytest.mark.usefixtures("cache_coin_features")
def test_duplicate_classes_do_not_raise_the_candidate_limit(detector):
    def count_candidates(copy_count):
        bank = detector.bank
        prototypes = replace(
            bank.prototypes,
            classes=bank.prototypes.classes.repeat(copy_count, 1),
            embeddings=bank.prototypes.embeddings.repeat(copy_count, 1),
        )
        duplicated_bank = replace(bank, classes=bank.classes * copy_count, prototypes=prototypes, fitted_state={})
        (candidates,) = detector.with_bank(duplicated_bank)._engine([to_tensor(detector.load_image(COINS))])
        return len(candidates.labels)

    assert count_candidates(50) < 2 * max(count_candidates(1), 100)


@pytest.mark.usefixtures("cache_coin_features")
def test_detector_and_batch_step_accept_one_of_two_identical_classes(detector, make_detector):
    bank = detector.bank
    rows = [0, 0]
    prototypes = replace(
        bank.prototypes, classes=bank.prototypes.classes[rows], embeddings=bank.prototypes.embeddings[rows]
    )
    classes = [bank.classes[0], bank.classes[0].model_copy(update={"name": "token"})]
    duplicated_bank = replace(bank, classes=classes, prototypes=prototypes, fitted_state={})
    single_label = make_detector(duplicated_bank)
    multi_label = make_detector(duplicated_bank, multi_label=True)
    data = encode_test_image(COINS)
    (candidates,) = single_label.candidates([single_label.load_image(data)])

    accepted = single_label.select_accepted(candidates)
    assert 20 <= len(accepted) <= 25
    assert len(multi_label.select_accepted(candidates)) >= 40
    assert len(single_label.select_accepted(candidates, 0.2)) < len(multi_label.select_accepted(candidates, 0.2))
    assert single_label.select_accepted(candidates, min_score=0).records() == candidates.records()
    batch_step = devit.DetectBatch(duplicated_bank, _backbones=detector._engine.backbones)
    (records,) = batch_step({"bytes": np.array([data], object)})["detections"].to_pylist()
    assert records == accepted.records()


def test_banks_that_differ_in_input_sizes_share_the_networks(detector, small_bank):
    encoder = detector.with_bank(small_bank).get_stages().encoder
    (image_features,) = encoder([to_tensor(detector.load_image(COINS))])
    assert encoder.backbone is detector.get_stages().encoder.backbone
    assert (image_features.size, len(image_features.proposals.boxes)) == ((140, 182), 36)


def test_probe_tiles_are_computed_once(detector, monkeypatch):
    image_counts = []

    def detect_small_object(engine, images):
        image_counts.append(len(images))
        return [DetectionBatch(torch.tensor([[90.0, 90, 99, 99]]), torch.ones(1), torch.tensor([0])) for _ in images]

    monkeypatch.setattr(InferenceEngine, "__call__", detect_small_object)
    events = []
    detector.candidates([convert_pil_image(Image.new("RGB", (3000, 1500)))], lambda *event: events.append(event))
    _, completed_count, tile_count = events[-1]
    assert completed_count == tile_count > 3
    assert sum(image_counts) == 1 + tile_count


@pytest.mark.usefixtures("cache_coin_features")
def test_skipping_unlikely_pairs_does_not_change_the_accepted_detections(make_detector, coin_detections):
    detector = make_detector()
    detector._engine.model.heads.skip_unlikely_pairs(None)
    np.testing.assert_allclose(detector.detect(COINS).boxes, coin_detections.boxes, atol=0.5)
