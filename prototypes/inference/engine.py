"""Run a bank's model on batches of images or tiles, with test-time augmentation and a float32 fallback."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from devit_model.backbones.sam import Segmenter
from devit_model.backends.device import DeviceConfig
from devit_model.config import ModelConfig
from devit_model.engines.static_shape import StaticShapeEngine
from devit_model.models.factory import build_detection_model, build_encoder
from devit_model.ops.finite import NonFiniteError, check_finite, record_finite
from devit_model.ops.outliers import penalize_full_image_boxes
from devit_model.ops.suppression import merge_tta_detections
from devit_model.registry import get_capabilities
from devit_model.state_dicts import StateDict
from devit_model.structures.detections import DetectionBatch
from devit_model.structures.prototypes import Prototypes
from devit_model.transforms.dihedral import apply_dihedral_transform, invert_transform, transform_boxes
from prototypes.bank.bank import Bank
from prototypes.inference.settings import DetectorSettings

_DEFAULT_TTA_TRANSFORMS = (0, 1)  # The identity and the horizontal flip. A fitted bank stores its own list.
# A candidate at most this many logits below its threshold is exempt from the default `max_detections`, and the
# segmenter predicts its mask.
_THRESHOLD_MARGIN = 1.0
GRAPH_DEVICE_TYPES = ("cuda",)  # These run static shapes, and can decode JPEGs.
_LOGIT_EPSILON = 1e-7


class SharedBackbones:
    """The frozen pretrained networks, which all banks of one model share."""

    def __init__(self, config: ModelConfig, state: StateDict, device_config: DeviceConfig) -> None:
        """Load the encoder of the model with `config` and the weights `state`, as `device_config` specifies."""
        self.encoder = build_encoder(config, state, device_config)
        self.device_config = replace(device_config, use_int8=device_config.use_int8 and self.encoder.allows_int8)
        self._config = config
        self._state = state

    @cached_property
    def float32_copy(self) -> SharedBackbones:
        """The same networks in float32, loaded when reduced precision first overflows."""
        return SharedBackbones(self._config, self._state, DeviceConfig(self.device_config.device, torch.float32))

    @cached_property
    def segmenter(self) -> Segmenter:
        """SAM, loaded when masks are first requested."""
        return Segmenter(self.device_config)


class InferenceEngine:
    """Converts image tensors to candidates. Decoding, tiling and thresholds are left to `Detector`.

    Attributes:
        config: The model's configuration, with `settings` applied.
        model: The frozen model with the bank's classes.
        thresholds: Each class's score threshold, shape [class_count], on the CPU.
    """

    def __init__(self, bank: Bank, settings: DetectorSettings, backbones: SharedBackbones | None = None) -> None:
        """Load the model.

        Args:
            bank: The classes and their model.
            settings: The detection settings.
            backbones: Networks that are already loaded for the same model and `settings`. By default they are loaded.

        Raises:
            UserError: If the model does not support `settings`, or the requested device is unavailable.
        """
        self.settings = settings
        self.config = settings.resolve_model_config(bank.model.record)
        self.backbones = backbones or SharedBackbones(
            self.config, bank.model.state, DeviceConfig.select(settings.precision, settings.device)
        )
        self.model = build_detection_model(
            self.backbones.encoder.with_config(self.config),
            self.backbones.device_config,
            self.config,
            bank.model.state,
            bank.prototypes,
            bank.fusion_config,
            bank.fitted_state,
        )
        self.thresholds = torch.tensor([record.threshold for record in bank.classes])
        self._crowding_thresholds = self.thresholds if settings.max_detections is None else None
        self._static_engine: StaticShapeEngine | None = None
        if not self.backbones.device_config.is_full_precision:  # Full precision gives the reference results.
            self.model.heads.skip_unlikely_pairs(self.thresholds)
            if backbones is None:
                self._specialize_model()
        self.bank = bank
        tta_transforms = bank.fusion_config.tta_transforms if bank.fusion_config else _DEFAULT_TTA_TRANSFORMS
        self._tta_transforms = tta_transforms[: settings.tta]
        # The weights of fitted components have a module prefix; per-class statistics have none.
        self._class_statistics = {key: value.float() for key, value in bank.fitted_state.items() if "." not in key}
        self._class_mask: Tensor | None = None
        self._float32_engine: InferenceEngine | None = None

    def __call__(self, images: Sequence[Tensor]) -> list[DetectionBatch]:
        """Detect in a batch of images.

        Args:
            images: uint8 tensors of shape [3, height, width].

        Returns:
            Each image's candidates on the CPU, with boxes in its own pixels.

        Raises:
            NonFiniteError: The model produces NaN or infinity for some image, even in float32.
        """
        images = self.backbones.encoder.transfer_images(images)
        detections_by_transform = self._call_with_float32_retry(
            lambda engine: [engine._detect_transformed(images, transform) for transform in self._tta_transforms]
        )
        return [merge_tta_detections(views) for views in zip(*detections_by_transform, strict=True)]

    def enable_compilation(self) -> None:
        """Let a long run on a GPU compile the model, which blocks one call for minutes."""
        if self._static_engine is not None:
            self._static_engine.compile_backend = "inductor"

    def replace_prototypes(self, prototypes: Prototypes, class_mask: Tensor | None = None) -> InferenceEngine:
        """Create an engine that shares this one's weights.

        Args:
            prototypes: Replaces the bank's prototypes, for the same classes.
            class_mask: Boolean [class_count], true for the classes to report. None reports all.

        Returns:
            The new engine.
        """
        engine = copy.copy(self)
        engine.bank = replace(self.bank, prototypes=prototypes)
        engine.model = replace(self.model.replace_prototypes(prototypes), heads=copy.copy(self.model.heads))
        engine.model.heads.skip_unlikely_pairs(None)  # The thresholds do not apply to these prototypes.
        engine._class_mask = class_mask
        engine._static_engine = None
        engine._float32_engine = None
        return engine

    def select_top_candidates(self, detections: DetectionBatch) -> DetectionBatch:
        """Limit one image's sorted `detections` to `max_detections`, and to scores above `score_threshold`.

        Unless the user set `max_detections`, all candidates near or above their class's threshold are kept too.
        """
        keep_mask = torch.arange(len(detections.labels)) < self.config.max_detections
        if self.settings.max_detections is None:
            keep_mask |= self._is_near_or_above_threshold(detections)
        return detections[keep_mask & (detections.scores > self.config.score_threshold)]

    def predict_masks(self, image: Tensor, detections: DetectionBatch) -> Tensor:
        """Segment detections with SAM.

        Args:
            image: uint8 tensor of shape [3, height, width].
            detections: On the CPU, with boxes in pixels of `image`.

        Returns:
            Mask probabilities across each box, shape [detection_count, mask_size, mask_size].

        Raises:
            NonFiniteError: The segmenter produces NaN or infinity, even in float32.
        """
        device = self.backbones.device_config.device
        boxes = detections.boxes.to(device)
        is_likely = self._is_near_or_above_threshold(detections).to(device)

        def segment_boxes(engine: InferenceEngine) -> Tensor:
            masks = engine.backbones.segmenter(image, boxes, is_likely)
            record_finite(masks)
            return masks

        return self._call_with_float32_retry(segment_boxes)

    def _specialize_model(self) -> None:
        """Apply the optimizations that need memory for each bank. An engine that shares its backbones omits them."""
        self.model.merge_adapters()
        uses_mask_head = self.settings.masks and get_capabilities(self.config).masks == "head"
        if self.backbones.device_config.device.type in GRAPH_DEVICE_TYPES and not uses_mask_head:
            self._static_engine = StaticShapeEngine(self.model, self._crowding_thresholds)

    def _call_with_float32_retry[Result](self, function: Callable[[InferenceEngine], Result]) -> Result:
        """Call `function` with this engine and, if a recorded tensor is not finite, again with a float32 engine.

        The whole batch is repeated, since NMS runs over all of its images together.
        """
        try:
            with check_finite():
                return function(self)
        except NonFiniteError:
            if self.backbones.device_config.is_full_precision:
                raise
        if self._float32_engine is None:
            self._float32_engine = InferenceEngine(self.bank, self.settings, self.backbones.float32_copy)
            self._float32_engine._class_mask = self._class_mask
        return self._float32_engine._call_with_float32_retry(function)

    def _is_near_or_above_threshold(self, detections: DetectionBatch) -> Tensor:
        threshold_logits = self.thresholds.logit(_LOGIT_EPSILON)[detections.labels]
        return detections.scores.logit(_LOGIT_EPSILON) >= threshold_logits - _THRESHOLD_MARGIN

    def _detect_transformed(self, images: Sequence[Tensor], transform: int) -> list[DetectionBatch]:
        """Detect in `images` under a dihedral `transform`, and map the boxes back to the pixels of `images`."""
        views = [apply_dihedral_transform(image, transform) if transform else image for image in images]
        if self._static_engine is None:
            batch_detections = self.model.detect(
                views, self.settings.masks, self._class_mask, self._crowding_thresholds
            )
        else:
            batch_detections = self._static_engine(views)
        results = []
        for image, detections in zip(images, batch_detections, strict=True):
            if transform:
                detections = replace(detections, boxes=transform_boxes(detections.boxes, invert_transform(transform)))
            detections = penalize_full_image_boxes(detections, self.thresholds, self._class_statistics)
            _, height, width = image.shape
            boxes = detections.boxes * detections.boxes.new_tensor([width, height] * 2)
            results.append(replace(detections, boxes=boxes))
        return results
