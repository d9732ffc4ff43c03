"""The detector that the label job, the service and the Python API share."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from devit_model.backends.device import DeviceConfig
from devit_model.config import ModelConfig
from devit_model.ops.boxes import clip_boxes
from devit_model.ops.masks import paste_mask
from devit_model.registry import get_capabilities
from devit_model.structures.detections import DetectionBatch
from prototypes.bank.bank import Bank, load_bank
from prototypes.images import rle
from prototypes.images.content import ImageContent
from prototypes.images.decoding import AnyImage, DecodedImage, to_decoded_image
from prototypes.images.tensors import ReducedImage, get_min_decode_size
from prototypes.images.tiling import make_tile_pyramid, merge_tile_detections
from prototypes.inference.device_decoding import DeviceDecoder, InputImage
from prototypes.inference.engine import GRAPH_DEVICE_TYPES, InferenceEngine, SharedBackbones
from prototypes.inference.large_rasters import detect_in_windows
from prototypes.inference.settings import DetectorSettings
from prototypes.inference.tile_detector import TileDetector
from prototypes.inference.tile_size import select_tile_size
from prototypes.progress import ProgressCallback, ignore_progress
from prototypes.settings import validate_settings
from prototypes.storage import Url
from prototypes.structures.detections import Detections

__all__ = ["Detections", "Detector", "Stages"]

_LARGE_GPU_BYTES = 32 * 2**30  # A GPU with this much memory gets twice the batch size.


class Stages(NamedTuple):
    """The modules of a detector, for profiling with forward hooks."""

    encoder: nn.Module  # The frozen backbone and proposer, which do most of the arithmetic.
    modules: dict[str, nn.Module]  # The modules that are timed separately, by stage name. None contains another.


class Detector:
    """Detects a bank's classes in images, in this process.

    Attributes:
        settings: The validated settings.
        bands: The band selection for decoding: that of `settings`, or else the bank's.
        batch_size: The number of images or tiles per forward pass that suits the device.
    """

    def __init__(self, bank: Bank | Url, _backbones: SharedBackbones | None = None, **settings: Any) -> None:
        """Load the bank's model.

        Args:
            bank: A bank, or the path or URL of its file.
            _backbones: Internal: networks that another detector has loaded. See `with_bank`.
            **settings: The fields of `DetectorSettings`.

        Raises:
            UserError: If the bank cannot be loaded, or a setting is invalid or not supported by its model.
        """
        bank = bank if isinstance(bank, Bank) else load_bank(bank)
        self.settings = validate_settings(DetectorSettings, settings)
        self._engine = InferenceEngine(bank, self.settings, _backbones)
        self._thresholds = {record.name: record.threshold for record in bank.classes}
        # If None, `select_tile_size` decides for each image.
        self._tile_size = self.settings.tile
        if self._tile_size is None and bank.tiling_config:
            self._tile_size = bank.tiling_config.tile
        self.bands = self.settings.bands or bank.bands
        self.batch_size = _select_batch_size(self.config, self.device_config.device)
        self._device_decoder = DeviceDecoder(self.device_config.device)

    def optimize_for_throughput(self) -> None:
        """Favor a long run's throughput over the latency of each call. This affects only a GPU in reduced precision.

        `decode_image` then leaves ordinary JPEGs to the GPU, and after five minutes one call compiles the model.
        """
        self._engine.enable_compilation()
        self._device_decoder.is_enabled = (
            self.device_config.device.type in GRAPH_DEVICE_TYPES
            and not self.device_config.is_full_precision
            and get_capabilities(self.config).reduced_decoding
            and not self.bands
        )

    @property
    def bank(self) -> Bank:
        """The classes and their model."""
        return self._engine.bank

    @property
    def config(self) -> ModelConfig:
        """The model's configuration, with `settings` applied."""
        return self._engine.config

    @property
    def device_config(self) -> DeviceConfig:
        """The device and the precision that the model runs with."""
        return self._engine.backbones.device_config

    def with_bank(self, bank: Bank, masks: bool | None = None) -> Detector:
        """Create a detector with the same settings for another bank.

        Args:
            bank: The other bank. If it has the same model, the two detectors share the pretrained networks.
            masks: If given, replaces the setting `masks`.

        Returns:
            The new detector.
        """
        settings = self.settings.model_dump() | ({} if masks is None else {"masks": masks})
        record = self.bank.model.record
        other_record = bank.model.record
        input_sizes = {name: getattr(record.config, name) for name in self._engine.model.encoder.input_size_fields}
        is_same_model = record.weights == other_record.weights and record.config == replace(
            other_record.config, **input_sizes
        )
        return Detector(bank, self._engine.backbones if is_same_model else None, **settings)

    def replace_prototypes(self, class_prototypes: Tensor, class_mask: Tensor | None = None) -> Detector:
        """Create a detector with other class prototypes. It shares all weights, so it is cheap to create per image.

        Args:
            class_prototypes: One unit vector for each of the bank's classes, shape [class_count, feature_width].
            class_mask: Boolean [class_count], true for the classes to report; the others still compete with them.
                None reports all.

        Returns:
            The new detector. This one is unchanged.
        """
        detector = copy.copy(self)
        prototypes = replace(self.bank.prototypes, classes=class_prototypes)
        detector._engine = self._engine.replace_prototypes(prototypes, class_mask)
        return detector

    def get_stages(self) -> Stages:
        """Return the modules that `devit bench` profiles."""
        return Stages(self._engine.model.encoder, self._engine.model.get_stages())

    def detect(self, image: AnyImage, min_score: float | None = None) -> Detections:
        """Detect the bank's classes in one image.

        Args:
            image: A path, a URL, a file's bytes, a PIL image or a NumPy array.
            min_score: Replaces the threshold of every class. 0 returns all candidates.

        Returns:
            The accepted detections, with one label per object unless `multi_label` is set.

        Raises:
            UserError: If the image cannot be read or decoded.

        >>> Detector("bank.safetensors").detect("photos/a.jpg").records()
        """
        return self.detect_batch([image], min_score)[0]

    def detect_batch(self, images: Iterable[AnyImage], min_score: float | None = None) -> list[Detections]:
        """Detect the bank's classes in any number of images, decoding and running `batch_size` at a time.

        Args:
            images: Each is a path, a URL, a file's bytes, a PIL image or a NumPy array.
            min_score: Replaces the threshold of every class. 0 returns all candidates.

        Returns:
            The accepted detections of each image, as `detect` returns them.

        Raises:
            UserError: If an image cannot be read or decoded.
        """
        results: list[Detections] = []
        for batch in batched(images, self.batch_size, strict=False):
            batch_candidates = self.candidates([self.load_image(image) for image in batch])
            results += [self.select_accepted(candidates, min_score) for candidates in batch_candidates]
        return results

    def load_image(self, image: AnyImage) -> DecodedImage:
        """Read and decode `image`, which may be any argument of `detect`, for `candidates`."""
        return to_decoded_image(image, self._decode_on_cpu, self.bands)

    def decode_image(self, data: ImageContent) -> InputImage:
        """Prepare the file content `data` for `candidates`: decode it, unless it is a JPEG that the GPU will decode."""
        return self._device_decoder.defer_decoding(data) or self._decode_on_cpu(data)

    def _decode_on_cpu(self, data: ImageContent) -> DecodedImage:
        """A JPEG is reduced, unless it is sure to be tiled."""
        return ReducedImage.decode(data, None if self._tile_size else get_min_decode_size(self.config), self.bands)

    def candidates(
        self, images: Sequence[InputImage], progress: ProgressCallback = ignore_progress
    ) -> list[Detections]:
        """Compute each image's best candidates, regardless of thresholds.

        Args:
            images: A batch of results of `load_image` or `decode_image`.
            progress: For each tiled image, called with ("Tiles", completed_count, tile_count) before its first batch
                of tiles and after each batch.

        Returns:
            The candidates of each image.

        Raises:
            NonFiniteError: The model produces NaN or infinity for some image, even in float32.
            ImageError: A JPEG that was left to the GPU is damaged.
        """
        batch_pixels = self._device_decoder.load_pixels(images)
        return [
            self._complete_candidates(image, pixels, detections, progress)
            for image, pixels, detections in zip(images, batch_pixels, self._engine(batch_pixels), strict=True)
        ]

    def select_accepted(self, candidates: Detections, min_score: float | None = None) -> Detections:
        """Select the accepted detections among an image's candidates.

        Args:
            candidates: One result of the method `candidates`.
            min_score: Replaces the threshold of every class. 0 returns all candidates.

        Returns:
            The candidates that reach their threshold, with one label per object unless `multi_label` is set.
        """
        thresholds = self._thresholds if min_score is None else dict.fromkeys(self._thresholds, min_score)
        return candidates.apply_thresholds(thresholds, self.settings.multi_label)

    def rescale_detections(self, detections: DetectionBatch, size: tuple[int, int], image: InputImage) -> Detections:
        """Convert the model's output for one image to `Detections` in pixels of the full-size image.

        Args:
            detections: Tensors on any device.
            size: The height and width of the resized image that their boxes refer to.
            image: The decoded image.

        Returns:
            The detections with clipped boxes, class names, and masks as RLE.
        """
        boxes = clip_boxes(_scale_boxes(detections.boxes, size, (image.height, image.width)), image.height, image.width)
        boxes = boxes.cpu()
        masks = None
        if detections.masks is not None:
            masks = [
                rle.encode_window(*paste_mask(mask, box, image.height, image.width), image.height, image.width)
                for mask, box in zip(detections.masks.cpu(), boxes, strict=True)
            ]
        class_names = [record.name for record in self.bank.classes]
        return Detections(
            width=image.width,
            height=image.height,
            boxes=boxes.numpy(),
            scores=detections.scores.cpu().numpy(),
            labels=[class_names[label] for label in detections.labels.tolist()],
            masks=masks,
            classes=class_names,
            bands=image.bands,
        )

    def _complete_candidates(
        self, image: InputImage, pixels: Tensor, detections: DetectionBatch, progress: ProgressCallback
    ) -> Detections:
        """Add the tiles' detections and the masks to the `detections` of the whole image, in its `pixels`."""
        full_size = (image.height, image.width)
        if isinstance(image, DecodedImage) and image.windows:
            detections, masks = detect_in_windows(
                image.windows, detections, self._engine, self._tile_size, self.batch_size, progress
            )
            return replace(self.rescale_detections(detections, full_size, image), masks=masks)

        tile_detector = TileDetector(self._engine, image, pixels, self.batch_size)
        full_size_detections = replace(detections, boxes=_scale_boxes(detections.boxes, _get_size(pixels), full_size))
        tile_size = self._tile_size
        if tile_size is None and self.bank.tiling_config:
            tile_size = select_tile_size(full_size_detections, self.bank.tiling_config, tile_detector)
        tiles = make_tile_pyramid(image.height, image.width, tile_size)
        if len(tiles) > 1:
            pixels = tile_detector.full_size_pixels
            tile_detections = tile_detector.detect(tiles[:-1], progress)  # The last tile is the whole image.
            detections = merge_tile_detections(tiles, [*tile_detections, full_size_detections], self._engine.thresholds)
        detections = self._engine.select_top_candidates(detections)
        if self.settings.masks and get_capabilities(self.config).masks == "segmenter":
            detections = replace(detections, masks=self._engine.predict_masks(pixels, detections))
        return self.rescale_detections(detections, _get_size(pixels), image)


def _select_batch_size(config: ModelConfig, device: torch.device) -> int:
    if device.type == "cpu":  # One image already uses all cores, and a larger batch would not fit in the cache.
        return 1
    is_large = device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory >= _LARGE_GPU_BYTES
    return get_capabilities(config).gpu_batch_size * (2 if is_large else 1)


def _get_size(pixels: Tensor) -> tuple[int, int]:
    _, height, width = pixels.shape
    return height, width


def _scale_boxes(boxes: Tensor, source_size: tuple[int, int], target_size: tuple[int, int]) -> Tensor:
    """Scale `boxes` [box_count, 4] between two sizes of an image, each given as height and width."""
    if source_size == target_size:
        return boxes
    source_height, source_width = source_size
    target_height, target_width = target_size
    return boxes * boxes.new_tensor([target_width / source_width, target_height / source_height] * 2)
