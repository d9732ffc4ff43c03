"""Linear layers that call oneDNN directly where that is faster. No other module uses private torch APIs.

On AMD cores with AVX-512 BF16, PyTorch's float32 matrix products run at half of oneDNN's speed, and oneDNN can fuse an
activation into a product. On such CPUs, frozen layers call oneDNN's operators. On other CPUs, PyTorch's default path is
faster, except for 8-bit products.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def is_bfloat16_supported() -> bool:
    """Return whether the CPU has the AVX-512 BF16 instructions."""
    return torch.cpu._is_avx512_bf16_supported()


def is_amx_supported() -> bool:
    """Return whether the CPU has Intel's Advanced Matrix Extensions."""
    return torch.cpu._is_amx_tile_supported()


def is_int8_supported() -> bool:
    """Return whether 8-bit products are faster on this CPU: it has AVX2 or AVX-512.

    CPUs with AMX are excluded. They are unmeasured, and their bfloat16 may be so fast that quantizing the inputs costs
    more than int8 saves.
    """
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return torch.backends.mkldnn.is_available() and has_avx2 and not is_amx_supported()


HAS_ONEDNN = torch.backends.mkldnn.is_available() and is_bfloat16_supported()
_is_portable = ContextVar("is_portable", default=False)
UINT8_MAX = 255
_ROW_PARAMETER_BYTES = 8  # A float32 scale and a float32 offset follow each quantized row.
_PACKING_BATCH_SIZE = 1024  # The number of input rows for which oneDNN optimizes a packed weight's layout.

Activation = Literal["none", "gelu", "swish", "sigmoid"]  # oneDNN's names.
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "gelu": F.gelu,
    "swish": F.silu,
    "sigmoid": torch.sigmoid,
}


@contextmanager
def use_portable_operators() -> Iterator[None]:
    """Keep floating-point layers from using oneDNN's operators and packed weights, so that they can be exported."""
    token = _is_portable.set(True)
    try:
        yield
    finally:
        _is_portable.reset(token)


def is_onednn_enabled() -> bool:
    """Return whether this CPU prefers oneDNN, and the caller is outside `use_portable_operators`."""
    return HAS_ONEDNN and not _is_portable.get()


def can_use_onednn(*tensors: Tensor) -> bool:
    """Return whether oneDNN is enabled, and all `tensors` are on the CPU and need no gradient."""
    return is_onednn_enabled() and all(
        tensor.is_cpu and not (tensor.requires_grad and torch.is_grad_enabled()) for tensor in tensors
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none") -> Tensor:
    """Compute `F.linear` followed by an activation, as one fused oneDNN operator where possible.

    Args:
        x: Shape [..., in_features].
        weight: Shape [out_features, in_features], in the dtype of `x`. It may come from `pack_weight`.
        bias: Shape [out_features].
        activation: Applied to the result.

    Returns:
        Shape [..., out_features].
    """
    if can_use_onednn(x, weight) and x.numel() and weight.numel():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], "none")
    return ACTIVATIONS[activation](F.linear(x, weight, bias))


def batched_linear(x: Tensor, weights: Tensor) -> Tensor:
    """Compute `linear` without a bias, with either shared weights or separate weights for each batch element.

    Args:
        x: Shape [batch_size, row_count, in_features]; with shared weights, any leading dimensions.
        weights: Shape [out_features, in_features] or [batch_size, out_features, in_features].

    Returns:
        The shape of `x`, with out_features as the last dimension.
    """
    if weights.ndim == 2:
        return linear(x, weights)
    return linear(x, weights[0]) if len(weights) == 1 else x @ weights.mT


def pack_weight(weight: Tensor) -> Tensor:
    """Reorder `weight` [out_features, in_features] into oneDNN's blocked layout, which only `linear` can read."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, _PACKING_BATCH_SIZE)


def project_to_uint8(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute `F.linear(x, weight, bias)` in float32 on the CPU, clamp it to [0, 255] and round it down to uint8."""
    clamped = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "hardtanh", [0, UINT8_MAX], "")
    return clamped.short().byte()  # PyTorch casts to uint8 fastest through a wider integer type.


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Quantize each row of the float32 `x` [row_count, width] between its minimum and maximum, in one pass.

    Returns:
        The uint8 values [row_count, width], their scales [row_count, 1] and their offsets [row_count, 1].
    """
    packed_rows = torch.ops.quantized.embedding_bag_byte_prepack(x)
    scales, offsets = packed_rows[:, -_ROW_PARAMETER_BYTES:].view(torch.float32).split(1, 1)
    return packed_rows[:, :-_ROW_PARAMETER_BYTES].contiguous(), scales, offsets


def pack_int8_weight(weight: Tensor) -> Tensor:
    """Reorder the int8 `weight` [out_features, in_features] into the layout that `int8_linear` reads."""
    return torch.ops.onednn.qlinear_prepack(weight, None)


def int8_linear(
    x: Tensor,
    input_scale: float,
    weight: Tensor,
    weight_scales: Tensor,
    weight_zero_points: Tensor,
    bias: Tensor | None,
    activation: Activation,
    output_dtype: torch.dtype,
) -> Tensor:
    """Compute a linear layer and an activation from quantized operands, on the CPU.

    Args:
        x: uint8, shape [..., in_features], with zero point 0. Signed inputs would get oneDNN's slowest kernel.
        input_scale: The real value of one integer step of `x`.
        weight: The result of `pack_int8_weight`.
        weight_scales: The real value of one integer step of each weight row, shape [out_features].
        weight_zero_points: int64, shape [out_features].
        bias: float32, shape [out_features].
        activation: Applied to the result.
        output_dtype: A floating-point dtype.

    Returns:
        The dequantized result, shape [..., out_features].
    """
    return torch.ops.onednn.qlinear_pointwise(
        x, input_scale, 0, weight, weight_scales, weight_zero_points, bias, 1.0, 0, output_dtype, activation, [], "none"
    )


class FrozenLinear(nn.Linear):
    """A linear layer with constant weights, which can therefore be packed for oneDNN once."""

    def forward(self, input: Tensor, activation: Activation = "none") -> Tensor:
        """Apply the layer and then `activation` to `input` [..., in_features]."""
        if self.weight.is_mkldnn and not can_use_onednn(input):
            return ACTIVATIONS[activation](_PackedLinearFunction.apply(input, self))
        return linear(input, self.weight, self.bias, activation)

    def pack(self) -> None:
        """Convert the weight to oneDNN's layout in place, if this device uses oneDNN."""
        if can_use_onednn(self.weight):
            self.weight = nn.Parameter(pack_weight(self.weight), requires_grad=False)

    def get_dense_weight(self) -> Tensor:
        """Return the weight [out_features, in_features] in float32, whether or not it is packed."""
        return (self.weight.to_dense() if self.weight.is_mkldnn else self.weight).detach().float()

    @cached_property
    def transposed_weight(self) -> Tensor:
        """The packed transpose of the packed weight, for the backward pass."""
        identity = torch.eye(self.in_features, dtype=self.weight.dtype)
        return pack_weight(linear(identity, self.weight))


class Float32Linear(FrozenLinear):
    """A frozen layer that stays in float32 when the rest of the model uses reduced precision."""


class _PackedLinearFunction(torch.autograd.Function):
    """Backpropagates through a packed layer, which autograd cannot do, to the LoRA adapters of earlier layers."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: FrozenLinear) -> Tensor:
        context.layer = layer
        return linear(x, layer.weight, layer.bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return linear(gradient.contiguous(), context.layer.transposed_weight), None
