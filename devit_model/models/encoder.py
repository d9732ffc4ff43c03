"""The frozen part of a model: a DINOv2 backbone and a class-agnostic box proposer."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from devit_model import pretrained
from devit_model.backbones import dinov2
from devit_model.backends.device import DeviceConfig, copy_to_device, make_constant
from devit_model.backends.onednn import Float32Linear, FrozenLinear
from devit_model.config import ModelConfig
from devit_model.constants import PATCH_SIZE
from devit_model.layers.transformer import TransformerBlock
from devit_model.ops.capacity import get_capacity, record_length
from devit_model.ops.padding import map_by_shape
from devit_model.state_dicts import StateDict, add_key_prefix
from devit_model.structures.proposals import Proposals
from devit_model.transforms import preprocessing

StaticInputs = dict[str, Tensor]  # Tensors [images, ...] whose other dimensions do not depend on the images' sizes.
_GRID_SIDE = "grid side"  # The name of a padded dimension.
# Without bfloat16, a narrower block gains under 10% from int8, for a feature error of 5%.
_MIN_FULLY_QUANTIZED_WIDTH = 768
_MAX_GRID_SIDE = 512


@dataclass(frozen=True)
class ImageFeatures:
    """The encoder's output for one image.

    Attributes:
        size: Height and width of the resized image, in pixels. All boxes refer to this size.
        features: The backbone's patch features, shape [rows, columns, width].
        proposals: The proposer's boxes.
        intermediate_features: The patch features of the blocks in `config.mask_feature_blocks`, for the mask head.
        bounds: The image's width, height, width and height in pixels, shape [4], if `features` is padded to a static
            shape. `size` is then that of the padded grid.
    """

    size: tuple[int, int]
    features: Tensor
    proposals: Proposals
    intermediate_features: Sequence[Tensor] = ()
    bounds: Tensor | None = None

    def get_box_scale(self, height: int, width: int) -> Tensor:
        """Return the factors [4] that scale an xyxy box on an image of `height` × `width` pixels to `size`."""
        return self.features.new_tensor([self.size[1] / width, self.size[0] / height] * 2)


def get_image_bounds(image_features: Sequence[ImageFeatures]) -> Tensor:
    """Return the width, height, width and height [images, 1, 4] in pixels of `image_features` of one `size`."""
    if padded_bounds := [encoded.bounds for encoded in image_features if encoded.bounds is not None]:
        return torch.stack(padded_bounds)[:, None]
    bounds = make_constant(image_features[0].size[::-1] * 2, image_features[0].features.device)
    return bounds.expand(len(image_features), 1, 4)


class Encoder(nn.Module, ABC):
    """Resizes and normalizes images, and runs the backbone and the proposer. Each architecture has a subclass."""

    normalization: ClassVar[preprocessing.NormalizationStatistics] = preprocessing.IMAGENET_STATISTICS
    allows_int8: ClassVar[bool] = True  # Whether reduced precision on a CPU may quantize the transformer blocks.
    input_size_fields: ClassVar[tuple[str, ...]] = ("min_size", "max_size")  # Those that `with_config` can change.
    resizes_on_host: ClassVar[bool] = False  # Whether images are copied to the device only after resizing.

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.backbone = dinov2.Dinov2(config.width, config.depth)
        self.proposer = self._create_proposer()

    @abstractmethod
    def _create_proposer(self) -> nn.Module:
        """Create the module that maps (original images, resized batch) to a list of `Proposals`."""

    def read_pretrained_state(self) -> StateDict:
        """Read the weights that come from pretrained networks. The model's own file provides the rest."""
        if self.config.backbone is None:
            return {}
        convert_weights = partial(dinov2.convert_transformers_weights, depth=self.config.depth)
        return add_key_prefix("backbone", pretrained.load_converted_weights(self.config.backbone, convert_weights))

    def freeze(self, device_config: DeviceConfig) -> Self:
        """Prepare for inference, in place: convert the large layers to the fastest format for `device_config`."""
        self.requires_grad_(False).eval().to(device_config.device)
        for module in self.modules():
            if isinstance(module, TransformerBlock) and self.allows_int8 and device_config.use_int8:
                if device_config.dtype != torch.float32 or module.qkv.in_features >= _MIN_FULLY_QUANTIZED_WIDTH:
                    module.quantize(device_config.dtype)
            elif isinstance(module, FrozenLinear):
                module.to(torch.float32 if isinstance(module, Float32Linear) else device_config.dtype).pack()
        return self

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return next(self.parameters()).device

    def with_config(self, config: ModelConfig) -> Self:
        """Return an encoder that shares these networks, and has the input sizes of `config`."""
        sizes = {name: getattr(config, name) for name in self.input_size_fields}
        if (resized_config := replace(self.config, **sizes)) == self.config:
            return self
        encoder = copy.copy(self)
        encoder.config = resized_config
        return encoder

    def transfer_images(self, images: Sequence[Tensor]) -> list[Tensor]:
        """Copy uint8 `images` to the device that resizes them, without synchronizing."""
        device = self.device
        return list(images) if self.resizes_on_host else [copy_to_device(image, device) for image in images]

    @torch.no_grad()
    def forward(
        self,
        images: Sequence[Tensor],
        with_intermediate_features: bool = False,
        min_size: int | None = None,
        with_proposals: bool = True,
    ) -> list[ImageFeatures]:
        """Encode images. Only those of equal resized shape share a forward pass, since padding changes features.

        Args:
            images: uint8 tensors [3, height, width], on any device.
            with_intermediate_features: Also return the intermediate features that the mask head reads.
            min_size: Overrides `config.min_size`, the length of the resized image's short side in pixels.
            with_proposals: If false, the proposer does not run, and every image has zero proposals.

        Returns:
            The features of each image, on the encoder's device.
        """
        images = self.transfer_images(images)
        sizes = [self._get_resized_size(image, min_size) for image in images]
        block_indices = self.config.mask_feature_blocks if with_intermediate_features else ()

        def encode_batch(indices: list[int]) -> list[ImageFeatures]:
            size = sizes[indices[0]]
            batch_images = [images[index] for index in indices]
            batch = self._resize_images(batch_images, *size)
            pixels = preprocessing.pad_to_multiple(
                preprocessing.normalize_images(batch, self.normalization), PATCH_SIZE
            )
            *intermediate_features, features = self.backbone(pixels, block_indices)
            record_length(_GRID_SIDE, max(features.shape[1:3]))
            if with_proposals:
                batch_proposals = self._propose_boxes(batch_images, batch)
            else:
                batch_proposals = [Proposals.create_empty(batch.device)] * len(batch)
            return [
                ImageFeatures(size, features[row], proposals, [maps[row] for maps in intermediate_features])
                for row, proposals in enumerate(batch_proposals)
            ]

        return map_by_shape(sizes, encode_batch)

    def prepare_inputs(self, images: Sequence[Tensor]) -> StaticInputs | None:
        """Run the steps whose shapes depend on the sizes of `images`. None if the architecture has no static shapes."""
        return None

    def complete_features(self, inputs: StaticInputs, with_proposals: bool = True) -> list[ImageFeatures]:
        """Run the remaining steps on `inputs` from `prepare_inputs`. `with_proposals` is as for `forward`."""
        size = (PATCH_SIZE * inputs["features"].shape[1],) * 2
        proposals = self._get_static_proposals(inputs) if with_proposals else None
        no_proposals = Proposals.create_empty(inputs["features"].device)
        return [
            ImageFeatures(size, features, proposals[index] if proposals else no_proposals, bounds=bounds)
            for index, (features, bounds) in enumerate(zip(inputs["features"], inputs["bounds"], strict=True))
        ]

    def _propose_boxes(self, images: Sequence[Tensor], resized_images: Tensor) -> list[Proposals]:
        return self.proposer(images, resized_images)

    def _get_static_proposals(self, inputs: StaticInputs) -> list[Proposals]:
        """Return an equal number of proposals for each image of `inputs`."""
        raise NotImplementedError

    def _pad_features(self, image_features: Sequence[ImageFeatures]) -> StaticInputs:
        """Pad the features to one square grid by repeating their edges, which is what RoIAlign reads beyond them."""
        side = max(get_capacity(_GRID_SIDE, _MAX_GRID_SIDE), *(max(item.features.shape[:2]) for item in image_features))
        cells = torch.arange(side, device=image_features[0].features.device)

        def pad_bucket(indices: list[int]) -> list[Tensor]:
            features = torch.stack([image_features[index].features for index in indices])
            _, row_count, column_count, _ = features.shape
            return list(features[:, cells.clamp(max=row_count - 1)[:, None], cells.clamp(max=column_count - 1)])

        bounds = torch.tensor([encoded.size[::-1] * 2 for encoded in image_features], dtype=torch.float32)
        features = torch.stack(map_by_shape((encoded.size for encoded in image_features), pad_bucket))
        return {"features": features, "bounds": copy_to_device(bounds, features.device)}

    @torch.no_grad()
    def compute_support_features(self, image: Tensor) -> Tensor:
        """Compute the features from which the DE-ViT authors build prototypes.

        Args:
            image: uint8 tensor [3, height, width]. It is stretched, not padded, to a multiple of the patch size.

        Returns:
            Patch features [rows, columns, width].
        """
        resized = self._resize_images([image], *self._get_resized_size(image))[0].to(self.device)
        size = [_round_to_patch_multiple(length) for length in resized.shape[1:]]
        normalized = preprocessing.normalize_images(resized[None], preprocessing.IMAGENET_STATISTICS)
        return self.backbone(nn.functional.interpolate(normalized, size, mode="bicubic"))[0][0]

    def _get_resized_size(self, image: Tensor, min_size: int | None = None) -> tuple[int, int]:
        """Scale the short side to `min_size` or `config.min_size`, unless the long side would exceed its maximum."""
        height, width = image.shape[1:]
        scale = min((min_size or self.config.min_size) / min(height, width), self.config.max_size / max(height, width))
        return self._round_length(height * scale), self._round_length(width * scale)

    def _round_length(self, length: float) -> int:
        """Return the supported length of a side that is nearest to `length`."""
        return _round_to_patch_multiple(length)

    def _resize_images(self, images: Sequence[Tensor], height: int, width: int) -> Tensor:
        return preprocessing.resize_images(images, height, width)


def _round_to_patch_multiple(length: float) -> int:
    return PATCH_SIZE * max(1, round(length / PATCH_SIZE))
