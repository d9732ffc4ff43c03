"""Lower a student's scores in images that resemble none of its training images."""

import torch.nn.functional as F
from torch import Tensor

from devit_model.state_dicts import StateDict

DOMAIN_PREFIX = "domain"  # Of the keys in the bank's `fitted_state`.

_FLOOR_POSITION = 0.4  # Between the most similar unrelated image, at 0, and an atypical image of the domain, at 1.
_UNRELATED_PENALTY = 8  # In logits, for the most similar unrelated image.
_ATYPICAL_QUANTILE = 0.02


def compute_image_descriptors(embeddings: Tensor, batch_size: int) -> Tensor:
    """Average patch `embeddings` [batch_size * patch_count, width] into unit vectors [batch_size, width]."""
    return F.normalize(embeddings.unflatten(0, (batch_size, -1)).mean(1), dim=1)


def fit_domain_filter(descriptors: Tensor, unrelated_descriptors: Tensor) -> StateDict:
    """Place a similarity floor between a domain's images and unrelated ones.

    Args:
        descriptors: Of images that contain objects, shape [image_count, width].
        unrelated_descriptors: Of images that contain none, shape [unrelated_count, width].

    Returns:
        The state for `apply_domain_filter`. It is empty if the two sets overlap, as they do for everyday photographs.
    """
    if len(descriptors) < 2 or not len(unrelated_descriptors):
        return {}
    nearest_similarities = (descriptors @ descriptors.T).fill_diagonal_(-1).amax(1)
    unrelated_similarity = (unrelated_descriptors @ descriptors.T).max()
    margin = _FLOOR_POSITION * (nearest_similarities.quantile(_ATYPICAL_QUANTILE) - unrelated_similarity)
    if margin <= 0:
        return {}
    return {"descriptors": descriptors, "floor": unrelated_similarity + margin, "slope": _UNRELATED_PENALTY / margin}


def apply_domain_filter(logits: Tensor, embeddings: Tensor, batch_size: int, state: StateDict) -> Tensor:
    """Subtract each image's penalty from its logits.

    Args:
        logits: Shape [batch_size * patch_count, class_count].
        embeddings: Shape [batch_size * patch_count, width].
        batch_size: The number of images.
        state: The result of `fit_domain_filter`.

    Returns:
        The shape of `logits`.
    """
    if not state:
        return logits
    similarities = (compute_image_descriptors(embeddings, batch_size) @ state["descriptors"].T).amax(1)
    penalties = state["slope"] * (state["floor"] - similarities).clamp(min=0)
    return (logits.unflatten(0, (batch_size, -1)) - penalties[:, None, None]).flatten(0, 1)
