"""A student with its preprocessing and acceptance rule, as one module that can be exported."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from devit_model.backbones.owlvit import OwlProposer
from devit_model.models.devit_owl.fitted.adapted_proposer import AdaptedProposer
from devit_model.models.student.domain_filter import apply_domain_filter
from devit_model.models.student.postprocessing import select_candidates
from devit_model.ops.capacity import use_static_shapes
from devit_model.ops.padding import gather_rows
from devit_model.ops.suppression import compute_nms_mask
from devit_model.state_dicts import StateDict
from devit_model.structures.prototypes import Prototypes

INPUT_NAME = "images"
OUTPUT_NAMES = ("image_indices", "boxes", "scores", "class_indices")


class StandaloneStudent(nn.Module):
    """Maps images to their accepted detections.

    Args:
        frozen_proposer: The pretrained network, in float32 on the CPU.
        proposer: The student's adapters and class head.
        prototypes: The student's classes.
        domain_state: The state of its domain filter.
        size: The student's input size in pixels.
        thresholds: Each class's score threshold, shape [class_count].
        same_object_iou: Of accepted boxes that overlap this much, only the best one is kept.
    """

    def __init__(
        self,
        frozen_proposer: OwlProposer,
        proposer: AdaptedProposer,
        prototypes: Prototypes,
        domain_state: StateDict,
        size: int,
        thresholds: Tensor,
        same_object_iou: float,
    ) -> None:
        super().__init__()
        self.frozen_proposer = frozen_proposer
        self.proposer = proposer
        self.prototypes = prototypes
        self.domain_state = domain_state
        self.size = size
        self.thresholds = thresholds
        self.same_object_iou = same_object_iou

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Detect in uint8 RGB `images` [batch_size, height, width, 3].

        Returns:
            The tensors of `OUTPUT_NAMES`, with one row per detection, by image and then by descending score. Boxes are
            x0, y0, x1, y1 in pixels of `images`.
        """
        batch_size, height, width, _ = images.shape
        pixels = images.permute(0, 3, 1, 2).float()
        # `resize_image` rounds to uint8 after each axis.
        for shape in ((height, self.size), (self.size, self.size)):
            pixels = F.interpolate(pixels, shape, mode="bicubic", antialias=True).round().clamp(0, 255)
        boxes, logits, _, embeddings = self.proposer(
            self.frozen_proposer, pixels, self.prototypes, with_embeddings=True
        )
        logits = apply_domain_filter(logits, embeddings, batch_size, self.domain_state)
        with use_static_shapes({}):
            candidates = select_candidates(boxes, logits, batch_size)
            scores, order = candidates.scores.topk(candidates.scores.shape[1])
            boxes = gather_rows(candidates.boxes, order)
            labels = gather_rows(candidates.labels, order)
            is_above_threshold = (scores >= self.thresholds[labels]) & (scores > 0)
            is_accepted = compute_nms_mask(boxes, torch.zeros_like(labels), is_above_threshold, self.same_object_iou)
        image_indices, indices = is_accepted.nonzero().unbind(1)
        x0, y0, x1, y1 = boxes[image_indices, indices].unbind(1)
        pixel_boxes = torch.stack([x0 * width, y0 * height, x1 * width, y1 * height], 1)
        return image_indices, pixel_boxes, scores[image_indices, indices], labels[image_indices, indices]
