"""Merge LoRA adapters into a copy of a frozen network, which then runs as fast as the network without adapters."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from devit_model.backends.onednn import FrozenLinear
from devit_model.layers.lora import LoraLayer
from devit_model.layers.transformer import TransformerBlock


@torch.no_grad()
def merge_adapters[Network: nn.Module](
    network: Network, modules: Iterable[nn.Module], adapters: Iterable[Any]
) -> Network:
    """Copy a frozen network, with adapters added to its weights. The copy is for inference only.

    Args:
        network: It is not changed.
        modules: The adapted submodules of `network`.
        adapters: The `LoraAdapters` of each of `modules`.

    Returns:
        A network of the same device and precision. It shares all other parameters with `network`.
    """
    copies: dict[int, Any] = {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())}
    for module, module_adapters in zip(modules, adapters, strict=True):
        for name, adapter in module_adapters.items():
            layer = getattr(module, name)
            copies[id(layer)] = _merge_layer(layer, adapter)
        if isinstance(module, TransformerBlock):
            copies[id(module.quantized_layers)] = nn.ModuleDict()
            copy.deepcopy(module, copies).discard_quantized_weights()  # One block at a time bounds the peak memory.
    return copy.deepcopy(network, copies)


def _merge_layer(layer: FrozenLinear, adapter: LoraLayer) -> FrozenLinear:
    merged = type(layer)(layer.in_features, layer.out_features, device="meta")
    weight = torch.addmm(layer.get_dense_weight(), adapter.up, adapter.down)
    merged.weight = nn.Parameter(weight.to(layer.weight.dtype), requires_grad=False)
    merged.bias = layer.bias
    merged.pack()
    return merged
