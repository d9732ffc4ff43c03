"""Extract crops with static shapes. Resampling is separable, so a crop is the product of an image and two matrices."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from devit_model.backends.device import copy_to_device
from devit_model.ops.capacity import get_capacity, record_length
from devit_model.transforms.crops import MIN_SCALE_WITHOUT_ANTIALIASING, compute_crop_geometry
from devit_model.transforms.preprocessing import FILL_VALUE

_IMAGE_SIDE = "image side"  # The name of a padded dimension.
_MAX_IMAGE_SIDE = 2048  # In pixels. The cost of a crop grows with the area of the padded image.
_CUBIC_COEFFICIENT = -0.5  # Of PyTorch's antialiased bicubic filter.


def get_pixel_bounds(images: Sequence[Tensor]) -> Tensor:
    """Return the width, height, width and height [images, 4] of `images` [3, height, width], on their device."""
    sizes = [(image.shape[2], image.shape[1]) for image in images]
    if (max_side := max(map(max, sizes))) <= _MAX_IMAGE_SIDE:
        record_length(_IMAGE_SIDE, max_side)
    return copy_to_device(torch.tensor(sizes, dtype=torch.float32).repeat(1, 2), images[0].device)


@dataclass(frozen=True)
class PaddedImages:
    """Images of any sizes, each in the top left corner of a square.

    Attributes:
        pixels: uint8, shape [images, 3, side, side].
        bounds: The result of `get_pixel_bounds`, shape [images, 4].
    """

    pixels: Tensor
    bounds: Tensor

    @classmethod
    def create(cls, images: Sequence[Tensor]) -> "PaddedImages | None":
        """Pad uint8 `images` [3, height, width], inside `use_static_shapes`. None if one of them is too large."""
        side = max(get_capacity(_IMAGE_SIDE, _MAX_IMAGE_SIDE), *(max(image.shape[1:]) for image in images))
        if side > _MAX_IMAGE_SIDE:
            return None
        pixels = images[0].new_zeros(len(images), 3, side, side)
        for index, image in enumerate(images):
            pixels[index, :, : image.shape[1], : image.shape[2]] = image
        return cls(pixels, get_pixel_bounds(images))

    def extract_crops(self, boxes: Tensor, crop_size: int, context: float) -> Tensor:
        """Compute `crops.extract_crops`, except that no intermediate result is rounded to uint8.

        Args:
            boxes: In pixels, shape [images, boxes, 4].
            crop_size: The side of a crop in pixels.
            context: The extent of a crop relative to its box.

        Returns:
            uint8, shape [images, boxes, 3, crop_size, crop_size].
        """
        dtype = torch.float16 if self.pixels.is_cuda else torch.float32
        crops = []
        for pixels, bounds, image_boxes in zip(self.pixels, self.bounds, boxes, strict=True):  # This bounds memory.
            starts, ends, scales, positions = compute_crop_geometry(image_boxes, bounds[:2], crop_size, context)
            matrices = _make_resampling_matrices(starts, ends, scales, positions, pixels.shape[-1]).to(dtype)
            rows = torch.einsum("nyh,chw->ncyw", matrices[:, 1], pixels.to(dtype))
            image_crops = (rows.flatten(1, 2) @ matrices[:, 0].mT).unflatten(1, (3, crop_size))
            is_inside = positions.abs() <= 1
            is_inside_image = is_inside[:, 1, None, :, None] & is_inside[:, 0, None, None, :]
            crops.append(image_crops.round().clamp(0, 255).byte().where(is_inside_image, FILL_VALUE))
        return torch.stack(crops)


def _make_resampling_matrices(starts: Tensor, ends: Tensor, scales: Tensor, positions: Tensor, side: int) -> Tensor:
    """Convert the result of `compute_crop_geometry` to weights [boxes, 2 (x, y), crop_size, `side`].

    A window is reduced with an antialiased bicubic filter, and the result is sampled bilinearly.
    """
    lengths = ends - starts
    is_reduced = scales.amin(1, keepdim=True) < MIN_SCALE_WITHOUT_ANTIALIASING
    reduced_lengths = (lengths * scales.clamp(max=1)).round().clamp(min=1).where(is_reduced, lengths)[..., None]
    # In pixels of the reduced window, shape [boxes, 2, crop_size].
    coordinates = (((positions + 1) * reduced_lengths - 1) / 2).clamp(min=0).minimum(reduced_lengths - 1)
    lower_indices = coordinates.floor()
    upper_indices = (lower_indices + 1).minimum(reduced_lengths - 1)
    pixel_centers = torch.arange(side, device=starts.device) + 0.5 - starts[..., None]  # [boxes, 2, side]
    is_in_window = (pixel_centers > 0) & (pixel_centers < lengths[..., None])
    pixel_coordinates = pixel_centers * reduced_lengths / lengths[..., None] - 0.5

    def compute_filters(indices: Tensor) -> Tensor:
        weights = _compute_cubic_weights((pixel_coordinates[:, :, None] - indices[..., None]).abs())
        weights = weights * is_in_window[:, :, None]
        return weights / weights.sum(-1, keepdim=True)

    return compute_filters(lower_indices).lerp(compute_filters(upper_indices), (coordinates - lower_indices)[..., None])


def _compute_cubic_weights(distances: Tensor) -> Tensor:
    distances = distances.clamp(max=2)
    near_weights = ((_CUBIC_COEFFICIENT + 2) * distances - (_CUBIC_COEFFICIENT + 3)) * distances.square() + 1
    return near_weights.where(distances < 1, _CUBIC_COEFFICIENT * (distances - 1) * (distances - 2).square())
