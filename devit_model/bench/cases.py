"""Every model as a benchmark case: its inference pass and its training losses, on any device."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from devit_model.backbones.owlvit import EMBEDDING_WIDTH, OWL_GRID_SIZE, OWL_IMAGE_SIZE, OWL_PATCH_SIZE, OwlProposer
from devit_model.backbones.sam import Segmenter
from devit_model.backends.device import DeviceConfig, copy_to_device
from devit_model.bench import synthetic
from devit_model.config import ModelConfig, ScoreFusionConfig, make_rpn_config
from devit_model.models.base import DetectionHeads, DetectionModel
from devit_model.models.devit_owl.fitted.adapted_proposer import AdaptedProposer
from devit_model.models.devit_owl.fitted.components import SCORE_COMPONENTS, FittedComponents
from devit_model.models.devit_owl.fitted.crop_refiner import CropRefiner
from devit_model.models.devit_owl.fitted.losses import compute_crop_refiner_loss, compute_proposer_loss
from devit_model.models.devit_owl.fitted.patch_matcher import PatchMatcher
from devit_model.models.devit_owl.heads import DevitOwlHeads
from devit_model.models.devit_owl.losses import EpisodeQuery, compute_episode_losses
from devit_model.models.devit_rpn.heads import DevitRpnHeads
from devit_model.models.devit_rpn.losses import SamplingConfig, compute_box_losses, compute_mask_losses
from devit_model.models.encoder import Encoder, ImageFeatures
from devit_model.models.factory import build_detection_model, build_trainable_heads
from devit_model.models.student.config import make_student_config
from devit_model.models.student.model import PROPOSER_PREFIX
from devit_model.ops.boxes import compute_box_means
from devit_model.ops.outliers import CLASS_CENTROIDS, MIN_SIMILARITIES
from devit_model.state_dicts import StateDict, add_key_prefix
from devit_model.structures.detections import DetectionBatch, copy_to_cpu
from devit_model.structures.proposals import Proposals
from devit_model.structures.prototypes import Prototypes, apply_whitening
from devit_model.trainer import Losses
from devit_model.transforms.crops import extract_crops
from devit_model.transforms.preprocessing import resize_image

DetectFunction = Callable[[Sequence[Tensor]], list[DetectionBatch]]
LossFunction = Callable[[], Losses]

_CROP_SIZE = 112
_TRAINING_OBJECT_COUNT = 4
_EXAMPLES_PER_CLASS = 4
_INSTRUCTION_LENGTH = 24
_MASKED_DETECTION_COUNT = 10
_SAMPLING_CONFIG = SamplingConfig(16, 0.5, 0.2)


@dataclass
class Case(ABC):
    """A model and a bank with seeded random weights. Each architecture has a subclass.

    Attributes:
        config: The model's configuration.
        class_count: Number of classes in the bank.
        scratch_directory: Receives the files of networks that are loaded from disk.
    """

    config: ModelConfig
    class_count: int
    scratch_directory: Path
    fusion_config: ClassVar[ScoreFusionConfig | None] = None

    def get_input_size(self) -> tuple[int, int]:
        """Return the height and width to which the encoder resizes a synthetic image."""
        return self._image_features.size

    def build_encoder(self, device_config: DeviceConfig) -> Encoder:
        """Build the frozen encoder on `device_config`. Every call gives the same weights."""
        return synthetic.freeze_encoder_copy(self._encoder, device_config)

    def build_model(self, encoder: Encoder, device_config: DeviceConfig) -> DetectionModel:
        """Build the bank's frozen model from `encoder`, a result of `build_encoder(device_config)`."""
        fitted_state = self._get_fitted_state()
        return build_detection_model(
            encoder, device_config, self.config, self._state, self._prototypes, self.fusion_config, fitted_state
        )

    def build_detector(self, encoder: Encoder, device_config: DeviceConfig) -> DetectFunction:
        """Build the function from uint8 images [3, height, width] to their detections on the CPU.

        Args:
            encoder: The result of `build_encoder`.
            device_config: The device and dtype of `encoder`.
        """
        model = self.build_model(encoder, device_config)
        with_masks = bool(self.config.mask_feature_blocks)

        def detect(images: Sequence[Tensor]) -> list[DetectionBatch]:
            device_images = [copy_to_device(image, device_config.device) for image in images]
            image_features = encoder(device_images, with_masks, with_proposals=model.uses_frozen_proposals)
            return copy_to_cpu(model(image_features, device_images, with_masks))

        return detect

    def build_training(self, encoder: Encoder, device_config: DeviceConfig) -> tuple[nn.Module, LossFunction]:
        """Build the trainable module, and a function that computes its losses on one fixed image.

        Args:
            encoder: The result of `build_encoder`.
            device_config: The device and dtype of `encoder`.
        """
        device = device_config.device
        heads = build_trainable_heads(self.config, self._state, device_config).train()
        image_features = _copy_image_features(self._image_features, device)
        prototypes = self._prototypes.to(device)
        # The objects are the proposals that the first prototypes were made from, so every loss has positive samples.
        boxes = (synthetic.sample_proposals(self._image_features, _TRAINING_OBJECT_COUNT).boxes + 1).to(device)
        labels = self._make_training_labels(device)

        def compute_losses() -> Losses:
            with device_config.for_training().autocast():
                return self._compute_losses(heads, image_features, prototypes, boxes, labels)

        return heads, compute_losses

    @cached_property
    def _encoder(self) -> Encoder:
        return synthetic.make_encoder(self.config)

    @cached_property
    def _image_features(self) -> ImageFeatures:
        """The first synthetic image, encoded in float32 on the CPU, with intermediate features."""
        encoder = self.build_encoder(DeviceConfig.select("fp32", "cpu"))
        return encoder(synthetic.make_images(1), True)[0]

    @cached_property
    def _prototypes(self) -> Prototypes:
        """Prototypes from regions of the first synthetic image, so that similarities span a realistic range."""
        proposals = synthetic.sample_proposals(self._image_features, self.class_count)
        class_features = compute_box_means(self._image_features.features, proposals.boxes)
        torch.manual_seed(0)
        background = F.normalize(torch.randn(self.config.backgrounds, self.config.width))
        return self._make_prototypes(class_features, proposals.embeddings, background)

    @cached_property
    def _state(self) -> StateDict:
        torch.manual_seed(0)
        return add_key_prefix("heads", synthetic.randomize_zero_parameters(self._make_heads()).state_dict())

    def _get_fitted_state(self) -> StateDict:
        return {}

    def _make_training_labels(self, device: torch.device) -> Tensor:
        return torch.arange(_TRAINING_OBJECT_COUNT, device=device) % self.class_count

    @abstractmethod
    def _make_heads(self) -> nn.Module:
        """Create the heads on the CPU."""

    @abstractmethod
    def _make_prototypes(self, class_features: Tensor, class_embeddings: Tensor, background: Tensor) -> Prototypes:
        """Create prototypes from one raw backbone feature and one proposal embedding per class."""

    def _compute_losses(
        self, heads: nn.Module, image_features: ImageFeatures, prototypes: Prototypes, boxes: Tensor, labels: Tensor
    ) -> Losses:
        """Compute the training losses of an image whose ground truth is `boxes` and `labels`."""
        raise NotImplementedError  # A case without trainable heads overrides `build_training`.


