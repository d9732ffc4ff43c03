"""OWL-ViT adapted to a bank's examples with LoRA, with a logit for each class."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from devit_model.backbones.owlvit import EMBEDDING_WIDTH, OWL_WIDTH, OwlProposer
from devit_model.layers.lora import LoraAdapters
from devit_model.layers.merging import merge_adapters
from devit_model.structures.prototypes import Prototypes, apply_whitening

_SIMILARITY_WEIGHT = 8
_OBJECTNESS_WEIGHT = 0.3
_LOGIT_OFFSET = 4


class AdaptedProposer(nn.Module):
    """The changes to a frozen `OwlProposer`. They start at zero: untrained, it scores by similarity to prototypes."""

    def __init__(self, proposer: OwlProposer, class_count: int) -> None:
        super().__init__()
        self.adapters = nn.ModuleList(LoraAdapters(module) for module in [*proposer.blocks, proposer.heads])
        self.prototype_offsets = nn.Parameter(torch.zeros(class_count, EMBEDDING_WIDTH))
        self.bias = nn.Parameter(torch.zeros(class_count))
        self.readout = nn.Parameter(torch.zeros(1 + class_count, OWL_WIDTH))  # Row 0 is shared by all classes.
        self.merged_network: OwlProposer | None = None

    def forward(
        self,
        proposer: OwlProposer,
        images: Tensor,
        prototypes: Prototypes,
        patch_indices: Tensor | None = None,
        with_embeddings: bool = False,
    ) -> tuple[Tensor, ...]:
        """Predict a box and class logits for each patch.

        Args:
            proposer: The frozen network that this module adapts.
            images: uint8 tensor [images, 3, side, side]. See `OwlProposer.predict_patches`.
            prototypes: The bank's classes.
            patch_indices: Run only on these patches, which makes a training step cheaper.
            with_embeddings: Also return the rest of what `Proposals` need.

        Returns:
            Normalized xyxy boxes [images * patches, 4] and logits [images * patches, classes]. Optionally also the
            objectness [images * patches] and the embeddings before whitening [images * patches, EMBEDDING_WIDTH].
        """
        assert prototypes.embeddings is not None
        network = proposer if self.merged_network is None else self.merged_network
        adapters = self.adapters if self.merged_network is None else None
        outputs = network.predict_patches(images.to(self.bias.device), adapters, patch_indices)  # type: ignore[arg-type]
        tokens, boxes, objectness, embeddings = (output.flatten(0, 1) for output in outputs)
        whitened_embeddings = apply_whitening(embeddings, prototypes.embedding_whitening)
        similarities = whitened_embeddings @ (prototypes.embeddings + self.prototype_offsets).T
        residuals = tokens @ self.readout.T
        logits = _SIMILARITY_WEIGHT * similarities + _OBJECTNESS_WEIGHT * F.logsigmoid(objectness)[..., None]
        logits = logits - _LOGIT_OFFSET + self.bias + residuals[..., :1] + residuals[..., 1:]
        return (boxes, logits, objectness, embeddings) if with_embeddings else (boxes, logits)

    def merge_adapters(self, proposer: OwlProposer) -> None:
        """Run a merged copy of the frozen `proposer` from now on. The module can then no longer be trained or saved."""
        self.merged_network = merge_adapters(proposer, [*proposer.blocks, proposer.heads], self.adapters)
