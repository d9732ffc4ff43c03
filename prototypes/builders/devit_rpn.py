"""Build a bank for one of the DE-ViT authors' checkpoints, by the authors' training-free procedure."""

from collections.abc import Sequence

from torch import Tensor

from devit_model.structures.prototypes import Prototypes
from prototypes.bank.bank import Bank
from prototypes.bank.models import AUTHORS_THRESHOLD
from prototypes.builders.base import BankBuilder
from prototypes.images.tensors import to_tensor
from prototypes.support.dataset import SupportImage
from prototypes.support.encoding import EncodedSupportSet, encode_support_set
from prototypes.support.mean_prototypes import compute_class_prototypes, compute_instance_features
from prototypes.support.samples import SupportSample

_MAX_SAMPLE_COUNT = 24  # Retained in memory for validation.


class DevitRpnBankBuilder(BankBuilder):
    """Averages raw instance features, and takes the background prototypes from the checkpoint."""

    supports_clustering = True

    def encode_examples(self) -> tuple[EncodedSupportSet, None]:
        encoded = encode_support_set(
            self.request.support_set,
            self.encode_images,
            tile_size=None,
            use_masks=self.request.use_masks,
            progress=self.request.progress,
            max_sample_count=_MAX_SAMPLE_COUNT,
            instance_encoder=self._encode_instances,
        )
        return encoded, None

    def compute_prototypes(self, encoded: EncodedSupportSet) -> Prototypes:
        checkpoint_prototypes = self.request.model.prototypes
        assert checkpoint_prototypes is not None
        instances = encoded.instances
        clustering = self.request.settings.clustering
        classes = compute_class_prototypes(instances.features, instances.labels, self.class_count, clustering)
        return Prototypes(classes, checkpoint_prototypes.background.to(self.device_config.device))

    def get_default_threshold(self, bank: Bank) -> float:
        return AUTHORS_THRESHOLD

    def _encode_instances(
        self, support_image: SupportImage, sample: SupportSample, masks: Sequence[Tensor | None]
    ) -> Tensor:
        """Run the backbone again, because the authors preprocess support images differently from query images."""
        features = self.encoder.compute_support_features(to_tensor(support_image.image))
        return compute_instance_features(features, sample.image_features.size, sample.object_boxes, masks)