class DevitOwlCase(Case):
    """The default architecture, with a bank that is not fitted."""

    def _make_heads(self) -> nn.Module:
        return DevitOwlHeads(self.config)

    def _make_prototypes(self, class_features: Tensor, class_embeddings: Tensor, background: Tensor) -> Prototypes:
        feature_whitening = synthetic.make_centering_transform(self._image_features.features)
        embedding_whitening = synthetic.make_centering_transform(self._image_features.proposals.embeddings)
        classes = apply_whitening(class_features, feature_whitening)
        embeddings = apply_whitening(class_embeddings, embedding_whitening)
        return Prototypes(classes, background, embeddings, feature_whitening, embedding_whitening)

    def _compute_losses(
        self, heads: nn.Module, image_features: ImageFeatures, prototypes: Prototypes, boxes: Tensor, labels: Tensor
    ) -> Losses:
        assert isinstance(heads, DevitOwlHeads)
        support_mask = torch.zeros_like(labels, dtype=torch.bool)
        return compute_episode_losses(heads, [EpisodeQuery(image_features, boxes, labels, support_mask)], prototypes)


class SegmenterCase(DevitOwlCase):
    """The default architecture, with SAM's masks for the highest-scoring detections."""

    def build_detector(self, encoder: Encoder, device_config: DeviceConfig) -> DetectFunction:
        synthetic.install_segmenter(self.scratch_directory)
        segmenter = Segmenter(device_config)
        detect_boxes = super().build_detector(encoder, device_config)

        def add_masks(image: Tensor, detections: DetectionBatch) -> DetectionBatch:
            detections = detections[:_MASKED_DETECTION_COUNT]
            boxes = (detections.boxes / self._image_features.get_box_scale(*image.shape[1:])).to(device_config.device)
            should_segment = boxes.new_ones(len(boxes), dtype=torch.bool)
            return replace(detections, masks=segmenter(image, boxes, should_segment).cpu())

        return lambda images: list(map(add_masks, images, detect_boxes(images)))


