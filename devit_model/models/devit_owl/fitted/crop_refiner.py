"""The crop refiner: DINOv2, adapted to a bank's examples with LoRA, classifies a crop and corrects its box."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from devit_model.backbones.dinov2 import Dinov2
from devit_model.constants import PATCH_SIZE
from devit_model.layers.lora import LoraAdapters
from devit_model.layers.merging import merge_adapters
from devit_model.ops.boxes import compute_cell_coverage
from devit_model.transforms.crops import CROP_CONTEXT
from devit_model.transforms.preprocessing import IMAGENET_STATISTICS, normalize_images

_LAYOUT_INPUT_WIDTH = 2048  # For all patches of a crop together.
_LAYOUT_HIDDEN_WIDTH = 256
_LOGIT_SCALE = 10
_BOX_DELTA_DIVISOR = 5


class CropPredictions(NamedTuple):
    """The crop refiner's output.

    Attributes:
        class_logits: Given that the crop shows one of the classes, shape [crops, classes].
        quality_logits: That it shows one of the classes, and that the box is accurate, shape [crops].
        box_deltas: Corrections of x0, y0, x1 and y1 in units of `compute_crop_extents`, shape [crops, 4].
    """

    class_logits: Tensor
    quality_logits: Tensor
    box_deltas: Tensor


class CropRefiner(nn.Module):
    """LoRA adapters for a frozen DINOv2, and the heads on its output.

    Attributes:
        side: The height and width of a crop, in pixels.
        center: The examples' mean descriptor (see `encode_crops`), which is subtracted from every descriptor.
        prototypes: Each class's centered descriptor, shape [classes, 2 * width].
    """

    center: Tensor
    prototypes: Tensor
    box_pooling_weights: Tensor

    def __init__(self, backbone: Dinov2, class_count: int, crop_size: int) -> None:
        super().__init__()
        width = backbone.embed.out_features
        grid_size = crop_size // PATCH_SIZE
        self.crop_size = crop_size
        self.adapters = nn.ModuleList(LoraAdapters(block) for block in backbone.blocks)
        self.merged_network: Dinov2 | None = None
        self.register_buffer("center", torch.zeros(2 * width))
        self.register_buffer("prototypes", torch.zeros(class_count, 2 * width))
        self.readout = nn.Linear(2 * width, class_count + 1)  # A residual for each class logit, and the quality logit.
        # The spatial layout of the patches predicts the 4 box deltas and a term of the quality logit.
        self.patch_projection = nn.Linear(width, _LAYOUT_INPUT_WIDTH // grid_size**2)
        hidden_layer = nn.Linear(self.patch_projection.out_features * grid_size**2, _LAYOUT_HIDDEN_WIDTH)
        output_layer = nn.Linear(_LAYOUT_HIDDEN_WIDTH, 5)
        self.layout_head = nn.Sequential(nn.GELU(), hidden_layer, nn.GELU(), output_layer)
        for parameter in [*self.readout.parameters(), *output_layer.parameters()]:
            nn.init.zeros_(parameter)

        box = grid_size / 2 * (1 + torch.tensor([[-1, -1, 1, 1]]) / CROP_CONTEXT)  # In patches of the crop.
        coverage = compute_cell_coverage(box, grid_size, grid_size).flatten()
        self.register_buffer("box_pooling_weights", F.normalize(coverage, p=1, dim=0), persistent=False)

    def merge_adapters(self, backbone: Dinov2) -> None:
        """Run a merged copy of the frozen `backbone` from now on. The module can then no longer be trained or saved."""
        self.merged_network = merge_adapters(backbone, backbone.blocks, self.adapters)

    def encode_crops(self, backbone: Dinov2, crops: Tensor) -> tuple[Tensor, Tensor]:
        """Run the adapted `backbone` on uint8 `crops` [crops, 3, size, size].

        Returns:
            Descriptors [crops, 2 * width], which concatenate the class token and the mean feature inside the box, and
            patch features [crops, patches, width].
        """
        pixels = normalize_images(crops, IMAGENET_STATISTICS)
        if self.merged_network is None:
            tokens = backbone.compute_tokens(pixels, self.adapters)  # type: ignore[arg-type]
        else:
            tokens = self.merged_network.compute_tokens(pixels, [None] * len(self.adapters))
        return torch.cat([tokens[:, 0], self.box_pooling_weights @ tokens[:, 1:]], 1), tokens[:, 1:]

    def forward(self, backbone: Dinov2, crops: Tensor) -> CropPredictions:
        """Classify uint8 `crops` [crops, 3, size, size] and correct their boxes, with the frozen `backbone`."""
        descriptors, patch_features = self.encode_crops(backbone, crops)
        descriptors = F.normalize(descriptors - self.center, dim=1)
        readout = _LOGIT_SCALE * self.readout(descriptors)
        layout_outputs = self.layout_head(self.patch_projection(patch_features / 2).flatten(1))
        return CropPredictions(
            class_logits=_LOGIT_SCALE * descriptors @ self.prototypes.T + readout[:, :-1],
            quality_logits=readout[:, -1] + layout_outputs[:, 4],
            box_deltas=layout_outputs[:, :4] / _BOX_DELTA_DIVISOR,
        )
