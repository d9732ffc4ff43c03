import random
from dataclasses import replace

import torch

from devit_model.backbones.owlvit import OWL_IMAGE_SIZE
from devit_model.models.devit_owl.fitted.adapted_proposer import AdaptedProposer
from devit_model.ops.boxes import compute_max_iou, get_box_centers
from devit_model.transforms.preprocessing import resize_image
from prototypes.fitting.mosaic import MosaicSampler
from prototypes.fitting.proposer_training import PROPOSER_LEARNING_RATES, compute_mosaic_loss
from prototypes.fitting.training_images import TrainingImage
from prototypes.fitting.tuning import train_copy
from tests.prototypes.support.factories import encode_first_sample, get_encoder, write_coin_examples


def test_training_adapts_the_proposer_to_the_box_convention_of_the_examples(tmp_path, detector):
    sample = encode_first_sample(write_coin_examples(tmp_path), detector)
    enlarged_boxes = get_box_centers(sample.boxes).repeat(1, 2).lerp(sample.boxes, 1.3)
    sample = replace(sample, boxes=enlarged_boxes)
    frozen_proposer = get_encoder(detector).proposer
    prototypes = detector.bank.prototypes
    torch.manual_seed(0)
    initial_proposer = AdaptedProposer(frozen_proposer, len(prototypes.classes))
    sampler = MosaicSampler([(1, [TrainingImage.from_support_sample(sample)])], (0,), OWL_IMAGE_SIZE)
    rng = random.Random(0)

    def compute_loss(proposer):
        return compute_mosaic_loss(proposer, frozen_proposer, prototypes, [sampler.sample(rng)])

    trained_proposer = train_copy(initial_proposer, compute_loss, PROPOSER_LEARNING_RATES, 16, lambda: None)

    @torch.no_grad()
    def compute_mean_iou(proposer):
        images = resize_image(sample.image, OWL_IMAGE_SIZE, OWL_IMAGE_SIZE)[None]
        boxes, logits = proposer(frozen_proposer, images, prototypes)
        top_boxes = boxes[logits[:, 0].topk(30).indices]
        return compute_max_iou(sample.normalized_boxes[sample.object_mask], top_boxes).mean()

    assert compute_mean_iou(trained_proposer) > compute_mean_iou(initial_proposer) + 0.05
