"""Assemble an architecture's model with the extensions that a bank stores."""

from dataclasses import replace

from devit_model.backends.device import DeviceConfig
from devit_model.models.base import Architecture, BankState, DetectionHeads, DetectionModel
from devit_model.models.encoder import Encoder
from devit_model.models.extensions.added_classes import FITTED_CLASS_COUNT, AddedClassesModel, select_leading_classes
from devit_model.models.extensions.negatives import NEGATIVES_PREFIX, NegativeFilter, NegativeFilterModel
from devit_model.models.extensions.text_queries import TEXT_LOGIT_SCALE, TextQueryModel
from devit_model.state_dicts import strip_key_prefix


def create_extended_model(
    architecture: Architecture, encoder: Encoder, heads: DetectionHeads, device_config: DeviceConfig, bank: BankState
) -> DetectionModel:
    """Create the model of `bank`. If the bank has no extension, it is the result of `architecture.create_model`.

    Args:
        architecture: The constructors of the model's architecture.
        encoder: The frozen encoder.
        heads: The frozen heads.
        device_config: The device and the precision of `encoder` and `heads`.
        bank: The bank's prototypes and fitted state.

    Returns:
        The frozen model.
    """
    prototypes = bank.prototypes
    state = bank.fitted_state
    if prototypes is None:
        return architecture.create_model(encoder, heads, device_config, bank)
    if TEXT_LOGIT_SCALE in state:
        return TextQueryModel(encoder, heads, device_config, prototypes, float(state[TEXT_LOGIT_SCALE]))

    model: DetectionModel
    if FITTED_CLASS_COUNT in state:
        fitted_class_count = int(state[FITTED_CLASS_COUNT])
        fitted_bank = replace(bank, prototypes=select_leading_classes(prototypes, fitted_class_count))
        fitted_model = architecture.create_model(encoder, heads, device_config, fitted_bank)
        unfitted_model = architecture.create_model(encoder, heads, device_config, replace(bank, fusion_config=None))
        model = AddedClassesModel(
            encoder, heads, device_config, prototypes, fitted_model, unfitted_model, fitted_class_count
        )
    else:
        model = architecture.create_model(encoder, heads, device_config, bank)
    if negative_state := strip_key_prefix(NEGATIVES_PREFIX, state):
        negative_filter = NegativeFilter.load(negative_state, device_config.device)
        model = NegativeFilterModel(encoder, heads, device_config, prototypes, model, negative_filter)
    return model
