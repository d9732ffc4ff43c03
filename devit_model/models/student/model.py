"""The student's encoder and detection model. Its bank stores the adapters, and the class embeddings as prototypes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from devit_model import pretrained
from devit_model.backbones import owlvit
from devit_model.backends.device import DeviceConfig
from devit_model.config import ModelConfig
from devit_model.models.base import Architecture, BankState, DetectionHeads, DetectionModel
from devit_model.models.devit_owl.fitted.adapted_proposer import AdaptedProposer
from devit_model.models.encoder import Encoder, ImageFeatures, StaticInputs
from devit_model.models.factory import build_encoder
from devit_model.models.student.config import make_student_config
from devit_model.models.student.domain_filter import DOMAIN_PREFIX, apply_domain_filter
from devit_model.models.student.postprocessing import select_candidates
from devit_model.ops.finite import record_finite
from devit_model.registry import OWL_MODEL_NAME
from devit_model.state_dicts import StateDict, add_key_prefix, strip_key_prefix
from devit_model.structures.detections import DetectionBatch
from devit_model.structures.proposals import Proposals
from devit_model.structures.prototypes import Prototypes
from devit_model.transforms.preprocessing import resize_images

PROPOSER_PREFIX = "adapted_proposer"  # Of the keys in the bank's `fitted_state`.


class StudentEncoder(Encoder):
    """Holds the frozen OWL-ViT. It computes no features, since the only pass is the bank's adapted one."""

    proposer: owlvit.OwlProposer

    def __init__(self, config: ModelConfig) -> None:
        nn.Module.__init__(self)
        self.config = config
        self.proposer = self._create_proposer()

    def _create_proposer(self) -> owlvit.OwlProposer:
        return owlvit.OwlProposer()

    def read_pretrained_state(self) -> StateDict:
        """Read the weights of OWL-ViT."""
        state = pretrained.load_converted_weights(OWL_MODEL_NAME, owlvit.convert_transformers_weights)
        return add_key_prefix("proposer", state)

    def forward(self, images: Sequence[Tensor], *args: object, **kwargs: object) -> list[ImageFeatures]:
        """Return empty features for each of `images`. Their size is 1 × 1, since the student's boxes are normalized."""
        empty = self.proposer.pos_embed[:0]
        return [ImageFeatures((1, 1), empty, Proposals.create_empty(self.device)) for _ in images]


@dataclass(frozen=True)
class StudentModel(DetectionModel):
    """Detects with the `adapted_proposer` alone."""

    encoder: StudentEncoder
    prototypes: Prototypes
    adapted_proposer: AdaptedProposer
    domain_state: StateDict  # For `apply_domain_filter`, on the device.

    def __call__(
        self,
        image_features: Sequence[ImageFeatures],
        images: Sequence[Tensor],
        with_masks: bool = False,
        class_mask: Tensor | None = None,
        thresholds: Tensor | None = None,
    ) -> list[DetectionBatch]:
        candidates = self.detect_padded(self.prepare_inputs(images))
        if class_mask is not None:
            is_reported = class_mask.to(candidates.labels.device)[candidates.labels]
            candidates = replace(candidates, scores=candidates.scores * is_reported)
        return candidates.split_by_image()

    def prepare_inputs(self, images: Sequence[Tensor]) -> StaticInputs:
        size = self.heads.config.max_size
        return {"images": resize_images(self.encoder.transfer_images(images), size, size)}

    @torch.no_grad()
    def detect_padded(self, inputs: StaticInputs, thresholds: Tensor | None = None) -> DetectionBatch:
        images = inputs["images"]
        boxes, logits, _, embeddings = self.adapted_proposer(
            self.encoder.proposer, images, self.prototypes, with_embeddings=True
        )
        logits = apply_domain_filter(logits, embeddings, images.shape[0], self.domain_state)
        record_finite(boxes, logits)
        return select_candidates(boxes, logits, images.shape[0])

    def merge_adapters(self) -> None:
        self.adapted_proposer.merge_adapters(self.encoder.proposer)

    def get_stages(self) -> dict[str, nn.Module]:
        return {"student": self.adapted_proposer}


def load_frozen_proposer(state: StateDict, device_config: DeviceConfig) -> owlvit.OwlProposer:
    """Load the pretrained network of a student whose model has `state`, on `device_config`."""
    encoder = build_encoder(make_student_config(owlvit.OWL_IMAGE_SIZE), state, device_config)
    assert isinstance(encoder, StudentEncoder)
    return encoder.proposer


def load_adapted_proposer(frozen_proposer: owlvit.OwlProposer, state: StateDict, class_count: int) -> AdaptedProposer:
    """Create trainable adapters of `frozen_proposer` for `class_count` classes, from a bank's fitted `state`."""
    proposer = AdaptedProposer(frozen_proposer, class_count).to(frozen_proposer.pos_embed.device)
    if proposer_state := strip_key_prefix(PROPOSER_PREFIX, state):
        proposer.load_state_dict(proposer_state)
    return proposer


def _create_model(
    encoder: Encoder, heads: DetectionHeads, device_config: DeviceConfig, bank: BankState
) -> DetectionModel:
    assert isinstance(encoder, StudentEncoder)
    assert bank.prototypes is not None
    proposer = load_adapted_proposer(encoder.proposer, bank.fitted_state, len(bank.prototypes.classes))
    domain_state = strip_key_prefix(DOMAIN_PREFIX, bank.fitted_state)
    domain_state = {key: tensor.to(device_config.device) for key, tensor in domain_state.items()}
    return StudentModel(encoder, heads, device_config, bank.prototypes, proposer.requires_grad_(False), domain_state)


ARCHITECTURE = Architecture(
    create_encoder=StudentEncoder,
    create_heads=lambda config, state, device: DetectionHeads(config),
    create_model=_create_model,
)
