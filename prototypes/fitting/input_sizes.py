"""Reduce the input sizes of a bank's networks as far as the sizes of its example objects allow."""

from dataclasses import replace

import torch
from torch import Tensor

from devit_model.backbones.owlvit import OWL_PATCH_SIZE
from devit_model.config import ModelConfig
from devit_model.constants import PATCH_SIZE
from devit_model.ops.boxes import get_box_sizes
from prototypes.support.dataset import SupportSet

_MEASURED_IMAGE_COUNT = 200  # A larger support set is subsampled to about this size.
_MIN_OBJECT_COUNT = 20  # Fewer objects say too little about the smallest ones.
_SMALL_OBJECT_QUANTILE = 0.1
_CLOSE_UP_SIZE = 0.5  # Above this median size, the examples are close-ups, whose scale may not be the collection's.

# The patches that a small object must span along one side, and the choices for those along the image's long side.
# There are few choices, so that another example rarely invalidates cached features.
_PROPOSER_PATCHES_PER_OBJECT = 2.5
_PROPOSER_GRID_SIZES = (16, 20)
_BACKBONE_PATCHES_PER_OBJECT = 2
_BACKBONE_GRID_SIZES = (23, 32)
# Without fitting there are no full-resolution crops, so fine-grained classes depend on the details of these inputs.
# They must then still enlarge the images by this factor.
_MIN_UNFITTED_ENLARGEMENT = 1.5


def measure_examples(support_set: SupportSet) -> tuple[Tensor, int]:
    """Return the square root of each object's share of its image [object_count], and the longest image side."""
    sizes = []
    image_side = 0
    for index in range(0, len(support_set), max(1, len(support_set) // _MEASURED_IMAGE_COUNT)):
        support_image = support_set[index]
        height, width = support_image.image.pixels.shape[:2]
        sizes.append((get_box_sizes(torch.from_numpy(support_image.boxes)).prod(1) / (height * width)).sqrt())
        image_side = max(image_side, support_image.image.width, support_image.image.height)
    return torch.cat(sizes), image_side


def select_input_sizes(config: ModelConfig, object_sizes: Tensor, image_side: int, fit: bool) -> ModelConfig:
    """Select the smallest inputs in which the small examples still span a few patches.

    Args:
        config: A `devit_owl` model. Its sizes are the upper limits.
        object_sizes: From `measure_examples`.
        image_side: From `measure_examples`, in pixels.
        fit: Whether the bank will be fitted.

    Returns:
        `config` with the backbone's input size, and with the number of proposals, which sets that of the proposer.
    """
    if len(object_sizes) < _MIN_OBJECT_COUNT or object_sizes.median() > _CLOSE_UP_SIZE:
        return config
    small_size = float(object_sizes.quantile(_SMALL_OBJECT_QUANTILE))
    min_size = 0 if fit else _MIN_UNFITTED_ENLARGEMENT * image_side
    # Objects that need tiles are too small for any reduction of this input.
    for grid_size in _PROPOSER_GRID_SIZES:
        if grid_size * small_size >= _PROPOSER_PATCHES_PER_OBJECT and OWL_PATCH_SIZE * grid_size >= min_size:
            config = replace(config, proposals=min(config.proposals, grid_size**2))
    for grid_size in _BACKBONE_GRID_SIZES:
        size = PATCH_SIZE * grid_size
        # In a fitted bank, the adapted proposer and the crops provide the detail of smaller objects.
        is_fitted_limit = fit and grid_size == max(_BACKBONE_GRID_SIZES)
        if is_fitted_limit or (grid_size * small_size >= _BACKBONE_PATCHES_PER_OBJECT and size >= min_size):
            config = replace(config, min_size=min(config.min_size, size), max_size=min(config.max_size, size))
    return config
