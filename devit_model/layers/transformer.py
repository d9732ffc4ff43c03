"""The pre-norm transformer block that DINOv2 and OWL-ViT share."""

import torch
from torch import Tensor, nn

from devit_model.backends.onednn import Activation, FrozenLinear
from devit_model.layers.attention import compute_attention
from devit_model.layers.lora import LoraAdapters, apply_lora_linear
from devit_model.layers.quantized_linear import DynamicQuantizedLinear, QuantizedLinear

HEAD_WIDTH = 64
_MLP_RATIO = 4


class TransformerBlock(nn.Module):
    """Self-attention and an MLP with frozen weights, optional LoRA adapters and optional int8 layers.

    Args:
        width: Channels of a token; a multiple of `HEAD_WIDTH`.
        activation: The MLP's activation.
        eps: The layer norms' epsilon.
    """

    def __init__(self, width: int, activation: Activation, eps: float) -> None:
        super().__init__()
        self.activation = activation
        self.norm1 = nn.LayerNorm(width, eps)
        self.qkv = FrozenLinear(width, 3 * width)
        self.proj = FrozenLinear(width, width)
        self.norm2 = nn.LayerNorm(width, eps)
        self.fc1 = FrozenLinear(width, _MLP_RATIO * width)
        self.fc2 = FrozenLinear(_MLP_RATIO * width, width)
        self.quantized_layers = nn.ModuleDict()  # Each is created on first use, since many banks never run a block.
        self._quantized_names: tuple[str, ...] = ()

    def quantize(self, dtype: torch.dtype) -> None:
        """Use 8-bit products from now on, in calls without adapters and gradients.

        Args:
            dtype: The dtype of the layers. bfloat16 is so fast that only the two layers that follow a norm gain.
        """
        self._quantized_names = ("qkv", "fc1") if dtype == torch.bfloat16 else ("qkv", "proj", "fc1", "fc2")

    @property
    def uses_int8(self) -> bool:
        """Whether `quantize` has been called."""
        return bool(self._quantized_names)

    def discard_quantized_weights(self) -> None:
        """Free the floating-point weights that int8 layers replace. Adapters and gradients then no longer work."""
        for layer_name in self._quantized_names:
            self._get_quantized_layer(layer_name)
            layer = getattr(self, layer_name)
            layer.weight = nn.Parameter(layer.bias.new_empty(0), requires_grad=False)

    def forward(self, x: Tensor, adapters: LoraAdapters | None = None) -> Tensor:
        """Apply the block.

        Args:
            x: Shape [batch_size, token_count, width]. The residual stream is float32, whatever the layers' dtype.
            adapters: LoRA adapters for this block. They disable the int8 layers.

        Returns:
            The shape and dtype of `x`.
        """
        qkv = self._apply_layer("qkv", x, adapters)
        x = x + self._apply_layer("proj", compute_attention(qkv.unflatten(-1, (3, -1, HEAD_WIDTH))), adapters)
        hidden = self._apply_layer("fc1", x, adapters, self.activation)
        return x + self._apply_layer("fc2", hidden, adapters)

    def _apply_layer(
        self, layer_name: str, x: Tensor, adapters: LoraAdapters | None, activation: Activation = "none"
    ) -> Tensor:
        """Apply the norm before the layer `layer_name`, if there is one, and then the layer."""
        norm = self._get_norm(layer_name)
        if layer_name in self._quantized_names and adapters is None and not x.requires_grad:
            layer = self._get_quantized_layer(layer_name)
            return layer(x) if norm is None else layer(x, activation)
        if norm is not None:
            x = norm(x).to(self.qkv.weight.dtype)
        return apply_lora_linear(self, layer_name, x, adapters, activation)

    def _get_norm(self, layer_name: str) -> nn.LayerNorm | None:
        return {"qkv": self.norm1, "fc1": self.norm2}.get(layer_name)

    def _get_quantized_layer(self, layer_name: str) -> nn.Module:
        if layer_name not in self.quantized_layers:
            layer = getattr(self, layer_name)
            norm = self._get_norm(layer_name)
            quantized_layer = DynamicQuantizedLinear(layer) if norm is None else QuantizedLinear(norm, layer)
            self.quantized_layers[layer_name] = quantized_layer
        return self.quantized_layers[layer_name]


def patchify(pixels: Tensor, patch_size: int) -> Tensor:
    """Flatten images into patches, so that the patch embedding is one matrix product.

    Args:
        pixels: Shape [batch_size, 3, height, width].
        patch_size: The side of a patch in pixels.

    Returns:
        Shape [batch_size, patch_count, 3 * patch_size**2], with the patches in row-major order.
    """
    patches = pixels.unfold(2, patch_size, patch_size).unfold(3, patch_size, patch_size)
    return patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)
