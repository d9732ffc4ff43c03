"""Linear layers with 8-bit products on the CPU. They need no calibration data.

A few outlier channels hold much of a token's variance. A Hadamard rotation spreads them over a group of channels, and
its inverse is folded into the weights. After a layer norm, one fixed scale then suits every token of every image.
Elsewhere, each token gets its own scale.
"""

from functools import reduce

import torch
from torch import Tensor, nn

from devit_model.backends import onednn
from devit_model.backends.onednn import Activation, FrozenLinear, linear

_GROUP_SIZE = 64  # Channels that are rotated together after a norm. A power of two.
_DYNAMIC_GROUP_SIZE = 32  # Elsewhere. The rotation's cost grows with it, and these inputs are up to four times as wide.
_INPUT_ZERO_POINT = 128
_INPUT_RANGE = 4.5  # Inputs are clipped at this many standard deviations from zero.
_INPUT_SCALE = _INPUT_RANGE / _INPUT_ZERO_POINT
_INT8_MAX = 127


class _Int8Linear(nn.Module):
    """Holds `weight` [out_features, in_features] as int8, with one scale for each row.

    Attributes:
        row_sums: The sum of each row of the quantized weight, in real units, shape [out_features].
    """

    def __init__(self, weight: Tensor, output_dtype: torch.dtype) -> None:
        super().__init__()
        self.in_features = weight.shape[1]
        self.output_dtype = output_dtype
        # A CPU with bfloat16 also has VNNI.
        integers, self.weight_scales = quantize_weight(weight, avoid_saturation=output_dtype != torch.bfloat16)
        self.row_sums = self.weight_scales * integers.sum(1)
        self.weight = onednn.pack_int8_weight(integers.to(torch.int8))
        self.weight_zero_points = torch.zeros(len(weight), dtype=torch.int64)

    def _multiply(self, x: Tensor, input_scale: float, bias: Tensor | None, activation: Activation) -> Tensor:
        return onednn.int8_linear(
            x,
            input_scale,
            self.weight,
            self.weight_scales,
            self.weight_zero_points,
            bias,
            activation,
            self.output_dtype,
        )


class QuantizedLinear(_Int8Linear):
    """Approximates `layer(norm(x))`, with a fixed input scale. The result has the dtype of `layer`."""

    def __init__(self, norm: nn.LayerNorm, layer: FrozenLinear) -> None:
        rotation = _make_hadamard_matrix(_GROUP_SIZE)
        weight = layer.get_dense_weight()
        super().__init__(_rotate_groups(weight * norm.weight, rotation), layer.weight.dtype)
        # PyTorch's layer norm is faster with a gain of 1 than with `elementwise_affine=False`.
        self.norm = nn.LayerNorm(layer.in_features, norm.eps).requires_grad_(False)
        self.input_projection = rotation / _INPUT_SCALE
        self.input_offset = torch.full([_GROUP_SIZE], _INPUT_ZERO_POINT + 0.5)  # The cast to uint8 rounds down.
        # The bias absorbs the norm's bias and the inputs' zero point.
        self.bias = layer.bias.float() + weight @ norm.bias - _INPUT_ZERO_POINT * _INPUT_SCALE * self.row_sums

    def forward(self, x: Tensor, activation: Activation = "none") -> Tensor:
        """Map the float32 `x` [..., in_features] to [..., out_features], and apply `activation`."""
        groups = self.norm(x).view(-1, _GROUP_SIZE)
        quantized_input = onednn.project_to_uint8(groups, self.input_projection, self.input_offset).view_as(x)
        return self._multiply(quantized_input, _INPUT_SCALE, self.bias, activation)


class DynamicQuantizedLinear(_Int8Linear):
    """Approximates the float32 `layer`, with a scale and an offset for each input token."""

    def __init__(self, layer: FrozenLinear) -> None:
        rotation = _make_hadamard_matrix(_DYNAMIC_GROUP_SIZE)
        super().__init__(_rotate_groups(layer.get_dense_weight(), rotation), torch.float32)
        self.rotation = rotation
        self.bias = layer.bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        """Map the float32 `x` [..., in_features] to [..., out_features]."""
        integers, scales, offsets = onednn.quantize_rows(_rotate_groups(x.flatten(0, -2), self.rotation))
        products = self._multiply(integers, 1.0, None, "none")
        output = torch.addcmul(self.bias, products, scales, out=products).addcmul_(offsets, self.row_sums)
        return output.unflatten(0, x.shape[:-1])


def quantize_weight(weight: Tensor, avoid_saturation: bool) -> tuple[Tensor, Tensor]:
    """Quantize each row of a weight matrix symmetrically.

    Args:
        weight: float32, shape [out_features, in_features].
        avoid_saturation: Without VNNI, the products of two adjacent columns are added in 16 bits. If true, the scale
            also bounds the sum of each such pair of weights by 128, so that no uint8 input saturates it. That costs
            less than half a bit, where 7-bit weights would cost a whole one.

    Returns:
        The integers in float32, with the shape of `weight`, and the real value of one step in each row [out_features].
    """
    ranges = weight.abs().amax(1)
    if avoid_saturation:
        ranges = ranges.maximum((weight[:, 0::2] + weight[:, 1::2]).abs_().amax(1))
    scales = ranges.clamp(min=1e-12) / _INT8_MAX  # Rounding adds at most 1 to the sum of a pair.
    return (weight / scales[:, None]).round_(), scales


def _rotate_groups(x: Tensor, rotation: Tensor) -> Tensor:
    return linear(x.reshape(-1, len(rotation)), rotation).view_as(x)


def _make_hadamard_matrix(size: int) -> Tensor:
    """Create the orthonormal Hadamard matrix [size, size], which is its own inverse. `size` is a power of two."""
    factors = [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * (size.bit_length() - 1)
    return reduce(torch.kron, factors) / size**0.5
