"""Rebuilds and extensions of a bank. All use the photograph of coins, so that it is encoded only once."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import devit
from devit_model.models.encoder import Encoder
from prototypes.structures.boxes import compute_box_iou
from prototypes.support.cache import EncoderCache
from tests.prototypes.support.factories import COIN_BOXES
from tests.tools import make_coco_annotations, open_sample_image, write_coco

pytestmark = pytest.mark.slow

COINS = [("coin", box) for box in COIN_BOXES]


@pytest.fixture(scope="module")
def cache():
    return EncoderCache()


@pytest.fixture(scope="module")
def build(tmp_path_factory, cache):
    """A function that builds a bank without fitting from pairs of a class name and a box on the coins."""

    def build_from_objects(objects, **options):
        directory = tmp_path_factory.mktemp("coins")
        open_sample_image("coins.png").save(directory / "coins.png")
        annotation_file = write_coco(directory, make_coco_annotations({"coins.png": objects}))
        return devit.build_bank(annotation_file, fit=False, cache=cache, **options)

    return build_from_objects


@pytest.fixture(scope="module")
def coin_bank(build):
    return build(COINS)


@pytest.fixture(scope="module")
def unannotated_boxes(coin_bank, detector):
    """The accepted coins that are not examples, as (x, y, width, height)."""
    example_corners = np.array([[x, y, x + width, y + height] for x, y, width, height in COIN_BOXES])
    boxes = detector.with_bank(coin_bank).detect(open_sample_image("coins.png")).boxes.tolist()
    boxes = [box for box in boxes if compute_box_iou(box, example_corners).max() < 0.1]
    return [[x0, y0, x1 - x0, y1 - y0] for x0, y0, x1, y1 in boxes]


def compute_best_iou(box, detections):
    x, y, width, height = box
    return compute_box_iou([x, y, x + width, y + height], detections.boxes).max(initial=0)


def test_five_annotated_coins_find_most_of_the_other_nineteen(unannotated_boxes):
    assert 15 <= len(unannotated_boxes) <= 21


def test_a_rebuild_with_a_cache_encodes_nothing_and_gives_the_same_bank(build, coin_bank, monkeypatch):
    monkeypatch.setattr(Encoder, "forward", lambda *arguments: pytest.fail("the encoder ran"))
    assert build(COINS).compute_fingerprint() == coin_bank.compute_fingerprint()


def test_an_exception_from_the_progress_callback_cancels_the_build(build, tmp_path):
    def cancel_build(stage, completed_count, total_count):
        if completed_count:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        build(COINS, out=tmp_path / "bank", progress=cancel_build)
    assert not (tmp_path / "bank").exists()


def test_a_rejected_box_is_gone_after_a_rebuild_and_the_examples_remain(build, unannotated_boxes, detector, tmp_path):
    build([*COINS, ("_negative", unannotated_boxes[0])], out=tmp_path / "bank")
    detections = detector.with_bank(devit.load_bank(tmp_path / "bank")).detect(open_sample_image("coins.png"))
    assert compute_best_iou(unannotated_boxes[0], detections) < 0.5
    assert all(compute_best_iou(box, detections) > 0.5 for box in COIN_BOXES)
    assert len(detections) >= 15


def test_adding_a_class_keeps_the_prototypes_and_thresholds_of_the_others(build, coin_bank, unannotated_boxes):
    bank = build([("token", box) for box in unannotated_boxes[:3]], base=coin_bank)
    assert [(record.name, record.examples) for record in bank.classes] == [("coin", 5), ("token", 3)]
    assert bank.classes[0] == coin_bank.classes[0]
    assert torch.equal(bank.prototypes.classes[0], coin_bank.prototypes.classes[0])
    assert bank.prototypes.classes[1].norm() == pytest.approx(1)
    assert len(bank.tiling_config.object_sides) == 2


def test_added_examples_join_their_class_and_a_repeated_one_counts_once(build, coin_bank, unannotated_boxes):
    bank = build([("COIN", unannotated_boxes[0]), ("COIN", COIN_BOXES[0])], base=coin_bank)
    assert [(record.name, record.examples) for record in bank.classes] == [("coin", 6)]
    assert not torch.equal(bank.prototypes.classes, coin_bank.prototypes.classes)


def test_negatives_accumulate_until_an_example_replaces_one(build, coin_bank, unannotated_boxes):
    bank = coin_bank
    for box in unannotated_boxes[:2]:
        bank = build([("_negative", box)], base=bank)
    assert bank.classes == coin_bank.classes
    assert len(bank.fitted_state["negatives.negatives"]) == 2
    assert len(build([("coin", unannotated_boxes[0])], base=bank).fitted_state["negatives.negatives"]) == 1


def test_a_base_that_cannot_be_extended_is_refused(build, coin_bank):
    with pytest.raises(devit.UserError, match="without its examples' features"):
        build(COINS, base=replace(coin_bank, instances={}))
    with pytest.raises(devit.UserError, match="omit --model"):
        build(COINS, base=coin_bank, model="devit-b")
    with pytest.raises(devit.UserError, match="relabel every example of the class 'coin'"):
        build([("token", box) for box in COIN_BOXES], base=coin_bank)


def test_a_bank_of_names_detects_without_examples(detector, build, tmp_path):
    devit.build_bank(names="money=coin, giraffe", out=tmp_path / "bank")
    bank = devit.load_bank(tmp_path / "bank")
    detections = detector.with_bank(bank).detect(open_sample_image("coins.png"))
    assert set(detections.labels) == {"money"}
    assert 18 <= len(detections) <= 26
    assert bank.model.config.min_size == 14  # The backbone does almost no work,
    expected = devit.Detector(bank, min_size=224).detect(open_sample_image("coins.png"))
    np.testing.assert_allclose(detections.boxes, expected.boxes, atol=0.01)  # and its size does not affect the result.
    with pytest.raises(devit.UserError, match="was built from names"):
        build(COINS, base=bank)
