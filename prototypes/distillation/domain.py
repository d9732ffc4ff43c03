"""Add the domain filter to a trained student."""

import random
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from devit_model.backbones.owlvit import EMBEDDING_WIDTH
from devit_model.backends.device import DeviceConfig
from devit_model.models.student.domain_filter import DOMAIN_PREFIX, compute_image_descriptors, fit_domain_filter
from devit_model.models.student.model import load_adapted_proposer, load_frozen_proposer
from devit_model.state_dicts import add_key_prefix
from devit_model.transforms.preprocessing import resize_image
from prototypes.bank.bank import Bank
from prototypes.distillation.sample_store import SampleStore
from prototypes.fitting.training_images import TrainingImage
from prototypes.progress import ProgressCallback, track_progress

_MAX_IMAGE_COUNT = 128


@torch.no_grad()
def add_domain_filter(bank: Bank, store: SampleStore, device_config: DeviceConfig, progress: ProgressCallback) -> Bank:
    """Fit the filter on the training images that contain objects, against the unrelated ones.

    Args:
        bank: The trained student.
        store: Its images.
        device_config: Where to run it.
        progress: The progress callback.

    Returns:
        The student, with a filter if its domain can be told from the unrelated images.
    """
    frozen_proposer = load_frozen_proposer(bank.model.state, device_config)
    proposer = load_adapted_proposer(frozen_proposer, bank.fitted_state, len(bank.classes)).requires_grad_(False)
    proposer.merge_adapters(frozen_proposer)
    prototypes = bank.prototypes.to(device_config.device)
    size = bank.model.config.max_size

    def describe_images(images: Sequence[TrainingImage], stage_name: str) -> Tensor:
        descriptors = [torch.zeros(0, EMBEDDING_WIDTH)]
        for image in track_progress(images, len(images), stage_name, progress):
            pixels = resize_image(image.load_pixels(), size, size)[None]
            *_, embeddings = proposer(frozen_proposer, pixels, prototypes, with_embeddings=True)
            descriptors.append(compute_image_descriptors(embeddings, 1).cpu())
        return torch.cat(descriptors)

    images = [image for image in (*store.read("human"), *store.read("pseudo")) if (image.labels >= 0).any()]
    images = random.Random(0).sample(images, min(len(images), _MAX_IMAGE_COUNT))
    # An image in which the teacher detects something is not unrelated.
    unrelated_images = [image for image in store.read("unrelated") if not len(image.labels)]
    state = fit_domain_filter(
        describe_images(images, "Describing the domain"), describe_images(unrelated_images, "Describing other domains")
    )
    return replace(bank, fitted_state=bank.fitted_state | add_key_prefix(DOMAIN_PREFIX, state))
