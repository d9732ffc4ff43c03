"""Select one crop for each likely object, and share the crop's predictions among all candidates on that object."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from devit_model.config import ScoreFusionConfig
from devit_model.models.devit_owl.fitted.candidates import Candidates
from devit_model.models.devit_owl.fitted.components import CROP_SCORE_DEFAULTS, SCORE_COMPONENTS, make_weight_vector
from devit_model.ops.padding import compact_indices, gather_rows
from devit_model.ops.suppression import compute_nms_mask
from devit_model.ops.vision import box_iou
from devit_model.transforms.crops import compute_crop_extents, get_crop_batch_size, iterate_crop_batches
from devit_model.transforms.padded_crops import PaddedImages, get_pixel_bounds

_MIN_CROPS_PER_IMAGE = 10
_MAX_CROPS_PER_IMAGE = 400
_SAME_OBJECT_IOU = 0.7

CropSources = Sequence[Tensor] | PaddedImages  # The original uint8 images, each [3, height, width], or padded.


@dataclass(frozen=True)
class CropSelection:
    """The candidates of a batch, and which of them are cropped.

    Attributes:
        candidates: By descending first-stage logit.
        boxes: Their fused boxes in pixels of the resized images, shape [images, candidates, 4].
        crop_indices: The indices of the cropped candidates, shape [images, crops].
        valid_mask: False for the padding in `crop_indices`.
        images: The original uint8 images [3, height, width].
        scales: The factors from pixels of `images` to pixels of `boxes`, shape [images, 1, 4].
    """

    candidates: Candidates
    boxes: Tensor
    crop_indices: Tensor
    valid_mask: Tensor
    images: CropSources
    scales: Tensor

    @classmethod
    def select(
        cls, candidates: Candidates, fusion_config: ScoreFusionConfig, bounds: Tensor, images: CropSources
    ) -> "CropSelection":
        """Select crops by class-agnostic NMS on the first-stage logits.

        Args:
            candidates: The candidates of the batch.
            fusion_config: Its `crop_logit_threshold` applies to first-stage logits.
            bounds: The result of `get_image_bounds` for the resized images.
            images: The original uint8 images [3, height, width].
        """
        weights = make_weight_vector(fusion_config, candidates.score_components.device, first_stage_only=True)
        logits, order = candidates.compute_logits(weights).sort(dim=1, descending=True, stable=True)
        candidates = candidates.gather(order)
        boxes = candidates.compute_boxes(fusion_config)
        keep_mask = compute_nms_mask(boxes, torch.zeros_like(order), candidates.valid_mask, _SAME_OBJECT_IOU)
        ranks = keep_mask.cumsum(1)
        is_likely = (ranks <= _MIN_CROPS_PER_IMAGE) | (logits > fusion_config.crop_logit_threshold)
        crop_indices, valid_mask = compact_indices(keep_mask & is_likely & (ranks <= _MAX_CROPS_PER_IMAGE), "crops")
        original_bounds = images.bounds if isinstance(images, PaddedImages) else get_pixel_bounds(images)
        scales = bounds / original_bounds.to(bounds.device)[:, None]
        return cls(candidates, boxes, crop_indices, valid_mask, images, scales)

    def predict(self, network: Callable[[Tensor], Sequence[Tensor]], crop_size: int, context: float) -> list[Tensor]:
        """Run a network on the crops. Only with static shapes does it also run on the padding.

        Args:
            network: Maps uint8 crops [n, 3, crop_size, crop_size] to tensors [n, ...].
            crop_size: In pixels.
            context: The extent of a crop relative to its box.

        Returns:
            Each output of `network`, with the shape [images, crops, ...].
        """
        crop_boxes = gather_rows(self.boxes, self.crop_indices) / self.scales
        if isinstance(self.images, PaddedImages):
            crops = self.images.extract_crops(crop_boxes, crop_size, context).flatten(0, 1)
            batch_outputs = map(network, crops.split(get_crop_batch_size(crop_size, crops.device)))
            return [
                torch.cat(batches).unflatten(0, crop_boxes.shape[:2]) for batches in zip(*batch_outputs, strict=True)
            ]
        image_indices, columns = self.valid_mask.nonzero(as_tuple=True)
        images = [self.images[index] for index in image_indices.tolist()]
        boxes = crop_boxes[image_indices, columns]
        batch_outputs = map(network, iterate_crop_batches(images, boxes, crop_size, context))
        output_rows = self.valid_mask.flatten().cumsum(0).view_as(self.valid_mask) - 1
        return [torch.cat(batches)[output_rows] for batches in zip(*batch_outputs, strict=True)]

    def update_candidates(
        self, crop_scores: Mapping[str, Tensor], crop_labels: Tensor, crop_box_deltas: Tensor | None = None
    ) -> Candidates:
        """Give each candidate the predictions for the crop of its object.

        Args:
            crop_scores: Score components by name, each of shape [images, crops, classes] or [images, crops, 1].
            crop_labels: Each crop's predicted class, shape [images, crops].
            crop_box_deltas: Corrections in units of `compute_crop_extents`, shape [images, crops, 4].

        Returns:
            The updated candidates, followed by a new one for each crop's predicted class.
        """
        all_indices = torch.arange(self.boxes.shape[1], device=self.boxes.device).expand_as(self.candidates.labels)
        indices = torch.cat([all_indices, self.crop_indices], 1)
        candidates = self.candidates.gather(indices)
        boxes = gather_rows(self.boxes, indices)
        crop_boxes = gather_rows(self.boxes, self.crop_indices)
        ious, nearest_crops = (box_iou(boxes, crop_boxes).nan_to_num() * self.valid_mask[:, None]).max(2)
        has_crop = ious[..., None] > _SAME_OBJECT_IOU
        for name, scores in crop_scores.items():
            candidate_scores = gather_rows(scores, nearest_crops).where(has_crop, CROP_SCORE_DEFAULTS[name])
            candidates.score_components[..., SCORE_COMPONENTS.index(name)] = candidate_scores
        if crop_box_deltas is not None:
            extents = compute_crop_extents(crop_boxes / self.scales).repeat(1, 1, 2)
            corrected_boxes = crop_boxes + crop_box_deltas * extents * self.scales
            candidates = replace(
                candidates, box_deltas=(gather_rows(corrected_boxes, nearest_crops) - boxes) * has_crop
            )
        return replace(
            candidates,
            valid_mask=torch.cat([self.candidates.valid_mask, self.valid_mask], 1),
            labels=torch.cat([self.candidates.labels, crop_labels], 1),
        )
