"""A disk cache of forward passes, since studies run the same networks on the same images many times.

A cache hit is charged with the CPU time that computing it took, so reported times are those of an uncached run.
"""

import hashlib
import os
import time
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from devit_model.backbones.dinov2 import Dinov2
from devit_model.backbones.owlvit import OwlProposer
from devit_model.models.devit_owl.box_refiner import DevitOwlBoxRefiner
from devit_model.models.devit_owl.classifier import DevitOwlClassifier
from devit_model.models.devit_owl.fitted.adapted_proposer import AdaptedProposer
from devit_model.models.devit_owl.fitted.crop_refiner import CropRefiner
from devit_model.models.devit_owl.similarity import DevitOwlSimilarityMaps
from devit_model.structures.proposals import Proposals

_saved_seconds = 0.0  # The CPU time that cache hits have saved in this process.


def _hash_inputs(tensor: Tensor, *metadata: object) -> str:
    return hashlib.sha256(repr((tensor.shape, metadata)).encode() + tensor.cpu().numpy().tobytes()).hexdigest()


def _get_precision(network: Dinov2 | OwlProposer) -> tuple[torch.dtype, bool]:
    return network.embed.weight.dtype, any(block.uses_int8 for block in network.blocks)


def _make_backbone_key(module: Dinov2, pixels: Tensor, intermediate_blocks: Sequence[int] = ()) -> str:
    return _hash_inputs(pixels, module.pos_embed.shape, _get_precision(module), tuple(intermediate_blocks))


def _make_proposer_key(module: OwlProposer, images: Sequence[Tensor], resized_images: Tensor, *size: int) -> str:
    return _hash_inputs(resized_images, _get_precision(module), *size)


def _make_adapted_proposer_key(module: AdaptedProposer, frozen: OwlProposer, images: Tensor, *_: object) -> str:
    # A trained bias identifies the fitted module.
    return _hash_inputs(images, module.bias.tolist(), _get_precision(frozen), module.merged_network is None)


def _make_crop_refiner_key(module: CropRefiner, backbone: Dinov2, crops: Tensor) -> str:
    return _hash_inputs(crops, module.readout.bias.tolist(), _get_precision(backbone), module.merged_network is None)


def _make_pair_key(module: nn.Module, maps: DevitOwlSimilarityMaps, proposal_indices: Tensor, labels: Tensor) -> str:
    return _hash_inputs(maps.training_free_logits, proposal_indices.tolist(), labels.tolist())


# Each class, its expensive method, and the function that maps that method's arguments to a cache key.
CACHED_METHODS: list[tuple[type[nn.Module], Callable[..., Any], Callable[..., str]]] = [
    (Dinov2, Dinov2.forward, _make_backbone_key),
    (OwlProposer, OwlProposer.forward, _make_proposer_key),
    (AdaptedProposer, AdaptedProposer.forward, _make_adapted_proposer_key),
    (CropRefiner, CropRefiner.forward, _make_crop_refiner_key),
    (DevitOwlClassifier, DevitOwlClassifier.compute_logit_corrections, _make_pair_key),
    (DevitOwlBoxRefiner, DevitOwlBoxRefiner.forward, _make_pair_key),
]


def get_uncached_cpu_seconds() -> float:
    """Get the CPU time that this process would have used so far without the cache."""
    return time.process_time() + _saved_seconds


def enable_forward_cache(directory: Path) -> None:
    """Patch `CACHED_METHODS`, so that frozen modules cache their results in `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    torch.serialization.add_safe_globals([Proposals])
    for module_class, method, make_key in CACHED_METHODS:
        setattr(module_class, method.__name__, _add_cache(method, make_key, directory))


def _add_cache(method: Callable[..., Any], make_key: Callable[..., str], directory: Path) -> Callable[..., Any]:
    @wraps(method)
    def call_with_cache(module: nn.Module, *arguments: Any, **options: Any) -> Any:
        global _saved_seconds
        if next(module.parameters()).requires_grad:
            return method(module, *arguments, **options)
        cache_file = directory / f"{type(module).__name__}-{make_key(module, *arguments)}{''.join(options)}"
        if cache_file.exists():
            result, cpu_seconds = torch.load(cache_file)
            _saved_seconds += cpu_seconds
            return result
        start_seconds = get_uncached_cpu_seconds()
        result = method(module, *arguments, **options)
        cpu_seconds = get_uncached_cpu_seconds() - start_seconds
        stored_result = tuple(result) if isinstance(result, tuple) else result  # `torch.load` rejects a NamedTuple.
        temporary_file = cache_file.with_suffix(f".{os.getpid()}")  # Other workers must not read a partial file.
        torch.save((stored_result, cpu_seconds), temporary_file)
        temporary_file.replace(cache_file)
        return result

    return call_with_cache
