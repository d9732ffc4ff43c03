"""The authors' proposer: a region proposal network on ResNet-50, with one feature map (C4) or a pyramid (FPN)."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from devit_model.backbones.resnet import FeaturePyramid, ResNet50
from devit_model.backends.device import make_constant
from devit_model.ops.boxes import clip_boxes
from devit_model.ops.finite import record_finite
from devit_model.ops.padding import compact_indices
from devit_model.ops.suppression import compute_nms_mask
from devit_model.ops.vision import box_convert
from devit_model.structures.proposals import Proposals
from devit_model.transforms.preprocessing import NormalizationStatistics, normalize_images, pad_to_multiple

PADDING_OBJECTNESS = -1e9  # Marks the padding among proposals of a static shape. It is finite, for `record_finite`.

# Detectron2's defaults.
_BGR_STATISTICS: NormalizationStatistics = ((103.530 / 255, 116.280 / 255, 123.675 / 255), (1 / 255, 1 / 255, 1 / 255))
_ANCHOR_SIZES = (32, 64, 128, 256, 512)
_ASPECT_RATIOS = (0.5, 1.0, 2.0)
_MAX_LOG_SIZE_DELTA = math.log(1000 / 16)
_NMS_IOU = 0.7
_C4_STRIDE = 16
_FPN_SIZE_DIVISOR = 32
_FPN_STRIDES_PER_ANCHOR = 8


class RegionProposer(nn.Module):
    """An RPN that returns up to `max_proposals` boxes for each image."""

    def __init__(self, use_fpn: bool, max_proposals: int) -> None:
        super().__init__()
        self.max_proposals = max_proposals
        self.resnet = ResNet50(4 if use_fpn else 3)
        self.pyramid = FeaturePyramid() if use_fpn else None
        self.levels: list[tuple[int, Sequence[int]]]  # Each feature level's stride and anchor sizes.
        if use_fpn:
            self.levels = [(size // _FPN_STRIDES_PER_ANCHOR, (size,)) for size in _ANCHOR_SIZES]
            self.pre_nms_top_k = 1000  # For each level.
            channels = 256
            hidden_layer_count = 2
        else:
            self.levels = [(_C4_STRIDE, _ANCHOR_SIZES)]
            self.pre_nms_top_k = 6000
            channels = 1024
            hidden_layer_count = 1
        anchor_count = len(self.levels[0][1]) * len(_ASPECT_RATIOS)
        self.hidden = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in range(hidden_layer_count))
        self.objectness_logits = nn.Conv2d(channels, anchor_count, 1)
        self.anchor_deltas = nn.Conv2d(channels, 4 * anchor_count, 1)

    def set_dtype(self, dtype: torch.dtype) -> None:
        """Convert all layers to `dtype` except the two output layers: the boxes and their order need float32."""
        for module in filter(None, (self.resnet, self.pyramid, self.hidden)):
            module.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, original_images: Sequence[Tensor], resized_images: Tensor) -> list[Proposals]:
        """Propose boxes in pixels of the uint8 `resized_images` [images, 3, H, W]. `original_images` is unused."""
        pixels = normalize_images(resized_images.flip(1), _BGR_STATISTICS).to(self.resnet.stem.weight.dtype)
        if self.pyramid is not None:
            feature_maps = self.pyramid(self.resnet(pad_to_multiple(pixels, _FPN_SIZE_DIVISOR)))
        else:
            feature_maps = self.resnet(pixels)[-1:]
        level_outputs = [
            self._predict_level(features, stride, anchor_sizes)
            for features, (stride, anchor_sizes) in zip(feature_maps, self.levels, strict=True)
        ]
        level_boxes, level_logits = zip(*level_outputs, strict=True)
        level_indices = torch.cat(
            [torch.full_like(logits[0], index, dtype=torch.long) for index, logits in enumerate(level_logits)]
        )
        height, width = resized_images.shape[-2:]
        return [
            self._select_proposals(boxes, logits, level_indices, height, width)
            for boxes, logits in zip(torch.cat(level_boxes, 1), torch.cat(level_logits, 1), strict=True)
        ]

    def _predict_level(self, features: Tensor, stride: int, anchor_sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return the best boxes [images, n, 4] of one level's `features`, and their objectness logits [images, n]."""
        for conv in self.hidden:
            features = conv(features).relu_()
        features = features.float()
        logits = self.objectness_logits(features).permute(0, 2, 3, 1).flatten(1)  # [images, rows * columns * anchors]
        deltas = self.anchor_deltas(features).permute(0, 2, 3, 1).reshape(len(features), -1, 4)
        logits, indices = logits.topk(min(self.pre_nms_top_k, logits.shape[1]))
        deltas = deltas.take_along_dim(indices[..., None], 1)

        anchor_lengths = [
            size * ratio**power for size in anchor_sizes for ratio in _ASPECT_RATIOS for power in (-0.5, 0.5)
        ]
        anchor_shapes = make_constant(anchor_lengths, features.device).view(-1, 2)  # Width and height.
        cell_indices = indices // len(anchor_shapes)
        sizes = anchor_shapes[indices % len(anchor_shapes)]
        column_count = features.shape[3]
        anchor_centers = stride * torch.stack([cell_indices % column_count, cell_indices // column_count], -1)
        centers = anchor_centers + deltas[..., :2] * sizes
        sizes = sizes * deltas[..., 2:].clamp(max=_MAX_LOG_SIZE_DELTA).exp()
        return box_convert(torch.cat([centers, sizes], -1), "cxcywh", "xyxy"), logits

    def _select_proposals(
        self, boxes: Tensor, logits: Tensor, level_indices: Tensor, height: int, width: int
    ) -> Proposals:
        """Clip one image's boxes, drop the empty and non-finite ones, and apply NMS within each level."""
        record_finite(boxes, logits)
        logits, order = logits.sort(descending=True, stable=True)
        is_finite = boxes[order].isfinite().all(1) & logits.isfinite()
        boxes = clip_boxes(boxes[order], height, width)
        valid_mask = is_finite & (boxes[:, 2:] > boxes[:, :2]).all(1)
        keep_mask = compute_nms_mask(boxes[None], level_indices[order][None], valid_mask[None], _NMS_IOU)
        (indices,), (is_kept,) = compact_indices(keep_mask & (keep_mask.cumsum(1) <= self.max_proposals), "proposals")
        objectness = logits[indices].where(is_kept, PADDING_OBJECTNESS)
        return Proposals(boxes[indices], objectness, boxes.new_zeros(len(indices), 0))


def pad_proposals(proposals: Proposals, count: int) -> Proposals:
    """Extend `proposals` to `count` with empty boxes of `PADDING_OBJECTNESS`."""
    padding = count - len(proposals.boxes)
    boxes = F.pad(proposals.boxes, (0, 0, 0, padding))
    return Proposals(boxes, F.pad(proposals.objectness, (0, padding), value=PADDING_OBJECTNESS), boxes[:, :0])
