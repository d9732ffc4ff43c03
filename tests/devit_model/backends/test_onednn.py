"""Each private torch API that devit calls, against public operators. These tests do not need bfloat16 support."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from devit_model.backends import onednn
from devit_model.backends.onednn import ACTIVATIONS, FrozenLinear


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("is_supported", "cpu_flag"), [(onednn.is_bfloat16_supported, "avx512_bf16"), (onednn.is_amx_supported, "amx_tile")]
)
def test_cpu_feature_query_agrees_with_the_operating_system(is_supported, cpu_flag):
    assert isinstance(is_supported(), bool)
    cpu_info = Path("/proc/cpuinfo")
    if cpu_info.exists():
        assert is_supported() == (cpu_flag in cpu_info.read_text().split())


@pytest.mark.usefixtures("force_onednn")
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_fused_linear_equals_linear_and_activation(activation):
    x = torch.randn(2, 9, 48)
    weight = torch.randn(80, 48) / 4
    bias = torch.randn(80)
    expected = ACTIVATIONS[activation](F.linear(x, weight, bias))
    assert onednn.can_use_onednn(x, weight)
    torch.testing.assert_close(onednn.linear(x, weight, bias, activation), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.usefixtures("force_onednn")
def test_packed_weight_gives_the_same_product():
    x = torch.randn(9, 48)
    weight = torch.randn(80, 48) / 4
    packed_weight = onednn.pack_weight(weight)
    assert packed_weight.is_mkldnn
    torch.testing.assert_close(onednn.linear(x, packed_weight), F.linear(x, weight), atol=1e-5, rtol=1e-5)


@pytest.mark.usefixtures("force_onednn")
def test_uint8_projection_clamps_and_rounds_down():
    x = torch.tensor([[-50.0, 0.0, 3.1, 127.0, 500.0]])
    result = onednn.project_to_uint8(x, 2 * torch.eye(5), torch.full([5], 0.5))
    torch.testing.assert_close(result, torch.tensor([[0, 0, 6, 254, 255]], dtype=torch.uint8))


def test_quantized_rows_are_within_half_a_step_of_their_values():
    x = torch.randn(5, 64) * torch.logspace(-2, 2, 5)[:, None]
    integers, scales, offsets = onednn.quantize_rows(x)
    assert integers.amax(1).tolist() == [255] * 5
    assert ((integers * scales + offsets - x).abs() <= 0.501 * scales).all()


@pytest.mark.usefixtures("force_onednn")
@pytest.mark.parametrize("activation", ["none", "gelu", "swish"])
def test_int8_linear_equals_the_dequantized_product(activation):
    x = torch.randint(128, (2, 9, 64), dtype=torch.uint8)  # Without VNNI, larger inputs saturate 16-bit sums.
    weight = torch.randint(-127, 128, (32, 64), dtype=torch.int8)
    input_scale = 0.01
    weight_scales = torch.rand(32) / 100
    zero_points = torch.zeros(32, dtype=torch.int64)
    bias = torch.randn(32)
    expected = ACTIVATIONS[activation](F.linear(x * input_scale, weight * weight_scales[:, None], bias))
    actual = onednn.int8_linear(
        x, input_scale, onednn.pack_int8_weight(weight), weight_scales, zero_points, bias, activation, torch.float32
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("linear_backend")
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_packed_layer_has_the_same_output_and_gradient(activation, requires_grad):
    layer = FrozenLinear(48, 80).requires_grad_(False)
    x = (3 * torch.randn(2, 9, 48)).requires_grad_(requires_grad)
    expected = ACTIVATIONS[activation](F.linear(x, layer.weight, layer.bias))
    layer.pack()
    actual = layer(x, activation)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    if requires_grad:
        torch.testing.assert_close(torch.autograd.grad(actual.sum(), x), torch.autograd.grad(expected.sum(), x))


@pytest.mark.usefixtures("force_onednn")
def test_weights_are_packed_only_outside_a_portable_block():
    layer = FrozenLinear(8, 8).requires_grad_(False)
    with onednn.use_portable_operators():
        layer.pack()
    assert not layer.weight.is_mkldnn
    layer.pack()
    assert layer.weight.is_mkldnn
