"""The registry of architectures: what each supports, and where it is implemented. This module does not import torch.

Shared code asks for capabilities, and never tests the architecture's name.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from devit_model.config import ArchitectureName, ModelConfig

OWL_MODEL_NAME = "google/owlvit-base-patch32"


@dataclass(frozen=True)
class Capabilities:
    """What code outside a model needs to know about it.

    Attributes:
        masks: What predicts masks: SAM ("segmenter"), the model's mask head ("head"), or nothing.
        tiling: Whether large images may be split into tiles.
        tta: Whether test-time augmentation is supported.
        options: Which of the settings `proposals`, `classify` and `propagate` may be changed.
        reduced_decoding: Whether a large JPEG may be decoded at a lower resolution.
        bank_contains_heads: Whether a bank stores the heads' weights. Otherwise it refers to its model file.
        stores_heads_in_float16: Whether the heads' weight matrices are stored in float16.
        gpu_batch_size: The default number of images in a batch on a GPU.
        onnx_export: Whether a bank can be exported as a standalone detector.
    """

    masks: Literal["segmenter", "head"] | None
    tiling: bool
    tta: bool
    options: frozenset[str]
    reduced_decoding: bool
    bank_contains_heads: bool
    stores_heads_in_float16: bool
    gpu_batch_size: int
    onnx_export: bool = False


@dataclass(frozen=True)
class _RegistryEntry:
    module_name: str  # The module that defines `ARCHITECTURE`. It is imported on first use.
    get_capabilities: Callable[[ModelConfig], Capabilities]
    pretrained_models: tuple[str, ...] = ()  # The hub models that it needs beside those that its config names.


def _get_devit_owl_capabilities(config: ModelConfig) -> Capabilities:
    return Capabilities(
        masks="segmenter",
        tiling=True,
        tta=True,
        options=frozenset({"classify", "propagate"}),
        reduced_decoding=True,
        bank_contains_heads=True,
        stores_heads_in_float16=False,
        gpu_batch_size=16,
    )


def _get_devit_rpn_capabilities(config: ModelConfig) -> Capabilities:
    return Capabilities(
        masks="head" if config.mask_feature_blocks else None,
        tiling=False,
        tta=False,
        options=frozenset({"proposals", "propagate"}),
        reduced_decoding=False,  # The authors' results depend on Pillow's resizing of the full image.
        bank_contains_heads=False,
        stores_heads_in_float16=False,
        gpu_batch_size=8,
    )


def _get_fm_fsod_capabilities(config: ModelConfig) -> Capabilities:
    return Capabilities(
        masks="segmenter",
        tiling=True,
        tta=True,
        options=frozenset({"proposals"}),
        reduced_decoding=True,
        bank_contains_heads=True,
        stores_heads_in_float16=True,  # They are most of a bank's size.
        gpu_batch_size=16,
    )


def _get_student_capabilities(config: ModelConfig) -> Capabilities:
    return Capabilities(
        masks="segmenter",
        tiling=True,
        tta=True,
        options=frozenset(),
        reduced_decoding=True,
        bank_contains_heads=True,
        stores_heads_in_float16=False,
        gpu_batch_size=64,
        onnx_export=True,
    )


_REGISTRY: dict[ArchitectureName, _RegistryEntry] = {
    "devit_owl": _RegistryEntry("devit_model.models.devit_owl.model", _get_devit_owl_capabilities, (OWL_MODEL_NAME,)),
    "devit_rpn": _RegistryEntry("devit_model.models.devit_rpn.model", _get_devit_rpn_capabilities),
    "fm_fsod": _RegistryEntry("devit_model.models.fm_fsod.model", _get_fm_fsod_capabilities),
    "student": _RegistryEntry("devit_model.models.student.model", _get_student_capabilities),
}


def get_capabilities(config: ModelConfig) -> Capabilities:
    """Return the capabilities of the model that `config` describes."""
    return _REGISTRY[config.architecture].get_capabilities(config)


def get_model_module_name(config: ModelConfig) -> str:
    """Return the name of the module that implements the architecture of `config`."""
    return _REGISTRY[config.architecture].module_name


def list_pretrained_models(config: ModelConfig) -> list[str]:
    """List the Hugging Face hub names of the pretrained networks that the model of `config` loads."""
    names = [config.backbone, *_REGISTRY[config.architecture].pretrained_models, config.language_model]
    return [name for name in names if name]
