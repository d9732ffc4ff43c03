"""Non-maximum suppression (NMS), box voting, and the merging of test-time augmentation (TTA) results.

A candidate is a pair of a proposal and a class. In a padded batch, a score of 0 marks padding.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from devit_model.ops.boxes import compute_containment, compute_paired_iou
from devit_model.ops.capacity import get_capacity, has_static_shapes, record_length, record_overflow
from devit_model.ops.padding import gather_rows
from devit_model.ops.vision import batched_nms, box_iou, nms
from devit_model.structures.detections import DetectionBatch

NMS_IOU = 0.5
_LOGIT_EPS = 1e-7
_NMS_ITERATION_COUNT = 20
_LARGE_NMS_ITERATION_COUNT = 48
_LARGE_NMS_BOX_COUNT = 2048  # More boxes, such as an RPN's, form longer chains.
_REFINED_BOXES = "refined boxes"  # The name of a padded dimension.
# In an average of boxes, a box's weight is its odds, and in box voting also its IoU, raised to these powers.
_VOTE_ODDS_EXPONENT = 0.5
_VOTE_IOU_EXPONENT = 4
_CONTAINMENT_PENALTY = 0.7
# A box is a crowd if it contains at least this many boxes whose logits are within this margin of its logit.
_CROWD_MIN_MEMBER_COUNT = 20
_CROWD_LOGIT_MARGIN = 0.5
_CROWD_MIN_CONTAINMENT = 0.5


def compute_nms_mask(boxes: Tensor, labels: Tensor, valid_mask: Tensor, iou_threshold: float = NMS_IOU) -> Tensor:
    """Apply NMS within each image and class of a padded batch, in one kernel call.

    Args:
        boxes: Sorted by descending score, shape [batch_size, box_count, 4].
        labels: Class indices, shape [batch_size, box_count].
        valid_mask: False for padding, shape [batch_size, box_count].
        iou_threshold: A box is suppressed if its IoU with an earlier box that is kept exceeds this.

    Returns:
        Boolean tensor [batch_size, box_count], true for the valid boxes that are not suppressed.
    """
    if not valid_mask.numel():
        return valid_mask
    if has_static_shapes():
        return compute_static_nms_mask(boxes, labels, valid_mask, iou_threshold)
    # Each (image, class) group is offset to a disjoint coordinate range. In float32, the offsets would round the boxes.
    boxes = boxes.where(valid_mask[..., None], 0).double()
    batch_size = len(labels)
    group_ids = labels * batch_size + torch.arange(batch_size, device=labels.device)[:, None]
    offset_boxes = (boxes + group_ids[..., None] * (2 * boxes.abs().max() + 1)).flatten(0, 1)
    rank_scores = -torch.arange(len(offset_boxes), device=offset_boxes.device, dtype=offset_boxes.dtype)
    keep_indices = nms(offset_boxes, rank_scores, iou_threshold)
    keep_mask = valid_mask.new_zeros(len(offset_boxes)).index_fill_(0, keep_indices, True)
    return valid_mask & keep_mask.view_as(valid_mask)


def compute_static_nms_mask(
    boxes: Tensor, labels: Tensor, valid_mask: Tensor, iou_threshold: float = NMS_IOU
) -> Tensor:
    """Compute `compute_nms_mask`, with the same arguments, from a fixed sequence of dense tensor operations.

    Each iteration keeps the boxes that no box kept by the previous one suppresses (Cluster-NMS). The fixed point is the
    result of greedy NMS. A chain of suppressions that is too long to reach it is recorded as an overflow.
    """
    ranks = torch.arange(boxes.shape[1], device=boxes.device)
    ious = compute_paired_iou(boxes[:, :, None], boxes[:, None])  # [batch_size, earlier box, later box]
    is_conflict = (ious > iou_threshold) & (labels[:, :, None] == labels[:, None]) & (ranks[:, None] < ranks)
    conflicts = is_conflict.to(torch.float16 if boxes.is_cuda else torch.float32)
    is_large = boxes.shape[1] > _LARGE_NMS_BOX_COUNT
    keep_mask = valid_mask
    for _ in range(_LARGE_NMS_ITERATION_COUNT if is_large else _NMS_ITERATION_COUNT):
        previous_mask = keep_mask
        keep_mask = valid_mask & ((keep_mask[:, None].to(conflicts.dtype) @ conflicts)[:, 0] == 0)
    record_overflow(keep_mask != previous_mask)
    return keep_mask


def run_lazy_nms(
    scores: Tensor, labels: Tensor, predict_boxes: Callable[[slice], Tensor], max_counts: Tensor, chunk_size: int
) -> tuple[Tensor, Tensor]:
    """Apply NMS, and predict the boxes of only as many candidates as that needs.

    Scores do not depend on the refined boxes, so boxes are predicted in score order until enough remain after NMS.

    Args:
        scores: In descending order, shape [batch_size, candidate_count].
        labels: Class indices, shape [batch_size, candidate_count].
        predict_boxes: Returns the boxes [batch_size, slice length, 4] of a slice of every image's candidates.
        max_counts: The maximum number of detections for each image, shape [batch_size].
        chunk_size: The maximum length of a slice.

    Returns:
        The boxes [batch_size, processed_count, 4] of the first candidates, and the mask [batch_size, processed_count]
        of those to keep. The other boxes are zero.
    """
    batch_size = len(scores)
    candidate_counts = (scores > 0).sum(1)
    boxes = scores.new_zeros(batch_size, 0, 4)
    keep_mask = scores.new_zeros(batch_size, 0, dtype=torch.bool)

    def count_missing() -> Tensor:
        return (max_counts - keep_mask.sum(1)) * (candidate_counts > boxes.shape[1])

    def suppress_boxes() -> Tensor:
        end = boxes.shape[1]
        return compute_nms_mask(boxes, labels[:, :end], (scores[:, :end] > 0) & boxes.isfinite().all(2))

    if has_static_shapes():
        capacity = get_capacity(_REFINED_BOXES, scores.shape[1])
        slices = [slice(start, min(capacity, start + chunk_size)) for start in range(0, capacity, chunk_size)]
        boxes = torch.cat([boxes, *map(predict_boxes, slices)], 1)
        keep_mask = suppress_boxes()
        record_overflow(count_missing() > 0)
    else:
        max_candidate_count = int(candidate_counts.max())
        while (missing_count := int(count_missing().max())) > 0:
            slice_length = min(chunk_size, max(missing_count, chunk_size // 4))
            end = min(max_candidate_count, boxes.shape[1] + slice_length)
            boxes = torch.cat([boxes, predict_boxes(slice(boxes.shape[1], end))], 1)
            keep_mask = suppress_boxes()
        record_length(_REFINED_BOXES, boxes.shape[1])
    keep_mask = keep_mask & (keep_mask.cumsum(1) <= max_counts[:, None])
    return boxes.where(keep_mask[..., None], 0), keep_mask


def apply_box_voting(boxes: Tensor, logits: Tensor, labels: Tensor, keep_indices: Tensor) -> Tensor:
    """Average each box that NMS kept with the overlapping boxes of its class, weighted by score and IoU.

    Args:
        boxes: All candidates, shape [batch_size, box_count, 4].
        logits: Shape [batch_size, box_count].
        labels: Class indices, shape [batch_size, box_count].
        keep_indices: The boxes that NMS kept, shape [batch_size, keep_count].

    Returns:
        Shape [batch_size, keep_count, 4].
    """
    # [batch_size, keep_count, box_count]. A box always votes for itself, even if its area is zero.
    ious = box_iou(gather_rows(boxes, keep_indices), boxes).nan_to_num().scatter(2, keep_indices[..., None], 1)
    is_voter = (ious > NMS_IOU) & (gather_rows(labels, keep_indices)[..., None] == labels[:, None])
    log_weights = _VOTE_ODDS_EXPONENT * logits[:, None] + _VOTE_IOU_EXPONENT * ious.log()
    return log_weights.where(is_voter, -torch.inf).softmax(2) @ boxes


def merge_tta_detections(views: Sequence[DetectionBatch]) -> DetectionBatch:
    """Average the logits and boxes of matching detections from several augmented views of one image.

    Args:
        views: The detections of each view, all in the same coordinates. A view without a match for a detection
            contributes its lowest score. A view without any detections is ignored.

    Returns:
        The merged detections, sorted by descending score.
    """
    views = [view for view in views if len(view.labels)] or views[:1]
    if len(views) == 1:
        return views[0]
    candidates = DetectionBatch.concatenate(views)
    anchors = candidates[batched_nms(candidates.boxes, candidates.scores, candidates.labels, NMS_IOU)]
    view_logits = []
    view_boxes = []
    for view in views:
        is_match = (box_iou(anchors.boxes, view.boxes) > NMS_IOU) & (anchors.labels[:, None] == view.labels)
        match_scores, match_indices = (is_match * view.scores).max(1)
        view_logits.append(match_scores.clamp(min=view.scores.min()).logit(_LOGIT_EPS))
        view_boxes.append(view.boxes[match_indices].where(is_match.any(1, keepdim=True), anchors.boxes))
    logits = torch.stack(view_logits)  # [view_count, anchor_count]
    weights = (_VOTE_ODDS_EXPONENT * logits).softmax(0)[..., None]
    merged = DetectionBatch((weights * torch.stack(view_boxes)).sum(0), logits.mean(0).sigmoid(), anchors.labels)
    return merged[merged.scores.argsort(descending=True, stable=True)]


def decay_contained_scores(boxes: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
    """Lower the score of each box that lies inside a higher-scoring box of its class, since it is likely a part.

    A box around many boxes with nearly its score is a crowd, not an object with parts, and lowers no score.

    Args:
        boxes: Sorted by descending score, shape [..., box_count, 4].
        scores: Shape [..., box_count]. Padding stays 0.
        labels: Class indices, shape [..., box_count].

    Returns:
        The new scores, shape [..., box_count].
    """
    if not scores.numel():
        return scores
    logits = scores.logit(_LOGIT_EPS)
    # Pairwise tensors are [..., inner box, outer box].
    is_same_class = (labels[..., None] == labels[..., None, :]) & (scores[..., None, :] > 0)
    containment = compute_containment(boxes, boxes).where(is_same_class, 0).tril(-1)
    has_similar_score = logits[..., None] > logits[..., None, :] - _CROWD_LOGIT_MARGIN
    member_counts = ((containment > _CROWD_MIN_CONTAINMENT) & has_similar_score).sum(-2, keepdim=True)
    max_containment = containment.where(member_counts < _CROWD_MIN_MEMBER_COUNT, 0).amax(-1)
    return (logits + (1 - _CONTAINMENT_PENALTY * max_containment).log() / 2).sigmoid().where(scores > 0, 0)
