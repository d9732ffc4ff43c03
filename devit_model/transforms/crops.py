"""Extract square crops around boxes, with some surrounding context."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from devit_model.constants import PATCH_SIZE
from devit_model.ops.boxes import get_box_centers, get_box_sizes
from devit_model.transforms.preprocessing import FILL_VALUE, resize_image

CROP_CONTEXT = 1.5  # The default size of the cropped region, as a multiple of the box's extent.
_CPU_BATCH_TOKEN_COUNT = 1200
_GPU_BATCH_TOKEN_COUNT = 1 << 16
_MIN_EXTENT_PIXELS = 4
_MAX_ASPECT_RATIO = 3  # A more elongated box is widened to this ratio, which limits the distortion of its crop.
MIN_SCALE_WITHOUT_ANTIALIASING = 0.7


def get_crop_batch_size(crop_size: int, device: torch.device) -> int:
    """Return how many crops of `crop_size` × `crop_size` pixels go into one backbone pass on `device`."""
    batch_token_count = _CPU_BATCH_TOKEN_COUNT if device.type == "cpu" else _GPU_BATCH_TOKEN_COUNT
    return max(1, batch_token_count // (crop_size // PATCH_SIZE) ** 2)


def compute_crop_extents(boxes: Tensor) -> Tensor:
    """Compute the width and height that a crop with a context of 1 covers.

    Args:
        boxes: In pixels, shape [..., box_count, 4].

    Returns:
        The box sizes, enlarged where a box is tiny or elongated, shape [..., box_count, 2].
    """
    box_sizes = get_box_sizes(boxes).clamp(min=_MIN_EXTENT_PIXELS)
    return box_sizes.maximum(box_sizes.amax(-1, keepdim=True) / _MAX_ASPECT_RATIO)


def compute_crop_geometry(
    boxes: Tensor, image_sizes: Tensor, crop_size: int, context: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Locate the window of each crop: its region, rounded outward to whole pixels and clipped to the image.

    Args:
        boxes: In pixels, shape [box_count, 4].
        image_sizes: The width and height of each box's image, shape [box_count, 2].
        crop_size: The side of a crop in pixels.
        context: The size of the region, as a multiple of `compute_crop_extents`.

    Returns:
        The windows' starts and ends in pixels, and the scales from image to crop, each [box_count, 2 (x, y)]; and the
        sampling positions [box_count, 2, crop_size], which run from -1 to 1 across the window.
    """
    region_sizes = context * compute_crop_extents(boxes)
    region_starts = get_box_centers(boxes) - region_sizes / 2
    window_starts = region_starts.floor().clamp(min=0).minimum(image_sizes - 1)
    window_ends = (region_starts + region_sizes).ceil().clamp(min=1).minimum(image_sizes)
    pixel_centers = (torch.arange(crop_size, device=boxes.device) + 0.5) / crop_size
    positions = (region_starts - window_starts)[..., None] + region_sizes[..., None] * pixel_centers
    positions = positions / (window_ends - window_starts)[..., None] * 2 - 1
    return window_starts, window_ends, crop_size / region_sizes, positions


def iterate_crop_batches(
    images: Sequence[Tensor], boxes: Tensor, crop_size: int, context: float = CROP_CONTEXT
) -> Iterator[Tensor]:
    """Yield `extract_crops(images, boxes, crop_size, context)` in batches of `get_crop_batch_size` crops."""
    batch_size = get_crop_batch_size(crop_size, boxes.device)
    for start in range(0, len(boxes), batch_size):
        end = start + batch_size
        yield extract_crops(images[start:end], boxes[start:end], crop_size, context)


def extract_crops(images: Sequence[Tensor], boxes: Tensor, crop_size: int, context: float = CROP_CONTEXT) -> Tensor:
    """Resample the region around each box to a square.

    Args:
        images: The uint8 image [3, height, width] of each box.
        boxes: In pixels, shape [box_count, 4].
        crop_size: The side of a crop in pixels.
        context: The size of the region, as a multiple of `compute_crop_extents`.

    Returns:
        uint8, shape [box_count, 3, crop_size, crop_size], on the device of `boxes`. Pixels outside the image have
        `FILL_VALUE`.
    """
    image_sizes = boxes.new_tensor([(image.shape[2], image.shape[1]) for image in images])
    window_starts, window_ends, scales, positions = compute_crop_geometry(boxes, image_sizes, crop_size, context)
    # [box_count, crop_size, crop_size, 2]
    grids = torch.stack(torch.broadcast_tensors(positions[:, 0, None, :], positions[:, 1, :, None]), -1)

    crops = boxes.new_empty(len(boxes), 3, crop_size, crop_size)
    geometries = torch.cat([window_starts, window_ends, scales], 1).tolist()  # One host transfer.
    for index, (image, (x0, y0, x1, y1, scale_x, scale_y)) in enumerate(zip(images, geometries, strict=True)):
        window = image[:, int(y0) : int(y1), int(x0) : int(x1)].to(boxes.device)
        if min(scale_x, scale_y) < MIN_SCALE_WITHOUT_ANTIALIASING:
            height = max(1, round((y1 - y0) * min(scale_y, 1)))
            width = max(1, round((x1 - x0) * min(scale_x, 1)))
            window = resize_image(window, height, width)
        crops[index] = F.grid_sample(
            window[None].float(), grids[index, None], padding_mode="border", align_corners=False
        )[0]
    is_inside_image = (grids.abs() <= 1).all(-1)[:, None]
    return crops.round_().byte().where(is_inside_image, FILL_VALUE)