class FittedCase(DevitOwlCase):
    """The default architecture, with a bank that has every fitted component."""

    fusion_config = ScoreFusionConfig(
        dict.fromkeys(SCORE_COMPONENTS, 0.3),
        adapted_box_weight=0.5,
        crop_logit_threshold=100.0,  # No logit reaches this, so each image gets the minimum number of crops.
        crop_size=_CROP_SIZE,
        box_delta_weight=0.5,
    )

    @cached_property
    def _components(self) -> FittedComponents:
        assert isinstance(self._encoder.proposer, OwlProposer)
        feature_whitening = self._prototypes.feature_whitening
        assert feature_whitening is not None
        width = self.config.width
        support_count = _EXAMPLES_PER_CLASS * self.class_count
        torch.manual_seed(0)
        tensors = {
            "points": F.normalize(torch.randn(support_count, width + EMBEDDING_WIDTH)),
            "coefficients": torch.randn(self.class_count, support_count),
            CLASS_CENTROIDS: compute_box_means(
                self._image_features.features, synthetic.make_boxes(self.class_count, *self._image_features.size)
            ),
            MIN_SIMILARITIES: torch.zeros(self.class_count),
        }
        patches = F.normalize(torch.randn(support_count, width))
        readout = torch.randn(self.class_count, support_count + 1)
        return FittedComponents(
            synthetic.randomize_zero_parameters(AdaptedProposer(self._encoder.proposer, self.class_count)),
            synthetic.randomize_zero_parameters(CropRefiner(self._encoder.backbone, self.class_count, _CROP_SIZE)),
            tensors,
            PatchMatcher(_CROP_SIZE, feature_whitening, patches, readout),
        )

    def _get_fitted_state(self) -> StateDict:
        return self._components.get_state()

    def build_training(self, encoder: Encoder, device_config: DeviceConfig) -> tuple[nn.Module, LossFunction]:
        device = device_config.device
        proposer = copy.deepcopy(self._components.adapted_proposer)
        crop_refiner = copy.deepcopy(self._components.crop_refiner)
        assert proposer is not None and crop_refiner is not None
        module = nn.ModuleList([proposer, crop_refiner]).to(device)
        prototypes = self._prototypes.to(device)
        (image,) = synthetic.make_images(1)
        boxes = synthetic.make_boxes(_TRAINING_OBJECT_COUNT, *image.shape[1:]).to(device)
        normalized_boxes = boxes / boxes.new_tensor([synthetic.IMAGE_WIDTH, synthetic.IMAGE_HEIGHT] * 2)
        labels = self._make_training_labels(device)
        patch_indices = torch.arange(0, OWL_GRID_SIZE**2, 2, device=device)
        ious = boxes.new_ones(len(boxes))
        box_deltas = torch.zeros_like(boxes)

        def compute_losses() -> Losses:
            resized_image = resize_image(image, OWL_IMAGE_SIZE, OWL_IMAGE_SIZE)
            predicted_boxes, logits = proposer(encoder.proposer, resized_image[None], prototypes, patch_indices)
            crop_predictions = crop_refiner(encoder.backbone, extract_crops([image] * len(boxes), boxes, _CROP_SIZE))
            return {
                "proposer": compute_proposer_loss(predicted_boxes, logits, patch_indices, normalized_boxes, labels),
                "crop refiner": compute_crop_refiner_loss(crop_predictions, labels, ious, box_deltas),
            }

        return module, compute_losses


class SinglePassCase(FittedCase):
    """A fitted bank whose adapted proposer is the only pass of OWL-ViT, with no second stage."""

    fusion_config = ScoreFusionConfig(
        dict.fromkeys(("prototypes", "classifier", "adapted_proposer"), 0.3),
        adapted_box_weight=0.5,
        crop_logit_threshold=100.0,
        proposer_size=512,
    )

    def _get_fitted_state(self) -> StateDict:
        return replace(self._components, crop_refiner=None, patch_matcher=None).get_state()


class StudentCase(Case):
    """A distilled bank: the adapted OWL-ViT alone, whose encoder computes no features."""

    @cached_property
    def _prototypes(self) -> Prototypes:
        torch.manual_seed(0)
        embeddings = F.normalize(torch.randn(self.class_count, EMBEDDING_WIDTH))
        return self._make_prototypes(embeddings, embeddings, embeddings[:0])

    @cached_property
    def _proposer(self) -> AdaptedProposer:
        assert isinstance(self._encoder.proposer, OwlProposer)
        torch.manual_seed(0)
        return synthetic.randomize_zero_parameters(AdaptedProposer(self._encoder.proposer, self.class_count))

    def _get_fitted_state(self) -> StateDict:
        return add_key_prefix(PROPOSER_PREFIX, self._proposer.state_dict())

    def _make_heads(self) -> nn.Module:
        return DetectionHeads(self.config)

    def _make_prototypes(self, class_features: Tensor, class_embeddings: Tensor, background: Tensor) -> Prototypes:
        return Prototypes(class_features, background, class_embeddings)

    def build_training(self, encoder: Encoder, device_config: DeviceConfig) -> tuple[nn.Module, LossFunction]:
        device = device_config.device
        proposer = copy.deepcopy(self._proposer).to(device)
        prototypes = self._prototypes.to(device)
        size = self.config.max_size
        image = resize_image(synthetic.make_images(1)[0], size, size)
        boxes = synthetic.make_boxes(_TRAINING_OBJECT_COUNT, size, size).to(device) / size
        labels = self._make_training_labels(device)
        grid_size = size // OWL_PATCH_SIZE
        patch_indices = torch.arange(grid_size**2, device=device)

        def compute_losses() -> Losses:
            predicted_boxes, logits = proposer(encoder.proposer, image[None], prototypes)
            return {"proposer": compute_proposer_loss(predicted_boxes, logits, patch_indices, boxes, labels, grid_size)}

        return proposer, compute_losses


