"""Match detections to held-out examples, and accumulate the matches of many samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from devit_model.ops.boxes import compute_containment, compute_max_iou
from devit_model.ops.vision import box_iou, nms
from devit_model.structures.detections import DetectionBatch
from prototypes.evaluation.average_precision import compute_mean_average_precision
from prototypes.structures.acceptance import SAME_OBJECT_IOU
from prototypes.support.samples import SupportSample

MATCH_IOU = 0.5
LOGIT_EPSILON = 1e-7  # Keeps the logit of a score of 0 or 1 finite.
_AP_IOU_THRESHOLDS = torch.linspace(0.5, 0.95, 10)
_IGNORED_CONTAINMENT = 0.6  # An unmatched detection is dropped if this fraction of it lies in an ignore region.


@dataclass(frozen=True)
class ValidationResult:
    """The detections in one sample whose objects were held out from the detector."""

    sample: SupportSample
    detections: DetectionBatch  # In order of descending score.
    match_ious: Tensor  # [detection_count]: the IoU with the matched object, or 0 for a false positive

    @classmethod
    def from_detections(cls, sample: SupportSample, detections: DetectionBatch) -> ValidationResult:
        """Match each object to the highest-scoring detection of its class for which it is the best match.

        Args:
            sample: The ground truth. Objects that were not held out must be ignore regions.
            detections: In the pixels of the encoder's input, in order of descending score.

        Returns:
            The matched detections, without those that lie in an ignore region and overlap no object.
        """
        same_class = detections.labels[:, None] == sample.labels
        # [detection_count, box_count + 1]; the extra column allows a sample without boxes.
        ious = F.pad(box_iou(detections.boxes, sample.boxes).nan_to_num() * same_class, (0, 1))
        best_ious, best_indices = ious.max(1)
        overlaps_object = best_ious >= MATCH_IOU
        is_duplicate = ((best_indices[:, None] == best_indices) & overlaps_object).tril(-1).any(1)
        in_ignore_region = (compute_containment(detections.boxes, sample.ignore_regions) > _IGNORED_CONTAINMENT).any(1)
        keep_mask = overlaps_object | ~in_ignore_region
        match_ious = best_ious * overlaps_object * ~is_duplicate
        return cls(sample, detections[keep_mask], match_ious[keep_mask])

    def keep_best_labels(self) -> ValidationResult:
        """Drop each detection that one of another class outscores on the same object, as acceptance does."""
        indices = nms(self.detections.boxes, self.detections.scores, SAME_OBJECT_IOU).sort().values
        return ValidationResult.from_detections(self.sample, self.detections[indices])

    def select_classes(self, class_mask: Tensor) -> ValidationResult:
        """Evaluate only the classes where the boolean `class_mask` [class_count] is true. Others' boxes are ignored."""
        class_mask = class_mask.to(self.sample.labels.device)
        is_other_object = self.sample.object_mask & ~class_mask[self.sample.labels.clamp(min=0)]
        keep_mask = class_mask[self.detections.labels]
        sample = self.sample.ignore_boxes(is_other_object)
        return ValidationResult(sample, self.detections[keep_mask], self.match_ious[keep_mask])

    @property
    def confirmed_false_positives(self) -> Tensor:
        """True for unmatched detections on a negative box or in a completely annotated image.

        Any other unmatched detection may be an unannotated object.
        """
        on_negative_box = compute_max_iou(self.detections.boxes, self.sample.negative_boxes) >= MATCH_IOU
        return (on_negative_box | self.sample.complete) & (self.match_ious == 0)


@dataclass(frozen=True)
class ValidationDetections:
    """The concatenated detections of many `ValidationResult`s, on the CPU."""

    logits: Tensor  # [detection_count]
    labels: Tensor  # [detection_count]
    match_ious: Tensor  # [detection_count]; 0 for a false positive
    confirmed_false_positives: Tensor  # [detection_count]
    object_counts: Tensor  # [class_count]: the number of held-out objects

    @classmethod
    def from_results(cls, results: Sequence[ValidationResult], class_count: int) -> ValidationDetections:
        """Concatenate `results`, of which there must be at least one, for a bank of `class_count` classes."""
        object_labels = torch.cat([result.sample.object_labels for result in results])
        return cls(
            logits=torch.cat([result.detections.scores.logit(LOGIT_EPSILON) for result in results]).cpu(),
            labels=torch.cat([result.detections.labels for result in results]).cpu(),
            match_ious=torch.cat([result.match_ious for result in results]).cpu(),
            confirmed_false_positives=torch.cat([result.confirmed_false_positives for result in results]).cpu(),
            object_counts=object_labels.bincount(minlength=class_count).cpu(),
        )

    @property
    def true_positives(self) -> Tensor:
        """True for the detections that match an object, shape [detection_count]."""
        return self.match_ious > 0

    def compute_ap(self) -> float:
        """Compute the non-interpolated AP, averaged over classes and the IoU thresholds 0.5 to 0.95."""
        return compute_mean_average_precision(
            self.logits.float().numpy(),
            self.labels.numpy(),
            (self.match_ious >= _AP_IOU_THRESHOLDS[:, None]).numpy(),
            self.object_counts.numpy(),
            interpolate=False,
        )
