"""The encoder and the constructors of the authors' architecture."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from devit_model.backends.device import DeviceConfig, copy_to_device
from devit_model.models.base import Architecture
from devit_model.models.devit_rpn.heads import DevitRpnHeads
from devit_model.models.devit_rpn.rpn import RegionProposer, pad_proposals
from devit_model.models.encoder import Encoder, StaticInputs
from devit_model.models.prototype_model import PrototypeModel
from devit_model.structures.proposals import Proposals
from devit_model.transforms import preprocessing


class DevitRpnEncoder(Encoder):
    """DINOv2 features and RPN proposals, with the preprocessing of the authors' code."""

    normalization = preprocessing.CLIP_STATISTICS  # The authors' detector uses these, although it runs DINOv2.
    allows_int8 = False  # The heads' sinusoidal embedding amplifies quantization error.
    resizes_on_host = True
    proposer: RegionProposer

    def _create_proposer(self) -> RegionProposer:
        return RegionProposer(self.config.proposer == "fpn", self.config.proposals)

    def freeze(self, device_config: DeviceConfig) -> Self:
        """Prepare for inference on `device_config`, in place, including the RPN's convolutions."""
        super().freeze(device_config)
        self.proposer.set_dtype(device_config.dtype)
        return self

    def prepare_inputs(self, images: Sequence[Tensor]) -> StaticInputs:
        """See `Encoder.prepare_inputs`. The RPN runs here too, since padding would change its features."""
        image_features = self(images)
        proposals = [pad_proposals(encoded.proposals, self.config.proposals) for encoded in image_features]
        return self._pad_features(image_features) | {
            "boxes": torch.stack([item.boxes for item in proposals]),
            "objectness": torch.stack([item.objectness for item in proposals]),
        }

    def _get_static_proposals(self, inputs: StaticInputs) -> list[Proposals]:
        return [
            Proposals(boxes, objectness, boxes[:, :0])
            for boxes, objectness in zip(inputs["boxes"], inputs["objectness"], strict=True)
        ]

    def _round_length(self, length: float) -> int:
        return max(1, int(length + 0.5))

    def _resize_images(self, images: Sequence[Tensor], height: int, width: int) -> Tensor:
        batch = torch.stack([preprocessing.resize_with_pillow(image, height, width) for image in images])
        return copy_to_device(batch, self.device)


ARCHITECTURE = Architecture(
    create_encoder=DevitRpnEncoder,
    create_heads=lambda config, state, device: DevitRpnHeads(config),
    create_model=PrototypeModel.create,
)
