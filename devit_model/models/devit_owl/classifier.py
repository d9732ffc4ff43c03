"""The classifier of the default architecture, which predicts a correction to the training-free logit."""

import torch
from torch import Tensor

from devit_model.config import ModelConfig
from devit_model.layers.propagation import concatenate_channels
from devit_model.models.devit.classifier import OneVsRestClassifier
from devit_model.models.devit.similarity import TargetEmbedding, embed_profile, remove_value, select_largest_ascending
from devit_model.models.devit_owl.input_maps import PROPOSAL_MAP_COUNT, make_proposal_maps
from devit_model.models.devit_owl.similarity import DevitOwlSimilarityMaps
from devit_model.ops.padding import compact_indices

_PADDING_SIMILARITY = -10.0  # Far below any cosine similarity.
_FLIP_DIMENSIONS = ((), (2,), (3,), (2, 3))


class DevitOwlClassifier(OneVsRestClassifier):
    """Scores a pair from its expanded region, whose context distinguishes a whole object from a part."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, TargetEmbedding(1, config.map_width), PROPOSAL_MAP_COUNT, dropout=0.0)

    def compute_logit_corrections(
        self, maps: DevitOwlSimilarityMaps, proposal_indices: Tensor, labels: Tensor
    ) -> Tensor:
        """Predict what to add to the training-free logit of each pair.

        Args:
            maps: The similarity maps of the batch.
            proposal_indices: Indices into `maps.proposals`, shape [pairs], with an equal number for each image.
            labels: Class indices, shape [pairs]. The classes among an image's pairs compete with each other.

        Returns:
            Shape [blocks, pairs]: of every block in training mode, otherwise of the last block only.
        """
        size = self.config.classifier_side
        regions = maps.expand_regions(maps.proposals.boxes[proposal_indices])
        target, competitors = self._pool_class_similarities(maps, regions, labels)
        background = maps.pool_background_embedding(self.background, regions, size)
        inputs = concatenate_channels(self.target(target), embed_profile(self.other_classes, competitors), background)
        proposal_maps = make_proposal_maps(maps, proposal_indices, labels, regions, size)
        # The quality of a box is invariant to flips, so the mean over flips has less noise.
        flips = _FLIP_DIMENSIONS[:1] if self.training else _FLIP_DIMENSIONS
        corrections = [self.one_vs_rest(inputs.flip(flip), [proposal_maps.flip(flip)]) for flip in flips]
        return torch.stack(corrections).mean(0)

    def _pool_class_similarities(
        self, maps: DevitOwlSimilarityMaps, regions: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Rearrange the similarities (Eq. 2) among the classes that occur in each image's pairs.

        Returns:
            The similarity to the pair's class [pairs, size, size], and the highest similarities to its competing
            classes [pairs, size, size, n], in ascending order.
        """
        labels = maps.group_by_image(labels)
        class_count = len(maps.prototypes.classes)
        is_present = labels.new_zeros(len(labels), class_count, dtype=torch.bool).scatter(1, labels, True)
        present_classes, valid_mask = compact_indices(is_present, "classes")  # [images, present classes]
        similarity_maps = maps.project(maps.prototypes.classes[present_classes])
        similarity_maps = similarity_maps.where(valid_mask[..., None, None], _PADDING_SIMILARITY)
        similarities = maps.pool_maps(similarity_maps, regions, self.config.classifier_side).permute(0, 2, 3, 1)

        target_columns = (is_present.cumsum(1) - 1).gather(1, labels).flatten()
        target_columns = target_columns.clamp(max=present_classes.shape[1] - 1)  # A static capacity may overflow.
        target = similarities[torch.arange(len(similarities), device=similarities.device), :, :, target_columns]
        competitors = remove_value(select_largest_ascending(similarities, self.config.profile_length + 1), target)
        # An image with fewer classes than its batch gets what it would get alone: its best competitor, or zeros.
        best_competitor = competitors[..., -1:]
        padding = best_competitor * (best_competitor > _PADDING_SIMILARITY / 2)
        return target, competitors.where(competitors > _PADDING_SIMILARITY / 2, padding)