class DevitRpnCase(Case):
    """The DE-ViT authors' architecture, with its RPN and, if the configuration has one, its mask head."""

    def _make_heads(self) -> nn.Module:
        return DevitRpnHeads(self.config)

    def _make_prototypes(self, class_features: Tensor, class_embeddings: Tensor, background: Tensor) -> Prototypes:
        return Prototypes(F.normalize(class_features), background)

    def _compute_losses(
        self, heads: nn.Module, image_features: ImageFeatures, prototypes: Prototypes, boxes: Tensor, labels: Tensor
    ) -> Losses:
        assert isinstance(heads, DevitRpnHeads)
        losses = compute_box_losses(heads, image_features, prototypes, boxes, labels, _SAMPLING_CONFIG)
        if heads.masks is not None:
            masks = boxes.new_ones(len(boxes), *image_features.size)
            losses |= compute_mask_losses(heads, image_features, prototypes, boxes, labels, masks, _SAMPLING_CONFIG)
        return losses


class FmFsodCase(Case):
    """FM-FSOD: a Deformable DETR and a language model. Its modules import transformers, so they are imported late."""

    def _make_heads(self) -> nn.Module:
        from devit_model.models.fm_fsod.heads import FmFsodHeads

        synthetic.install_language_model(self.scratch_directory)
        return FmFsodHeads(self.config, _INSTRUCTION_LENGTH, torch.device("cpu"))

    def _make_prototypes(self, class_features: Tensor, class_embeddings: Tensor, background: Tensor) -> Prototypes:
        whitening = synthetic.make_centering_transform(self._image_features.features)
        return Prototypes(apply_whitening(class_features, whitening), background, feature_whitening=whitening)

    def _compute_losses(
        self, heads: nn.Module, image_features: ImageFeatures, prototypes: Prototypes, boxes: Tensor, labels: Tensor
    ) -> Losses:
        from devit_model.models.fm_fsod.heads import FmFsodHeads
        from devit_model.models.fm_fsod.losses import EpisodeSample, compute_fm_fsod_losses

        assert isinstance(heads, FmFsodHeads)
        support_mask = torch.zeros_like(labels, dtype=torch.bool)
        sample = EpisodeSample(image_features.features, boxes, labels, support_mask)
        return compute_fm_fsod_losses(heads, [sample], prototypes, trains_classifier=True)


def _copy_image_features(image_features: ImageFeatures, device: torch.device) -> ImageFeatures:
    return ImageFeatures(
        image_features.size,
        image_features.features.to(device),
        Proposals(*(tensor.to(device) for tensor in vars(image_features.proposals).values())),
        [features.to(device) for features in image_features.intermediate_features],
    )


# Each value creates a case from a class count and a scratch directory.
CASES: dict[str, Callable[[int, Path], Case]] = {
    "devit-s": partial(DevitOwlCase, ModelConfig()),
    "devit-s-fitted": partial(FittedCase, ModelConfig()),
    "devit-s-single": partial(SinglePassCase, ModelConfig(min_size=448, max_size=448)),
    "student": partial(StudentCase, make_student_config(512)),
    "devit-s-masks": partial(SegmenterCase, ModelConfig()),
    "devit-b": partial(DevitOwlCase, ModelConfig(width=768)),
    "devit-l": partial(DevitOwlCase, ModelConfig(width=1024, depth=24)),
    "fm-fsod": partial(
        FmFsodCase,
        ModelConfig(architecture="fm_fsod", proposer="detr", proposals=100, language_model=synthetic.LANGUAGE_MODEL),
    ),
    "authors-s-lvis": partial(DevitRpnCase, replace(make_rpn_config(384, pyramid=True, masks=True), top_k=3)),
    "authors-l": partial(DevitRpnCase, replace(make_rpn_config(1024, pyramid=False, masks=False), top_k=3)),
}
