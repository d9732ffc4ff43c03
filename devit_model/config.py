"""The configurations of a model and of a fitted bank's score fusion. This module does not import torch.

Both are stored in files. Before renaming a field, add its stored name to `devit_model.stored_names`.
"""

from dataclasses import dataclass, replace
from typing import Literal

ArchitectureName = Literal["devit_owl", "devit_rpn", "fm_fsod", "student"]


@dataclass(frozen=True)
class ModelConfig:
    """A model's architecture and hyperparameters. The defaults are those of `devit-s`.

    Attributes:
        architecture: The key in `devit_model.registry`.
        backbone: The backbone's hub name: DINOv2, or OWL-ViT in a student. None if the model's file has its weights.
        width: The backbone's feature width.
        depth: The number of blocks in the backbone.
        proposer: What proposes boxes: OWL-ViT, an RPN on one feature map ("c4") or a pyramid ("fpn"), or a DETR.
        proposals: The maximum number of proposals for each image.
        min_size: The short side of an image is resized to this many pixels, subject to `max_size`.
        max_size: The maximum long side of a resized image, in pixels.
        hidden_width: The number of channels in the propagation blocks.
        map_width: The number of channels into which each kind of similarity map is projected.
        profile_length: The number of sorted similarities to other classes that the classifier reads (T in Eq. 3).
        backgrounds: The number of background similarities that the heads read: the highest ones in `devit_owl`, all in
            a fixed order in `devit_rpn`.
        classifier_blocks: The number of propagation blocks in the classifier.
        classifier_side: The height and width of the classifier's pooled maps, in cells.
        box_refiner_blocks: The number of propagation blocks in the box refiner.
        box_refiner_side: The height and width of the box refiner's pooled maps, in cells.
        heat_temperature: Divides heat map logits.
        class_temperature: Divides the classifier's logits.
        mask_feature_blocks: The backbone blocks that the mask head reads besides the last. Empty for no mask head.
        language_model: The hub name of the causal language model in `fm_fsod`, which ignores the fields from
            `hidden_width` to `mask_feature_blocks`.
        top_k: The number of candidate classes for each proposal. 0 means all.
        score_threshold: Detections with at most this score are dropped.
        max_detections: The number of detections for each image, which a crowded image may exceed.
        classify: Whether the classifier runs. For ablations of `devit_owl`.
        propagate: Whether the box refiner runs. For ablations.
    """

    architecture: ArchitectureName = "devit_owl"

    # Encoder
    backbone: str | None = "facebook/dinov2-small"
    width: int = 384
    depth: int = 12
    proposer: Literal["owl", "c4", "fpn", "detr"] = "owl"
    proposals: int = 576
    min_size: int = 644
    max_size: int = 644

    # Heads
    hidden_width: int = 32
    map_width: int = 4
    profile_length: int = 2
    backgrounds: int = 2
    classifier_blocks: int = 3
    classifier_side: int = 8
    box_refiner_blocks: int = 4
    box_refiner_side: int = 16
    heat_temperature: float = 1.0
    class_temperature: float = 1.0
    mask_feature_blocks: tuple[int, ...] = ()
    language_model: str | None = None

    # Detection
    top_k: int = 10
    score_threshold: float = 0.001
    max_detections: int = 100
    classify: bool = True
    propagate: bool = True


@dataclass(frozen=True)
class ScoreFusionConfig:
    """How a fitted bank combines the scores and boxes of its components.

    Attributes:
        weights: The weight of each score component in a candidate's logit. An absent component is not computed.
        offset: Added to every logit.
        adapted_box_weight: The adapted proposer's weight in a box, in [0, 1]. The box refiner has the rest.
        crop_logit_threshold: Candidates whose first-stage logit exceeds this are cropped and scored again.
        crop_size: The height and width of the crop refiner's input, in pixels. 0 means no crop refiner.
        box_delta_weight: The fraction of the crop refiner's box correction that is applied.
        tta_transforms: The dihedral transforms to which the classes are invariant, for test-time augmentation.
        proposer_size: The side of the adapted proposer's input in pixels, if it is the only pass of OWL-ViT, and so
            provides all proposals. None if the frozen proposer runs too; both then have the full input size.
    """

    weights: dict[str, float]
    offset: float = 0.0
    adapted_box_weight: float = 1.0
    crop_logit_threshold: float = 0.0
    crop_size: int = 0
    box_delta_weight: float = 0.0
    tta_transforms: tuple[int, ...] = (0,)
    proposer_size: int | None = None


_DEPTH_AND_MASK_BLOCKS_BY_WIDTH = {384: (12, (2, 6)), 768: (12, (2, 6)), 1024: (24, (12, 2))}
VIT_WIDTHS = tuple(_DEPTH_AND_MASK_BLOCKS_BY_WIDTH)


def make_rpn_config(width: int, pyramid: bool, masks: bool, background_count: int = 530) -> ModelConfig:
    """Create the configuration of one of the DE-ViT authors' models.

    Args:
        width: The backbone's feature width, one of `VIT_WIDTHS`.
        pyramid: True for their LVIS models, whose RPN has a feature pyramid. False for their COCO models.
        masks: Whether there is a mask head.
        background_count: The number of background prototypes.
    """
    depth, mask_feature_blocks = _DEPTH_AND_MASK_BLOCKS_BY_WIDTH[width]
    coco_config = ModelConfig(
        architecture="devit_rpn",
        backbone=None,
        width=width,
        depth=depth,
        proposer="c4",
        proposals=1000,
        min_size=800,
        max_size=1333,
        hidden_width=256,
        map_width=128,
        profile_length=128,
        backgrounds=background_count,
        classifier_side=7,
        box_refiner_blocks=5,
        box_refiner_side=20,
        heat_temperature=0.1,
        class_temperature=0.1,
        mask_feature_blocks=mask_feature_blocks if masks else (),
    )
    if not pyramid:
        return coco_config
    return replace(
        coco_config,
        proposer="fpn",
        classifier_blocks=5,
        class_temperature=0.05,
        score_threshold=0.02,
        max_detections=300,
    )
