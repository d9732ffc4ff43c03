"""The losses of the adapted proposer and the crop refiner. All boxes are xyxy, normalized to [0, 1]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from devit_model.backbones.owlvit import OWL_GRID_SIZE, get_patch_centers
from devit_model.models.devit_owl.fitted.crop_refiner import CropPredictions
from devit_model.models.labels import IGNORED, NEGATIVE
from devit_model.ops.boxes import compute_max_iou, get_box_centers, get_box_sizes
from devit_model.ops.vision import box_iou, generalized_box_iou_loss

# Patch sampling.
_SAMPLED_PATCH_COUNT = 256
_MAX_CENTER_OFFSET = 0.6  # In box sizes. A patch whose center is nearer to a box's center lies on that box.
_ON_BOX_PRIORITY = 0.7  # Added to a uniform random priority in [0, 1).

# Assignment of patches to objects.
_MATCHES_PER_OBJECT = 3
_MIN_SCORED_IOU = 0.1  # Below this IoU, a patch's class probability does not affect its assignment.
_DISTANCE_WEIGHT = 0.15
_MAX_WEIGHTED_DISTANCE = 5  # In object sizes.
_FAR_DISTANCE = 0.8  # Beyond this distance, in object sizes, a second penalty applies.
_OTHER_OBJECT_PENALTY = 2  # For a patch that matches another object better.

# The proposer's classification loss.
_IGNORED_IOU = 0.3  # A box with this IoU with an ignored region has no loss, unless it matches an annotated box.
_MATCH_IOU = 0.5
_SOFT_TARGET_SLOPE = 1.6  # The target of an unassigned patch, for each unit of IoU above `_MATCH_IOU`.
_MIN_ASSIGNED_TARGET = 0.15
_FOCAL_ALPHA = 0.75
_FOCAL_GAMMA = 1.5

# The crop refiner's loss.
_LABEL_SMOOTHING = 0.05
_MIN_QUALITY_IOU = 0.3  # The quality target rises from 0 to 1 over the IoU range that starts here.
_QUALITY_IOU_RANGE = 0.6
_FOREGROUND_IOU = 0.4
_BOX_DELTA_LOSS_WEIGHT = 2
_QUALITY_LOSS_WEIGHT = 2


def sample_patches(boxes: Tensor, labels: Tensor, grid_size: int = OWL_GRID_SIZE) -> Tensor:
    """Sample up to 256 of OWL-ViT's patches for a training step, which then learns nearly as much as from all.

    Args:
        boxes: Ground-truth boxes, shape [boxes, 4]. Patches on those that are not ignored are preferred.
        labels: Class indices, `IGNORED` or `NEGATIVE`, shape [boxes].
        grid_size: The number of patches along each side of the image.

    Returns:
        Patch indices, shape [patches].
    """
    annotated_boxes = boxes[labels != IGNORED]
    sizes = get_box_sizes(annotated_boxes).clamp(min=2 / grid_size)
    offsets = _compute_patch_offsets(get_patch_centers(boxes.device, grid_size), annotated_boxes, sizes)
    is_on_box = (offsets.abs().amax(2) < _MAX_CENTER_OFFSET).any(0)
    priorities = torch.rand(grid_size**2).to(boxes.device) + _ON_BOX_PRIORITY * is_on_box
    return priorities.topk(min(_SAMPLED_PATCH_COUNT, grid_size**2)).indices


def compute_proposer_loss(
    predicted_boxes: Tensor,
    logits: Tensor,
    patch_indices: Tensor,
    boxes: Tensor,
    labels: Tensor,
    grid_size: int = OWL_GRID_SIZE,
    confidences: Tensor | None = None,
) -> Tensor:
    """Compute the adapted proposer's loss on one image.

    It sums a focal loss of each score against its box's IoU, and the GIoU and L1 losses of the assigned boxes.

    Args:
        predicted_boxes: Shape [patches, 4].
        logits: Shape [patches, classes].
        patch_indices: The patches that were predicted, shape [patches].
        boxes: Ground-truth boxes, shape [boxes, 4].
        labels: Class indices, `IGNORED` or `NEGATIVE`, shape [boxes].
        grid_size: The number of patches along each side of the image.
        confidences: Scales each box's score targets and box losses, shape [boxes]. Default: 1.

    Returns:
        The scalar loss.
    """
    object_boxes = boxes[labels >= 0]
    object_labels = labels[labels >= 0]
    object_confidences = (torch.ones_like(boxes[:, 0]) if confidences is None else confidences)[labels >= 0]
    detached_boxes = predicted_boxes.detach().clamp(0, 1)
    probabilities = logits.detach().sigmoid()
    targets = torch.zeros_like(logits)
    loss_mask = compute_max_iou(detached_boxes, boxes[labels == IGNORED]) < _IGNORED_IOU
    loss_mask |= compute_max_iou(detached_boxes, boxes[labels != IGNORED]) > _MATCH_IOU
    box_loss = logits.new_zeros(())
    if len(object_boxes):
        ious = box_iou(object_boxes, detached_boxes).nan_to_num()  # [objects, patches]
        object_sizes = get_box_sizes(object_boxes).clamp(min=1 / grid_size)
        patch_centers = get_patch_centers(boxes.device, grid_size)[patch_indices]
        distances = _compute_patch_offsets(patch_centers, object_boxes, object_sizes).norm(dim=2)
        rows, object_indices = _assign_patches(ious, probabilities[:, object_labels].T, distances)

        best_ious, best_objects = ious.max(0)
        soft_targets = _SOFT_TARGET_SLOPE * (best_ious[:, None] - _MATCH_IOU).clamp(min=0)
        targets.scatter_(1, object_labels[best_objects, None], soft_targets * object_confidences[best_objects, None])
        flat_indices = rows * logits.shape[1] + object_labels[object_indices]
        assigned_confidences = object_confidences[object_indices]
        assigned_targets = assigned_confidences * ious[object_indices, rows].clamp(min=_MIN_ASSIGNED_TARGET)
        targets.view(-1).scatter_reduce_(0, flat_indices, assigned_targets, "amax")
        loss_mask[rows] = True

        assigned_boxes = predicted_boxes.index_select(0, rows)
        target_boxes = object_boxes[object_indices]
        l1_losses = ((assigned_boxes - target_boxes).abs() / object_sizes[object_indices].repeat(1, 2)).sum(1)
        box_loss = (2 * generalized_box_iou_loss(assigned_boxes, target_boxes) + l1_losses / 2) @ assigned_confidences

    # Boxes on an annotated negative keep their full weight.
    is_off_negatives = compute_max_iou(detached_boxes, boxes[labels == NEGATIVE]) < _MATCH_IOU
    is_background = (targets == 0) & is_off_negatives[:, None]
    weights = loss_mask[:, None] * torch.where(is_background, _FOCAL_ALPHA * probabilities**_FOCAL_GAMMA, 1)
    class_loss = F.binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum")
    match_count = _MATCHES_PER_OBJECT * max(len(object_boxes), 2)
    return (class_loss + box_loss) / match_count**0.5 / 3


def _compute_patch_offsets(patch_centers: Tensor, boxes: Tensor, sizes: Tensor) -> Tensor:
    """Compute each patch's offset from each box's center, in units of `sizes`: [boxes, patches, 2]."""
    return (patch_centers - get_box_centers(boxes)[:, None]) / sizes[:, None]


def _assign_patches(ious: Tensor, probabilities: Tensor, distances: Tensor) -> tuple[Tensor, Tensor]:
    """Assign each object its best patches. The arguments have the shape [objects, patches].

    Returns:
        The patch index and the object index of each match.
    """
    affinities = ious + probabilities.sqrt() * (ious > _MIN_SCORED_IOU) / 4
    # While no predicted box overlaps an object, the distance penalties assign it the nearest patches.
    far_penalties = (distances - _FAR_DISTANCE).clamp(min=0) / 2
    affinities -= _DISTANCE_WEIGHT * distances.clamp(max=_MAX_WEIGHTED_DISTANCE) + far_penalties
    affinities = affinities - _OTHER_OBJECT_PENALTY * (affinities < affinities.amax(0))
    patch_indices = affinities.topk(_MATCHES_PER_OBJECT).indices.flatten()
    return patch_indices, torch.arange(len(ious), device=ious.device).repeat_interleave(_MATCHES_PER_OBJECT)


def compute_crop_refiner_loss(
    predictions: CropPredictions, labels: Tensor, ious: Tensor, target_deltas: Tensor
) -> Tensor:
    """Compute the crop refiner's loss on a batch of crops.

    Args:
        predictions: The crop refiner's output.
        labels: The class of the object that each crop's box is compared with, shape [crops].
        ious: The IoU of each crop's box with that object, shape [crops].
        target_deltas: The `box_deltas` that would move each box onto that object, shape [crops, 4].

    Returns:
        The scalar loss.
    """
    class_losses = F.cross_entropy(predictions.class_logits, labels, reduction="none", label_smoothing=_LABEL_SMOOTHING)
    box_losses = (predictions.box_deltas - target_deltas).abs().sum(1)
    quality_targets = ((ious - _MIN_QUALITY_IOU) / _QUALITY_IOU_RANGE).clamp(0, 1)
    quality_loss = F.binary_cross_entropy_with_logits(predictions.quality_logits, quality_targets)
    foreground_losses = (class_losses + _BOX_DELTA_LOSS_WEIGHT * box_losses) * (ious > _FOREGROUND_IOU)
    return foreground_losses.mean() + _QUALITY_LOSS_WEIGHT * quality_loss
