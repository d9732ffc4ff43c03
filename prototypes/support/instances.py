"""The feature vector of every annotated object, from which class prototypes are computed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from devit_model.state_dicts import StateDict
from devit_model.structures.prototypes import Prototypes, apply_whitening
from prototypes.support.clustering import compute_class_means


@dataclass(frozen=True)
class InstanceFeatures:
    """The instance prototypes of a support set, before whitening."""

    sample_keys: Tensor  # [instance_count]: the `SupportSample.key` of the image or tile that contains the instance
    labels: Tensor  # [instance_count]
    features: Tensor  # [instance_count, width]: backbone features
    embeddings: Tensor | None  # [instance_count, embedding_width]: proposer embeddings, if the model uses them

    def __getitem__(self, mask: Tensor) -> InstanceFeatures:
        """Select the instances where the boolean `mask` is true."""
        embeddings = None if self.embeddings is None else self.embeddings[mask]
        return InstanceFeatures(self.sample_keys[mask], self.labels[mask], self.features[mask], embeddings)

    @classmethod
    def concatenate(cls, parts: Sequence[InstanceFeatures]) -> InstanceFeatures:
        """Concatenate `parts`, of which there must be at least one. Either all or none of them have embeddings."""
        embeddings = [part.embeddings for part in parts if part.embeddings is not None]
        return cls(
            sample_keys=torch.cat([part.sample_keys for part in parts]),
            labels=torch.cat([part.labels for part in parts]),
            features=torch.cat([part.features for part in parts]),
            embeddings=torch.cat(embeddings) if embeddings else None,
        )

    def compute_prototypes(self, reference: Prototypes) -> Prototypes:
        """Compute the class prototypes of these instances.

        Args:
            reference: Provides the number of classes, the whitening transforms and the background prototypes.

        Returns:
            A copy of `reference` with new class means. The mean of a class without instances is zero.
        """

        def compute_means(vectors: Tensor, whitening: Tensor | None) -> Tensor:
            return compute_class_means(apply_whitening(vectors, whitening), self.labels, len(reference.classes))

        embeddings = None if self.embeddings is None else compute_means(self.embeddings, reference.embedding_whitening)
        classes = compute_means(self.features, reference.feature_whitening)
        return replace(reference, classes=classes, embeddings=embeddings)

    def get_state(self) -> StateDict:
        """Return the tensors that a bank stores as `Bank.instances`: on the CPU, in int32 and float16."""
        state = {"sample_keys": self.sample_keys.int(), "labels": self.labels.int(), "features": self.features.half()}
        if self.embeddings is not None:
            state["embeddings"] = self.embeddings.half()
        return {key: tensor.cpu() for key, tensor in state.items()}

    @classmethod
    def from_state(cls, state: StateDict) -> InstanceFeatures:
        """Restore the instances from `state`, a result of `get_state`."""
        embeddings = state["embeddings"].float() if "embeddings" in state else None
        return cls(state["sample_keys"].long(), state["labels"].long(), state["features"].float(), embeddings)
