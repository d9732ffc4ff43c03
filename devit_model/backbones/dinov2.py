"""DINOv2, the frozen feature extractor."""

from collections.abc import Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from devit_model.backends.onednn import FrozenLinear
from devit_model.constants import PATCH_SIZE
from devit_model.layers.lora import LoraAdapters
from devit_model.layers.transformer import TransformerBlock, patchify
from devit_model.ops.capacity import has_static_shapes
from devit_model.state_dicts import StateDict, convert_layer

_PRETRAINED_GRID_SIZE = 37  # The side of the pretrained grid of position embeddings, in patches.
_INTERPOLATION_OFFSET = 0.1
_CACHED_GRID_COUNT = 16  # A collection of photographs has about this many common aspect ratios.


class Dinov2(nn.Module):
    """A ViT with `depth` blocks of `width` channels, for images whose sides are multiples of `PATCH_SIZE`."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.embed = FrozenLinear(3 * PATCH_SIZE**2, width)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + _PRETRAINED_GRID_SIZE**2, width))
        self.blocks = nn.ModuleList(TransformerBlock(width, "gelu", eps=1e-6) for _ in range(depth))
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self._get_position_embeddings = lru_cache(maxsize=_CACHED_GRID_COUNT)(self._interpolate_position_embeddings)

    def forward(self, pixels: Tensor, intermediate_blocks: Sequence[int] = ()) -> list[Tensor]:
        """Compute patch features.

        Args:
            pixels: Normalized images, shape [batch_size, 3, height, width].
            intermediate_blocks: Indices of earlier blocks whose features are also returned.

        Returns:
            The features of `intermediate_blocks` and then of the last block, each [batch_size, rows, columns, width].
        """
        output_blocks = [*intermediate_blocks, len(self.blocks) - 1]
        feature_maps = {}
        x = self._embed_patches(pixels)
        for index, block in enumerate(self.blocks):
            x = block(x)
            if index in output_blocks:
                feature_maps[index] = self.norm(x[:, 1:]).unflatten(1, _get_grid_shape(pixels))
        return [feature_maps[index] for index in output_blocks]

    def compute_tokens(self, pixels: Tensor, adapters: Sequence[LoraAdapters | None]) -> Tensor:
        """Run the first blocks with LoRA adapters.

        Args:
            pixels: Normalized images, shape [batch_size, 3, height, width].
            adapters: One entry for each block to run. None runs a block unchanged.

        Returns:
            The class token and the patch tokens, shape [batch_size, 1 + patch_count, width].
        """
        # With static shapes this runs in a CUDA graph, which must not read a tensor that the cache may evict.
        x = self._embed_patches(pixels, use_cache=not has_static_shapes())
        for block, block_adapters in zip(self.blocks, adapters, strict=False):
            x = block(x, block_adapters)
        return self.norm(x)

    def _embed_patches(self, pixels: Tensor, use_cache: bool = True) -> Tensor:
        x = self.embed(patchify(pixels.to(self.embed.weight.dtype), PATCH_SIZE))
        get_embeddings = self._get_position_embeddings if use_cache else self._interpolate_position_embeddings
        position_embeddings = get_embeddings(*_get_grid_shape(pixels))
        return torch.cat([self.cls_token.expand(len(x), 1, -1), x.float()], 1) + position_embeddings

    def _interpolate_position_embeddings(self, row_count: int, column_count: int) -> Tensor:
        if row_count == column_count == _PRETRAINED_GRID_SIZE:
            return self.pos_embed
        grid = self.pos_embed[:, 1:].unflatten(1, (_PRETRAINED_GRID_SIZE, _PRETRAINED_GRID_SIZE)).permute(0, 3, 1, 2)
        # DINOv2 interpolates with these scale factors. Passing the output size instead gives different values.
        scale_factors = [(count + _INTERPOLATION_OFFSET) / _PRETRAINED_GRID_SIZE for count in (row_count, column_count)]
        grid = F.interpolate(grid, scale_factor=scale_factors, mode="bicubic")
        return torch.cat([self.pos_embed[:, :1], grid.flatten(2).mT], 1)


def _get_grid_shape(pixels: Tensor) -> tuple[int, int]:
    return pixels.shape[2] // PATCH_SIZE, pixels.shape[3] // PATCH_SIZE


def convert_transformers_weights(state: StateDict, depth: int) -> StateDict:
    """Convert a checkpoint of transformers' `Dinov2Model`. Each LayerScale is folded into the layer before it.

    Args:
        state: The checkpoint.
        depth: Number of blocks to convert.

    Returns:
        The state dict of `Dinov2`.
    """
    converted = convert_layer(state, "norm", "layernorm") | {
        "embed.weight": state["embeddings.patch_embeddings.projection.weight"].flatten(1),
        "embed.bias": state["embeddings.patch_embeddings.projection.bias"],
        "cls_token": state["embeddings.cls_token"],
        "pos_embed": state["embeddings.position_embeddings"],
    }
    for index in range(depth):
        target = f"blocks.{index}"
        source = f"encoder.layer.{index}"
        qkv_names = [f"{source}.attention.attention.{name}" for name in ("query", "key", "value")]
        attention_gain = state[f"{source}.layer_scale1.lambda1"]
        mlp_gain = state[f"{source}.layer_scale2.lambda1"]
        converted |= convert_layer(state, f"{target}.norm1", f"{source}.norm1")
        converted |= convert_layer(state, f"{target}.norm2", f"{source}.norm2")
        converted |= convert_layer(state, f"{target}.qkv", *qkv_names)
        converted |= convert_layer(state, f"{target}.proj", f"{source}.attention.output.dense", gain=attention_gain)
        converted |= convert_layer(state, f"{target}.fc1", f"{source}.mlp.fc1")
        converted |= convert_layer(state, f"{target}.fc2", f"{source}.mlp.fc2", gain=mlp_gain)
    return converted
