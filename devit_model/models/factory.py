"""Build a model, or a part of one, from a configuration and a state dict.

A model's state dict has the encoder's weights under `encoder.`, unless they are pretrained, and the heads' under
`heads.`.
"""

from importlib import import_module

import torch
from torch import nn

from devit_model.backends.device import DeviceConfig
from devit_model.config import ModelConfig, ScoreFusionConfig
from devit_model.errors import UserError
from devit_model.models.base import Architecture, BankState, DetectionHeads, DetectionModel
from devit_model.models.encoder import Encoder
from devit_model.models.extensions.assembly import create_extended_model
from devit_model.ops import vision
from devit_model.registry import get_model_module_name
from devit_model.state_dicts import StateDict, strip_key_prefix
from devit_model.structures.prototypes import Prototypes


def get_architecture(config: ModelConfig) -> Architecture:
    """Import the architecture that `config` names, and return its constructors."""
    return import_module(get_model_module_name(config)).ARCHITECTURE


def create_encoder(config: ModelConfig) -> Encoder:
    """Create the encoder of `config`, unfrozen and with random weights."""
    return get_architecture(config).create_encoder(config)


def build_encoder(config: ModelConfig, state: StateDict, device_config: DeviceConfig) -> Encoder:
    """Build the frozen encoder of `config` on `device_config`, from its pretrained networks and the model's `state`."""
    vision.import_torchvision()
    architecture = get_architecture(config)  # Import outside the meta device context.
    with torch.device("meta"):
        encoder = architecture.create_encoder(config)
    encoder.load_state_dict(encoder.read_pretrained_state() | strip_key_prefix("encoder", state), assign=True)
    return encoder.freeze(device_config)


def build_trainable_heads(config: ModelConfig, state: StateDict, device_config: DeviceConfig) -> DetectionHeads:
    """Build the unfrozen heads of `config` on the device of `device_config`, from the model's `state`."""
    heads_state = strip_key_prefix("heads", state)
    heads = get_architecture(config).create_heads(config, heads_state, device_config.device)
    heads.load_state_dict(heads_state)
    return heads.to(device_config.device)


def build_heads(config: ModelConfig, state: StateDict, device_config: DeviceConfig) -> DetectionHeads:
    """Build the frozen heads of `config` on the device of `device_config`, from the model's `state`."""
    return build_trainable_heads(config, state, device_config).freeze(device_config.device)


def build_detection_model(
    encoder: Encoder,
    device_config: DeviceConfig,
    config: ModelConfig,
    state: StateDict,
    prototypes: Prototypes | None,
    fusion_config: ScoreFusionConfig | None = None,
    fitted_state: StateDict | None = None,
) -> DetectionModel:
    """Build the model that detects a bank's classes.

    Args:
        encoder: The result of `build_encoder`. Banks of one model share it.
        device_config: The device and the precision of `encoder`.
        config: The model's configuration, with the user's detection settings applied.
        state: The model's state dict.
        prototypes: The bank's prototypes, on any device. None for an architecture that has no prototypes.
        fusion_config: How the bank's fitted components are combined, if it has any.
        fitted_state: The weights of those components, and the bank's per-class statistics.

    Returns:
        The frozen model.
    """
    heads = build_heads(config, state, device_config)
    if prototypes is not None:
        prototypes = prototypes.to(device_config.device)
    bank = BankState(prototypes, fusion_config, fitted_state or {})
    return create_extended_model(get_architecture(config), encoder, heads, device_config, bank)


def check_weights(config: ModelConfig, state: StateDict) -> None:
    """Check that the model's `state` fits `config`, without allocating any weights.

    Raises:
        UserError: A tensor is missing or has the wrong shape. The caller prefixes the message with the file name.
    """
    architecture = get_architecture(config)
    heads_state = strip_key_prefix("heads", state)
    modules = nn.ModuleDict()
    with torch.device("meta") as meta_device:
        if config.backbone is None:
            modules["encoder"] = architecture.create_encoder(config)
        if heads_state and architecture.config_determines_head_shapes:
            modules["heads"] = architecture.create_heads(config, heads_state, meta_device)
    for key, expected in modules.state_dict().items():
        if key not in state and not key.endswith("num_batches_tracked"):
            raise UserError(f"it lacks the weights of {key}")
        if key in state and state[key].shape != expected.shape:
            raise UserError(f"{key} has the shape {list(state[key].shape)}, not {list(expected.shape)}")
