"""An in-memory cache of the frozen encoder and its outputs, for processes that build banks repeatedly."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence

from torch import Tensor

from devit_model.backends.device import DeviceConfig
from devit_model.models.encoder import Encoder, ImageFeatures
from devit_model.models.factory import build_encoder
from prototypes.bank.models import Model
from prototypes.support.samples import ImageEncoder

_DEFAULT_MAX_BYTES = 1 << 30  # About 250 images with `devit-s`.


class EncoderCache:
    """Pass one instance to successive calls of `build_bank`, and they encode only images that are new or changed.

    Entries are keyed by the pixels, the model, the device and the precision, so unrelated builds can share a cache.
    The most recently used encoder stays loaded as well. The cache is thread-safe.

    Args:
        max_bytes: The maximum total size of the features, which stay on the build's device. The least recently used
            are evicted.

    Attributes:
        size_bytes: The current total size of the features.
    """

    def __init__(self, max_bytes: int = _DEFAULT_MAX_BYTES) -> None:
        self.size_bytes = 0
        self._max_bytes = max_bytes
        self._entries: OrderedDict[Hashable, ImageFeatures] = OrderedDict()
        self._encoders: dict[str, Encoder] = {}  # At most one entry.
        self._lock = threading.Lock()

    def load_encoder(self, model: Model, device_config: DeviceConfig) -> tuple[Encoder, ImageEncoder]:
        """Return the frozen encoder of `model` on `device_config`, and a function that calls it through the cache."""
        encoder_key = repr((model.config, model.record.weights, device_config))
        with self._lock:
            if encoder_key not in self._encoders:
                self._encoders.clear()  # Free the previous encoder before the next one is loaded.
                self._encoders[encoder_key] = build_encoder(model.config, model.state, device_config)
            encoder = self._encoders[encoder_key]

        def encode_images(images: Sequence[Tensor]) -> list[ImageFeatures]:
            return [self._encode_image(encoder, encoder_key, image) for image in images]

        return encoder, encode_images

    def _encode_image(self, encoder: ImageEncoder, encoder_key: str, image: Tensor) -> ImageFeatures:
        key = (encoder_key, image.shape, hashlib.sha256(image.contiguous().numpy().data).digest())
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
        (image_features,) = encoder([image])
        with self._lock:
            if key not in self._entries:
                self._entries[key] = image_features
                self.size_bytes += _count_bytes(image_features)
            while self.size_bytes > self._max_bytes:
                _, evicted_features = self._entries.popitem(last=False)
                self.size_bytes -= _count_bytes(evicted_features)
        return image_features


def _count_bytes(image_features: ImageFeatures) -> int:
    return image_features.features.nbytes + sum(tensor.nbytes for tensor in vars(image_features.proposals).values())
