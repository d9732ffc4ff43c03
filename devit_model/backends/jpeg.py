"""Decode JPEGs on the model's device: on a CUDA GPU, with nvJPEG."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

# torchvision deprecates its decoders in favor of TorchCodec's, which is not a dependency.
warnings.filterwarnings("ignore", "The image decoding and encoding capabilities", DeprecationWarning)


def decode_jpegs(files: Sequence[bytes], device: torch.device) -> list[Tensor]:
    """Decode a batch of baseline JPEGs at full size. Their EXIF orientation is not applied.

    Args:
        files: The content of each file.
        device: A CUDA device, or the CPU.

    Returns:
        uint8 RGB tensors [3, height, width] on `device`.

    Raises:
        RuntimeError: A file is damaged, or torchvision has no decoder for `device`.
    """
    from torchvision.io import ImageReadMode, decode_jpeg  # Slow to import.

    buffers = [torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in files]
    return decode_jpeg(buffers, ImageReadMode.RGB, device)
