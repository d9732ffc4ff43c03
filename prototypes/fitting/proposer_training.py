"""The training objective of the adapted proposer, which bank fitting and distillation share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from devit_model.backbones.owlvit import OWL_GRID_SIZE, OWL_IMAGE_SIZE, OwlProposer
from devit_model.models.devit_owl.fitted.adapted_proposer import AdaptedProposer
from devit_model.models.devit_owl.fitted.losses import compute_proposer_loss, sample_patches
from devit_model.structures.prototypes import Prototypes
from prototypes.fitting.training_images import MosaicSample

PROPOSER_LEARNING_RATES = {"adapters": 7.5e-4, "prototype_offsets": 2e-3, "bias": 2e-3, "readout": 3e-4}


def compute_mosaic_loss(
    proposer: AdaptedProposer, frozen_proposer: OwlProposer, prototypes: Prototypes, mosaics: Sequence[MosaicSample]
) -> Tensor:
    """Compute the mean loss of a batch. A single mosaic runs on a sample of its patches, which is cheaper on a CPU.

    Args:
        proposer: The adapters.
        frozen_proposer: The pretrained network that they adapt.
        prototypes: The class prototypes that the scores are relative to.
        mosaics: Training images of one size.

    Returns:
        The scalar loss.
    """
    device = proposer.bias.device
    images = torch.stack([mosaic.image for mosaic in mosaics])
    grid_size = OWL_GRID_SIZE * images.shape[-1] // OWL_IMAGE_SIZE
    patch_indices = torch.arange(grid_size**2)
    if len(mosaics) == 1:
        patch_indices = sample_patches(mosaics[0].boxes, mosaics[0].labels, grid_size)
    boxes, logits = proposer(frozen_proposer, images, prototypes, patch_indices.to(device))
    # The assignment consists of many small operations with data-dependent shapes, which are faster on the CPU.
    losses = [
        compute_proposer_loss(
            image_boxes, image_logits, patch_indices, mosaic.boxes, mosaic.labels, grid_size, mosaic.confidences
        )
        for mosaic, image_boxes, image_logits in zip(
            mosaics, boxes.cpu().chunk(len(mosaics)), logits.cpu().chunk(len(mosaics)), strict=True
        )
    ]
    return torch.stack(losses).mean()
