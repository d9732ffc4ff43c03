"""The encoder and the detection models of the default architecture: plain, and with a bank's fitted components."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn

from devit_model import pretrained
from devit_model.backbones import owlvit
from devit_model.backends.device import DeviceConfig, copy_to_device
from devit_model.config import ScoreFusionConfig
from devit_model.models.base import Architecture, BankState, DetectionHeads, DetectionModel
from devit_model.models.devit_owl.fitted.components import FittedComponents
from devit_model.models.devit_owl.fitted.heads import FittedHeads
from devit_model.models.devit_owl.heads import DevitOwlHeads
from devit_model.models.encoder import Encoder, ImageFeatures, StaticInputs
from devit_model.models.prototype_model import PrototypeModel
from devit_model.ops.finite import record_finite
from devit_model.registry import OWL_MODEL_NAME
from devit_model.state_dicts import StateDict, add_key_prefix
from devit_model.structures.detections import DetectionBatch
from devit_model.structures.proposals import Proposals
from devit_model.structures.prototypes import Prototypes
from devit_model.transforms.padded_crops import PaddedImages
from devit_model.transforms.preprocessing import resize_images


class DevitOwlEncoder(Encoder):
    """DINOv2 features and OWL-ViT proposals."""

    input_size_fields = (*Encoder.input_size_fields, "proposals")
    proposer: owlvit.OwlProposer

    def _create_proposer(self) -> owlvit.OwlProposer:
        return owlvit.OwlProposer()

    def read_pretrained_state(self) -> StateDict:
        """Read the weights of DINOv2 and OWL-ViT."""
        backbone_state = super().read_pretrained_state()
        proposer_state = pretrained.load_converted_weights(OWL_MODEL_NAME, owlvit.convert_transformers_weights)
        return backbone_state | add_key_prefix("proposer", proposer_state)

    @property
    def proposer_size(self) -> int:
        """The side of the frozen proposer's input in pixels, which gives `config.proposals` patches."""
        return owlvit.OWL_PATCH_SIZE * min(owlvit.OWL_GRID_SIZE, math.isqrt(self.config.proposals))

    def _propose_boxes(self, images: Sequence[Tensor], resized_images: Tensor) -> list[Proposals]:
        return self.proposer(images, resized_images, self.proposer_size)

    def prepare_inputs(self, images: Sequence[Tensor], proposer_size: int | None = None) -> StaticInputs:
        """See `Encoder.prepare_inputs`. OWL-ViT's input is a square of `proposer_size` pixels, so it runs later."""
        images = self.transfer_images(images)
        image_features = self(images, with_proposals=False)
        proposer_size = proposer_size or self.proposer_size
        proposer_images = resize_images(images, proposer_size, proposer_size)
        return self._pad_features(image_features) | {"proposer_images": proposer_images}

    def _get_static_proposals(self, inputs: StaticInputs) -> list[Proposals]:
        _, boxes, objectness, embeddings = self.proposer.predict_patches(inputs["proposer_images"])
        record_finite(boxes, objectness, embeddings)
        return owlvit.make_proposals(boxes, objectness, embeddings, inputs["bounds"][:, None])


@dataclass(frozen=True)
class FittedDevitOwlModel(DetectionModel):
    """The model of a bank that has fitted components. It has no masks, and needs no thresholds for crowded images.

    Attributes:
        components: The bank's fitted components, on the device.
        fusion_config: How their scores and boxes are combined.
    """

    encoder: DevitOwlEncoder
    heads: DevitOwlHeads
    prototypes: Prototypes
    components: FittedComponents
    fusion_config: ScoreFusionConfig

    def __call__(
        self,
        image_features: Sequence[ImageFeatures],
        images: Sequence[Tensor],
        with_masks: bool = False,
        class_mask: Tensor | None = None,
        thresholds: Tensor | None = None,
    ) -> list[DetectionBatch]:
        results = self._make_fitted_heads()(image_features, images)
        if class_mask is None:
            return results
        class_mask = copy_to_device(class_mask, self.device_config.device)
        return [detections[class_mask[detections.labels]] for detections in results]

    def prepare_inputs(self, images: Sequence[Tensor]) -> StaticInputs | None:
        """See `DetectionModel.prepare_inputs`."""
        images = self.encoder.transfer_images(images)
        inputs: StaticInputs = {}
        if self.components.crop_refiner is not None or self.components.patch_matcher is not None:
            if (padded_images := PaddedImages.create(images)) is None:
                return None
            inputs = {"pixels": padded_images.pixels, "pixel_bounds": padded_images.bounds}
        proposer_size = self.fusion_config.proposer_size or owlvit.OWL_IMAGE_SIZE
        if self.components.adapted_proposer is None:
            proposer_size = self.encoder.proposer_size
        return inputs | self.encoder.prepare_inputs(images, proposer_size)

    def detect_padded(self, inputs: StaticInputs, thresholds: Tensor | None = None) -> DetectionBatch:
        """See `DetectionModel.detect_padded`."""
        image_features = self.encoder.complete_features(inputs, self.uses_frozen_proposals)
        crop_sources = PaddedImages(inputs["pixels"], inputs["pixel_bounds"]) if "pixels" in inputs else ()
        batch = self._make_fitted_heads().detect_padded(image_features, inputs["proposer_images"], crop_sources)
        return replace(batch, boxes=batch.boxes / inputs["bounds"][:, None])

    @property
    def uses_frozen_proposals(self) -> bool:
        """False for a bank whose adapted proposer provides all proposals."""
        return self.fusion_config.proposer_size is None or self.components.adapted_proposer is None

    def merge_adapters(self) -> None:
        """See `DetectionModel.merge_adapters`."""
        if self.components.adapted_proposer is not None:
            self.components.adapted_proposer.merge_adapters(self.encoder.proposer)
        if self.components.crop_refiner is not None:
            self.components.crop_refiner.merge_adapters(self.encoder.backbone)

    def _make_fitted_heads(self) -> FittedHeads:
        return FittedHeads(
            self.encoder, self.heads, self.device_config, self.prototypes, self.components, self.fusion_config
        )

    def get_stages(self) -> dict[str, nn.Module]:
        """Return the encoder's stages and the fitted networks."""
        # These keys are released names in the output of `devit bench`.
        stages = {"tuned proposer": self.components.adapted_proposer, "second look": self.components.crop_refiner}
        return super().get_stages() | {name: network for name, network in stages.items() if network is not None}


def _create_model(
    encoder: Encoder, heads: DetectionHeads, device_config: DeviceConfig, bank: BankState
) -> DetectionModel:
    if bank.fusion_config is None:
        return PrototypeModel.create(encoder, heads, device_config, bank)
    assert isinstance(encoder, DevitOwlEncoder)
    assert isinstance(heads, DevitOwlHeads)
    assert bank.prototypes is not None
    components = FittedComponents.load(bank.fitted_state, bank.fusion_config, encoder, len(bank.prototypes.classes))
    return FittedDevitOwlModel(encoder, heads, device_config, bank.prototypes, components, bank.fusion_config)


ARCHITECTURE = Architecture(
    create_encoder=DevitOwlEncoder,
    create_heads=lambda config, state, device: DevitOwlHeads(config),
    create_model=_create_model,
)
