"""Convert a batch of images to tensors, and decode the JPEGs among them on the model's device."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from devit_model.backends.jpeg import decode_jpegs
from devit_model.transforms.dihedral import FLIP_X_BIT, FLIP_Y_BIT, TRANSPOSE_BIT, apply_dihedral_transform
from prototypes.images.decoding import DecodedImage, decode_image
from prototypes.images.jpeg import EncodedJpeg
from prototypes.images.tensors import to_tensor

logger = logging.getLogger("devit")

InputImage = DecodedImage | EncodedJpeg

_MAX_PIXEL_COUNT = 2**24  # The device decodes at full size. A larger JPEG is left to the CPU, which can reduce it.
_MAX_MEAN_ERROR = 4.0  # In gray levels. Decoders differ in their rounding and their upsampling of color.
_TRANSFORMS_BY_ORIENTATION = {
    2: FLIP_X_BIT,
    3: FLIP_X_BIT | FLIP_Y_BIT,
    4: FLIP_Y_BIT,
    5: TRANSPOSE_BIT,
    6: TRANSPOSE_BIT | FLIP_X_BIT,
    7: TRANSPOSE_BIT | FLIP_X_BIT | FLIP_Y_BIT,
    8: TRANSPOSE_BIT | FLIP_Y_BIT,
}


class DeviceDecoder:
    """Decodes JPEGs on `device`, if its first result agrees with that of the CPU decoder.

    Attributes:
        is_enabled: Whether `defer_decoding` accepts any file. It is false until the owner sets it.
    """

    def __init__(self, device: torch.device) -> None:
        self.is_enabled = False
        self._device = device
        self._is_verified = False

    def defer_decoding(self, data: object) -> EncodedJpeg | None:
        """Parse the header of the file content `data`, if the device should decode it. Otherwise return None."""
        jpeg = EncodedJpeg.parse(data) if self.is_enabled and isinstance(data, bytes) else None
        return jpeg if jpeg and jpeg.width * jpeg.height <= _MAX_PIXEL_COUNT else None

    def load_pixels(self, images: Sequence[InputImage]) -> list[Tensor]:
        """Return the upright uint8 pixels [3, height, width] of `images`. Those of an `EncodedJpeg` have full size.

        Raises:
            ImageError: A JPEG is damaged.
        """
        jpegs = [image for image in images if isinstance(image, EncodedJpeg)]
        jpeg_pixels = iter(self._decode_jpegs(jpegs) if jpegs else [])
        return [next(jpeg_pixels) if isinstance(image, EncodedJpeg) else to_tensor(image) for image in images]

    def _decode_jpegs(self, jpegs: Sequence[EncodedJpeg]) -> list[Tensor]:
        if not self.is_enabled:
            return list(map(_decode_on_cpu, jpegs))
        try:
            stored_pixels = decode_jpegs([jpeg.data for jpeg in jpegs], self._device)
        except (RuntimeError, ImportError) as error:
            cpu_pixels = list(map(_decode_on_cpu, jpegs))  # For a damaged file, this raises an error with the cause.
            if not self._is_verified:
                self._disable(str(error).partition("\n")[0])
            return cpu_pixels
        pixels = list(map(_apply_orientation, stored_pixels, jpegs, strict=True))
        if not self._is_verified:
            expected = _decode_on_cpu(jpegs[0])
            actual = pixels[0].cpu()
            if actual.shape != expected.shape or (actual.float() - expected).abs().mean() > _MAX_MEAN_ERROR:
                self._disable("its pixels differ from those of the CPU decoder")
                return list(map(_decode_on_cpu, jpegs))
            self._is_verified = True
        return pixels

    def _disable(self, reason: str) -> None:
        logger.warning("JPEGs are decoded on the CPU, because the decoder of %s failed: %s", self._device, reason)
        self.is_enabled = False


def _apply_orientation(pixels: Tensor, jpeg: EncodedJpeg) -> Tensor:
    transform = _TRANSFORMS_BY_ORIENTATION.get(jpeg.orientation)
    return apply_dihedral_transform(pixels, transform) if transform else pixels


def _decode_on_cpu(jpeg: EncodedJpeg) -> Tensor:
    return to_tensor(decode_image(jpeg.data))
