"""Turn a student's predictions for every patch into candidates."""

import torch
from torch import Tensor

from devit_model.ops.boxes import get_box_sizes
from devit_model.ops.padding import gather_rows
from devit_model.ops.suppression import apply_box_voting, compute_nms_mask, decay_contained_scores
from devit_model.structures.detections import DetectionBatch

# Pairs of a patch and a class that enter NMS, per patch. Training lets three patches predict each object, so this
# covers a few classes of every object that the grid can resolve.
_PAIRS_PER_PATCH = 2


def select_candidates(boxes: Tensor, logits: Tensor, batch_size: int) -> DetectionBatch:
    """Apply NMS, box voting and the decay of contained boxes. No shape depends on a value.

    Args:
        boxes: Normalized to the image, shape [batch_size * patch_count, 4].
        logits: Shape [batch_size * patch_count, class_count].
        batch_size: The number of images.

    Returns:
        A padded, unsorted batch with normalized boxes.
    """
    boxes = boxes.unflatten(0, (batch_size, -1))
    logits = logits.unflatten(0, (batch_size, -1))
    _, patch_count, class_count = logits.shape
    pair_count = patch_count * min(class_count, _PAIRS_PER_PATCH)
    logits, pair_indices = logits.flatten(1).topk(pair_count)
    labels = pair_indices % class_count
    boxes = gather_rows(boxes.clamp(0, 1), pair_indices // class_count)
    keep_mask = compute_nms_mask(boxes, labels, (get_box_sizes(boxes) > 0).all(2))
    all_indices = torch.arange(pair_count, device=boxes.device).expand(batch_size, -1)
    boxes = apply_box_voting(boxes, logits, labels, all_indices)
    return DetectionBatch(boxes, decay_contained_scores(boxes, logits.sigmoid().where(keep_mask, 0), labels), labels)
