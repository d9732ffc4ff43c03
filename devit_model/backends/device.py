"""Select the device and the floating-point precision."""

import ctypes
import platform
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from devit_model.backends import onednn
from devit_model.backends.options import DeviceOption, DeviceType, Precision
from devit_model.errors import UserError

_MIN_DRIVER_BY_CUDA_MAJOR = {"12": 525, "13": 580}
# Parameters of glibc's mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
_MALLOC_OPTIONS_MIB = {_M_TRIM_THRESHOLD: 256, _M_TOP_PAD: 64, _M_MMAP_THRESHOLD: 32}


@dataclass(frozen=True)
class DeviceConfig:
    """The device that a model runs on, and the precision of its matrix products.

    Attributes:
        device: Holds the weights.
        dtype: The floating-point type of matrix products.
        use_int8: Whether frozen transformer blocks multiply in 8 bits instead, where no gradient is needed.
    """

    device: torch.device
    dtype: torch.dtype
    use_int8: bool = False

    @classmethod
    def select(cls, precision: Precision = "auto", device: DeviceOption = "auto") -> "DeviceConfig":
        """Select the device and the dtype, and apply the process-wide settings that they need.

        Args:
            precision: "auto" selects reduced precision only where the device supports it natively, and so runs faster.
            device: See `resolve_device`.

        Raises:
            UserError: The requested device is unavailable.
        """
        torch_device = torch.device(resolve_device(device))
        if torch_device.type == "cpu":
            _configure_malloc()
        if precision == "fp32":
            if torch_device.type == "cuda":
                torch.backends.cudnn.allow_tf32 = False
            return cls(torch_device, torch.float32)
        if torch_device.type == "cuda":
            return cls(torch_device, torch.float16)
        if torch_device.type == "mps":
            return cls(torch_device, torch.float32)
        dtype = torch.bfloat16 if onednn.is_bfloat16_supported() else torch.float32
        return cls(torch_device, dtype, onednn.is_int8_supported())

    @property
    def is_full_precision(self) -> bool:
        """Whether all arithmetic is in float32."""
        return self.dtype == torch.float32 and not self.use_int8

    @property
    def dtype_name(self) -> str:
        """The dtype as it is recorded in outputs, such as "float32". "int8" means that the rest is in float32."""
        if self.use_int8 and self.dtype == torch.float32:
            return "int8"
        return str(self.dtype).removeprefix("torch.")

    def autocast(self) -> torch.autocast:
        """Return an autocast context for this dtype. It is disabled for float32."""
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def for_training(self) -> "DeviceConfig":
        """Return the configuration for training. Gradients underflow in float16, so it uses bfloat16 or float32."""
        if self.dtype != torch.float16:
            return self
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return DeviceConfig(self.device, torch.bfloat16 if has_bfloat16 else torch.float32)


def resolve_device(device: DeviceOption = "auto") -> DeviceType:
    """Resolve the `device` option in this process.

    Args:
        device: "auto" selects CUDA if torch can use it, and otherwise the CPU. MPS is used only on request.

    Returns:
        A device type that torch can use.

    Raises:
        UserError: The requested device is unavailable. The message names the cause.
    """
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        raise UserError(f"device = 'cuda': {describe_cuda_failure()}, or pass --device cpu")
    if device == "mps" and not torch.backends.mps.is_available():
        raise UserError(f"device = 'mps': torch {torch.__version__} finds no Apple GPU; pass --device cpu")
    return device


def describe_cuda_failure() -> str:
    """Explain why `torch.cuda.is_available()` is false, and how to fix it."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA; install a CUDA build of torch"
    min_driver = _MIN_DRIVER_BY_CUDA_MAJOR.get(torch.version.cuda.partition(".")[0])
    driver = f"NVIDIA driver {min_driver} or later" if min_driver else "a matching NVIDIA driver"
    return (
        f"torch {torch.__version__} finds no usable GPU. It is built for CUDA {torch.version.cuda}, which needs "
        f"{driver}; check the driver version with nvidia-smi and upgrade it"
    )


def copy_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy `tensor` to `device` asynchronously. From pinned memory, a copy does not wait for queued GPU kernels."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def make_constant(values: Sequence[float], device: torch.device) -> torch.Tensor:
    """Create a short float32 vector of `values` on `device` without a copy from the host, which would synchronize."""
    return torch.stack([torch.full([], value, dtype=torch.float32, device=device) for value in values])


def _configure_malloc() -> None:
    """Make glibc retain freed memory. By default it unmaps each layer's activations, and the next layer page-faults."""
    if platform.libc_ver()[0] == "glibc":
        for option, size_mib in _MALLOC_OPTIONS_MIB.items():
            ctypes.CDLL(None).mallopt(option, size_mib * 2**20)
