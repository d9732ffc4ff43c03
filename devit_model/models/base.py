"""The interfaces that every architecture implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from devit_model.backends.device import DeviceConfig
from devit_model.config import ModelConfig, ScoreFusionConfig
from devit_model.models.encoder import Encoder, ImageFeatures, StaticInputs
from devit_model.ops.finite import record_finite
from devit_model.state_dicts import StateDict
from devit_model.structures.detections import DetectionBatch, copy_to_cpu
from devit_model.structures.prototypes import Prototypes


class DetectionHeads(nn.Module):
    """The trainable part of a model, which turns the frozen encoder's features into detections."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config

    def freeze(self, device: torch.device) -> Self:
        """Prepare the heads for inference on `device`, in place."""
        return self.eval().requires_grad_(False).to(device)

    def skip_unlikely_pairs(self, thresholds: Tensor | None) -> None:
        """Allow less work for candidates that score far below their class's `thresholds` [classes]. None forbids it."""


@dataclass(frozen=True)
class DetectionModel(ABC):
    """A frozen model with a bank's classes, ready for inference on one device.

    Attributes:
        encoder: Computes the `ImageFeatures` that the model is called with. Several models may share it.
        heads: The frozen heads.
        device_config: The device and the precision of `encoder` and `heads`.
        prototypes: On the device. None for an architecture that has no prototypes.
    """

    encoder: Encoder
    heads: DetectionHeads
    device_config: DeviceConfig
    prototypes: Prototypes | None

    @abstractmethod
    def __call__(
        self,
        image_features: Sequence[ImageFeatures],
        images: Sequence[Tensor],
        with_masks: bool = False,
        class_mask: Tensor | None = None,
        thresholds: Tensor | None = None,
    ) -> list[DetectionBatch]:
        """Detect objects in a batch of encoded images.

        Args:
            image_features: The output of `encoder` for `images`.
            images: uint8 tensors [3, height, width] on the device.
            with_masks: Also predict masks, if the model has a mask head.
            class_mask: Boolean [classes], true for the classes to report. The others still compete with them.
            thresholds: Each class's score threshold, shape [classes]. With it, a model may exceed
                `config.max_detections` in a crowded image.

        Returns:
            Each image's detections on the device, by descending score. Boxes are in pixels of `ImageFeatures.size`.
        """

    def detect(
        self,
        images: Sequence[Tensor],
        with_masks: bool = False,
        class_mask: Tensor | None = None,
        thresholds: Tensor | None = None,
    ) -> list[DetectionBatch]:
        """Run the whole model eagerly, on uint8 `images` [3, height, width] on any device. See also `__call__`.

        Returns:
            Each image's detections on the CPU, by descending score, with boxes normalized to [0, 1].
        """
        images = self.encoder.transfer_images(images)
        batch_features = self.encoder(
            images,
            with_intermediate_features=with_masks,
            with_proposals=self.uses_frozen_proposals,
        )
        for encoded in batch_features:
            record_finite(encoded.features, *vars(encoded.proposals).values())
        results = copy_to_cpu(self(batch_features, images, with_masks, class_mask, thresholds))
        return [
            replace(detections, boxes=detections.boxes / detections.boxes.new_tensor(encoded.size[::-1] * 2))
            for encoded, detections in zip(batch_features, results, strict=True)
        ]

    def prepare_inputs(self, images: Sequence[Tensor]) -> StaticInputs | None:
        """Run the first part of `detect` with static shapes: the steps that depend on the sizes of the uint8 `images`.

        It runs inside `use_static_shapes`, and must not synchronize with the device.

        Returns:
            The input of `detect_padded`, or None if the model has no static shapes for these images.
        """
        return None

    def detect_padded(self, inputs: StaticInputs, thresholds: Tensor | None = None) -> DetectionBatch:
        """Run the rest of `detect` on `inputs` from `prepare_inputs`, with `thresholds` on the device.

        It runs inside `use_static_shapes`, and may be captured in a CUDA graph. It must therefore neither synchronize
        nor copy from the host.

        Returns:
            A padded batch on the device, in any order, with boxes normalized to [0, 1].
        """
        raise NotImplementedError

    @property
    def uses_frozen_proposals(self) -> bool:
        """Whether `__call__` reads the encoder's proposals."""
        return True

    def merge_adapters(self) -> None:  # noqa: B027 - Most models have no adapters.
        """Merge the bank's LoRA adapters into private copies of the networks, which is faster and needs more memory."""

    def replace_prototypes(self, prototypes: Prototypes) -> Self:
        """Return a model that shares this one's weights, and uses `prototypes`, which may be on any device."""
        return replace(self, prototypes=prototypes.to(self.device_config.device))

    def get_stages(self) -> dict[str, nn.Module]:
        """Return the modules that `devit bench` times separately, under their names in its output."""
        return dict(self.encoder.named_children())


@dataclass(frozen=True)
class BankState:
    """What a bank adds to a model.

    Attributes:
        prototypes: On the model's device. None for an architecture that has no prototypes.
        fusion_config: How the fitted components are combined. None if the bank has none.
        fitted_state: The weights of the fitted components and the per-class statistics, on the CPU.
    """

    prototypes: Prototypes | None
    fusion_config: ScoreFusionConfig | None
    fitted_state: StateDict


@dataclass(frozen=True)
class Architecture:
    """The constructors of an architecture. Its `model` module defines one instance, named `ARCHITECTURE`.

    Attributes:
        create_encoder: Creates an encoder with random weights.
        create_heads: Creates heads for the device, with the shapes of the given state dict, but does not load it.
        create_model: Assembles a frozen encoder, frozen heads and a bank's state.
        config_determines_head_shapes: Whether `create_heads` needs no weights, and so runs on the meta device.
    """

    create_encoder: Callable[[ModelConfig], Encoder]
    create_heads: Callable[[ModelConfig, StateDict, torch.device], DetectionHeads]
    create_model: Callable[[Encoder, DetectionHeads, DeviceConfig, BankState], DetectionModel]
    config_determines_head_shapes: bool = True
