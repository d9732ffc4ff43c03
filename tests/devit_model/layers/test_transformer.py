"""The attention kernels and the int8 layers, against PyTorch's float32 operators."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from devit_model.backends import onednn
from devit_model.backends.onednn import ACTIVATIONS, FrozenLinear
from devit_model.layers.attention import compute_attention
from devit_model.layers.lora import LoraAdapters
from devit_model.layers.merging import merge_adapters
from devit_model.layers.quantized_linear import DynamicQuantizedLinear, QuantizedLinear, quantize_weight
from devit_model.layers.transformer import TransformerBlock

TOKEN_COUNTS = [1, 37, 1500]


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def compute_reference_attention(qkv):
    return F.scaled_dot_product_attention(*qkv.float().permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)


def compute_max_relative_error(actual, expected):
    """Return the largest relative L2 error of any token."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.mark.usefixtures("linear_backend")
@pytest.mark.parametrize("token_count", TOKEN_COUNTS)
def test_float32_attention_matches_the_reference(token_count):
    qkv = torch.randn(2, token_count, 3, 2, 64)
    torch.testing.assert_close(compute_attention(qkv), compute_reference_attention(qkv), atol=1e-5, rtol=0)


@pytest.mark.usefixtures("force_onednn_bfloat16")
@pytest.mark.parametrize("token_count", TOKEN_COUNTS)
def test_bfloat16_attention_matches_the_reference(token_count):
    qkv = torch.randn(2, token_count, 3, 2, 64).bfloat16()
    torch.testing.assert_close(compute_attention(qkv).float(), compute_reference_attention(qkv), atol=3e-2, rtol=0)


@pytest.mark.usefixtures("force_onednn_bfloat16")
@pytest.mark.parametrize("max_score", [0, 30, 60, 70, 80, 300])
@pytest.mark.parametrize("key_offset", [-512, 0, 512])
def test_sigmoid_attention_is_accurate_for_scores_of_any_magnitude(max_score, key_offset):
    qkv = torch.zeros(1, 400, 3, 1, 64)
    queries, keys, values = qkv[0, :, :, 0].unbind(1)
    queries[:, :2] = 8  # Cancels the scale of 1 / sqrt(64).
    keys[:, 0] = key_offset
    keys[5, 1] = max_score
    keys[6, 1] = max_score - 2
    values.normal_()
    qkv = qkv.bfloat16()
    assert compute_max_relative_error(compute_attention(qkv).float(), compute_reference_attention(qkv)) < 0.02


@pytest.mark.usefixtures("require_int8")
@pytest.mark.parametrize(("width", "activation"), [(384, "none"), (384, "gelu"), (768, "swish")])
@torch.no_grad()
def test_quantized_linear_is_accurate_for_any_token_scale_and_with_outlier_channels(width, activation):
    norm = nn.LayerNorm(width)
    layer = FrozenLinear(width, 3 * width)
    norm.weight.uniform_(0.1, 3)
    norm.bias.normal_(std=0.3)
    layer.weight[0].zero_()
    x = torch.randn(2, 50, width) * torch.logspace(-2, 3, 50)[:, None]
    x[0, :, 7] *= 100
    x[1, 0] = 0
    quantized_layer = QuantizedLinear(norm, layer)
    actual = quantized_layer(x, activation)
    assert compute_max_relative_error(actual.float(), ACTIVATIONS[activation](layer(norm(x)))) < 0.04
    assert torch.equal(actual[1], quantized_layer(x[1], activation))


@pytest.mark.usefixtures("force_onednn_bfloat16")
def test_gradients_propagate_through_a_quantized_block():
    block = TransformerBlock(128, "gelu", 1e-6).requires_grad_(False)
    x = torch.randn(1, 20, 128, requires_grad=True)
    adapters = LoraAdapters(block)

    def compute_gradients():
        (input_gradient,) = torch.autograd.grad(block(x).square().sum(), x)
        (adapter_gradient,) = torch.autograd.grad(block(x.detach(), adapters).square().sum(), adapters["fc1"].up)
        return input_gradient, adapter_gradient.flatten()

    expected_gradients = compute_gradients()
    block.quantize(torch.bfloat16)
    for layer_name in adapters:
        getattr(block, layer_name).bfloat16().pack()
    for actual, expected in zip(compute_gradients(), expected_gradients, strict=True):
        assert compute_max_relative_error(actual, expected) < 0.03


@pytest.mark.usefixtures("require_int8")
@torch.no_grad()
def test_dynamic_quantized_linear_is_accurate_for_any_token_scale_and_with_outlier_channels():
    layer = FrozenLinear(256, 64)
    x = F.gelu(torch.randn(2, 50, 256)) * torch.logspace(-2, 3, 50)[:, None]
    x[0, :, 7] *= 30
    x[1, 0] = 0
    assert compute_max_relative_error(DynamicQuantizedLinear(layer)(x), layer(x)) < 0.04


@pytest.mark.usefixtures("require_int8")
def test_largest_inputs_do_not_saturate_the_sums_of_quantized_weights():
    weight = torch.cat([torch.randn(30, 128), torch.ones(1, 128), -torch.ones(1, 128)])
    integers, _ = quantize_weight(weight, avoid_saturation=True)
    x = onednn.UINT8_MAX * torch.cat([torch.ones(1, 128), weight > 0, weight < 0]).byte()
    packed_weight = onednn.pack_int8_weight(integers.to(torch.int8))
    zero_points = torch.zeros(32, dtype=torch.int64)
    actual = onednn.int8_linear(x, 1.0, packed_weight, torch.ones(32), zero_points, None, "none", torch.float32)
    assert torch.equal(actual, x.float() @ integers.T)


@pytest.mark.parametrize(
    ("dtype", "use_int8", "max_error"),
    [(torch.float32, False, 1e-5), (torch.float32, True, 0.03), (torch.bfloat16, False, 0.03)],
)
@torch.no_grad()
def test_merged_block_equals_the_block_with_adapters_and_leaves_it_unchanged(request, dtype, use_int8, max_error):
    block = TransformerBlock(128, "gelu", 1e-6).requires_grad_(False)
    adapters = LoraAdapters(block)
    for adapter in adapters.values():
        adapter.up.normal_(std=0.1)
    x = torch.randn(1, 20, 128)
    expected = block(x, adapters)
    if dtype == torch.bfloat16:
        request.getfixturevalue("force_onednn_bfloat16")
    if use_int8:
        request.getfixturevalue("require_int8")
        block.quantize(dtype)
    for layer_name in adapters:
        getattr(block, layer_name).to(dtype).pack()
    frozen_output = block(x)

    merged_block = merge_adapters(block, [block], [adapters])
    assert compute_max_relative_error(merged_block(x), expected) < max_error
    assert compute_max_relative_error(frozen_output, expected) > 0.1
    assert torch.equal(block(x), frozen_output)
