import random

import pytest
import torch

from devit_model.backbones.owlvit import OWL_IMAGE_SIZE
from devit_model.models.labels import IGNORED, NEGATIVE
from devit_model.transforms.dihedral import DIHEDRAL_TRANSFORMS
from prototypes.fitting.mosaic import MosaicSampler
from prototypes.fitting.training_images import TrainingImage
from tests.prototypes.support.factories import make_sample

RED, GREEN, BLUE = range(3)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("size", [384, OWL_IMAGE_SIZE])
def test_the_boxes_of_a_mosaic_cover_their_objects(seed, size):
    image = torch.zeros(3, 300, 400, dtype=torch.uint8)
    image[RED, 60:120, 40:200] = 255
    image[BLUE, 200:260, 300:360] = 255
    sample = make_sample([0, NEGATIVE], [[40, 60, 200, 120], [300, 200, 360, 260]], image=image)
    images = [TrainingImage.from_support_sample(sample)]

    mosaic = MosaicSampler([(1, images)], DIHEDRAL_TRANSFORMS, size).sample(random.Random(seed))

    is_labeled = mosaic.labels != IGNORED
    assert is_labeled.any()
    for box, label in zip(mosaic.boxes[is_labeled], mosaic.labels[is_labeled], strict=True):
        x0, y0, x1, y1 = (box * size).round().long().tolist()
        pixels = mosaic.image[:, y0:y1, x0:x1]
        has_object_color = pixels[RED if label == 0 else BLUE] > pixels[GREEN] + 60.0
        assert has_object_color.float().mean() > 0.85  # A pasted object may hide a little of it.


@pytest.mark.parametrize("seed", range(4))
def test_a_small_object_is_pasted_several_times_and_every_copy_has_a_box(seed):
    image = torch.zeros(3, 300, 400, dtype=torch.uint8)
    image[RED, 0:20, 370:400] = 255  # In a corner, where its context is cut off.
    images = [TrainingImage.from_support_sample(make_sample([0], [[370, 0, 400, 20]], image=image))]

    mosaic = MosaicSampler([(1, images)], DIHEDRAL_TRANSFORMS, 384).sample(random.Random(seed))

    assert (mosaic.labels == 0).sum() >= 7
    is_uncovered = mosaic.image[RED] > mosaic.image[GREEN] + 60.0
    for x0, y0, x1, y1 in (mosaic.boxes * 384 + torch.tensor([-1, -1, 2, 2])).clamp(min=0).long().tolist():
        is_uncovered[y0:y1, x0:x1] = False
    assert not is_uncovered.any()
