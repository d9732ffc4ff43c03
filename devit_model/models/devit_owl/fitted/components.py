"""Everything that a bank has fitted, its serialization, and the list of score components."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from devit_model.backbones.owlvit import OwlProposer
from devit_model.backends.device import make_constant
from devit_model.backends.onednn import linear
from devit_model.config import ScoreFusionConfig
from devit_model.models.devit_owl.fitted.adapted_proposer import AdaptedProposer
from devit_model.models.devit_owl.fitted.crop_refiner import CropRefiner
from devit_model.models.devit_owl.fitted.patch_matcher import PatchMatcher
from devit_model.models.devit_owl.similarity import DevitOwlSimilarityMaps
from devit_model.models.encoder import Encoder
from devit_model.models.prototype_model import load_statistics
from devit_model.state_dicts import StateDict, add_key_prefix, strip_key_prefix
from devit_model.structures.prototypes import apply_whitening

# The second stage's score components, with their values for a candidate that gets no crop.
CROP_SCORE_DEFAULTS = {"crop_class": -1.0, "crop_fit": -2.5, "patch_matcher": -1.0}
SCORE_COMPONENTS = ("prototypes", "classifier", "regression", "adapted_proposer", *CROP_SCORE_DEFAULTS)


@dataclass(frozen=True)
class FittedComponents:
    """A bank's fitted components. Each is optional.

    Attributes:
        adapted_proposer: Replaces the frozen proposer's boxes, and adds a first-stage score.
        crop_refiner: Scores crops and corrects their boxes.
        tensors: The kernel regression's "points" and "coefficients", and the statistics for `devit_model.ops.outliers`.
        patch_matcher: Scores crops by small details.
    """

    adapted_proposer: AdaptedProposer | None = None
    crop_refiner: CropRefiner | None = None
    tensors: StateDict = field(default_factory=dict)
    patch_matcher: PatchMatcher | None = None

    def get_state(self) -> StateDict:
        """Return all weights in float16 on the CPU, as a bank's `fitted_state`."""
        state = dict(self.tensors)
        if self.patch_matcher is not None:
            state |= add_key_prefix("patch_matcher", self.patch_matcher.get_state())
        if self.adapted_proposer is not None:
            state |= add_key_prefix("adapted_proposer", self.adapted_proposer.state_dict())
        if self.crop_refiner is not None:
            state |= add_key_prefix("crop_refiner", self.crop_refiner.state_dict())
        return {key: value.cpu().half() for key, value in state.items()}

    @classmethod
    def load(
        cls, state: StateDict, fusion_config: ScoreFusionConfig, encoder: Encoder, class_count: int
    ) -> "FittedComponents":
        """Load frozen components in float32.

        Args:
            state: The result of `get_state`.
            fusion_config: Provides the crop refiner's input size.
            encoder: The networks that the components adapt. The components go to its device.
            class_count: The number of classes in the bank.
        """
        assert isinstance(encoder.proposer, OwlProposer)
        device = encoder.device
        adapted_proposer = None
        if proposer_state := strip_key_prefix("adapted_proposer", state):
            adapted_proposer = AdaptedProposer(encoder.proposer, class_count)
            adapted_proposer.requires_grad_(False).to(device).load_state_dict(proposer_state)
        crop_refiner = None
        if fusion_config.crop_size:
            crop_refiner = CropRefiner(encoder.backbone, class_count, fusion_config.crop_size)
            crop_refiner.requires_grad_(False).to(device).load_state_dict(strip_key_prefix("crop_refiner", state))
        patch_matcher = None
        if matcher_state := strip_key_prefix("patch_matcher", state):
            patch_matcher = PatchMatcher.load(matcher_state, device)
        return cls(adapted_proposer, crop_refiner, load_statistics(state, device), patch_matcher)


def make_weight_vector(
    fusion_config: ScoreFusionConfig, device: torch.device, first_stage_only: bool = False
) -> Tensor:
    """Create the weights of `fusion_config` as a tensor [components] in the order of `SCORE_COMPONENTS`.

    Args:
        fusion_config: A component that it does not list has the weight 0.
        device: Where to create the tensor.
        first_stage_only: Give the weight 0 to the components that are computed from crops.
    """
    weights = fusion_config.weights
    if first_stage_only:
        weights = weights | dict.fromkeys(CROP_SCORE_DEFAULTS, 0.0)
    return make_constant([weights.get(name, 0.0) for name in SCORE_COMPONENTS], device)


def compute_descriptors(maps: DevitOwlSimilarityMaps) -> Tensor:
    """Concatenate the whitened feature and embedding of each proposal in `maps` to a unit vector [proposals, n]."""
    embeddings = apply_whitening(maps.proposals.embeddings, maps.prototypes.embedding_whitening)
    return torch.cat([maps.proposal_features, embeddings], 1) / 2**0.5


def compute_kernel(descriptors: Tensor, other_descriptors: Tensor) -> Tensor:
    """Compute the regression kernel max(0, cosine)² of `descriptors` [m, n] and `other_descriptors` [k, n]: [m, k]."""
    return linear(descriptors, other_descriptors).clamp(min=0).square()
