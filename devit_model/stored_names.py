"""The names under which tensors and configurations are stored. This module does not import torch.

Files and fingerprints use the names of format version 4. To rename a module attribute or a configuration field, add its
stored name here. The maps apply to every component of every key, so a runtime name must be new: it must not equal any
other component of a stored key.
"""

from collections.abc import Mapping
from typing import Any

# Runtime name → stored name, for one dot-separated component of a tensor key or for one JSON key.
_TENSOR_KEY_COMPONENTS = {
    "adapted_proposer": "tuned",
    "background_scorer": "none_of_them",
    "box_refiner": "localiser",
    "center": "centre",
    "class_centroids": "familiar",
    "crop_refiner": "look",
    "descriptor_projection": "described",
    "feature_head": "read_features",
    "feature_projections": "taps",
    "feed_forward": "feed",
    "first_stage_head": "first",
    "input_scale": "gain",
    "layout_head": "layout",
    "level_convs": "mix",
    "min_similarities": "floors",
    "other_classes": "others",
    "patch_matcher": "details",
    "patch_projection": "narrow",
    "position_embedding": "place",
    "prototype_offsets": "shifts",
    "residual_scale": "trust",
    "self_attention": "rivals",
    "size_weights": "blend",
    "statistics_projection": "cues",
    "token_head": "read_tokens",
    "upsample": "enlarge",
}
_MODEL_CONFIG_FIELDS = {
    "box_refiner_blocks": "localiser_blocks",
    "box_refiner_side": "localiser_side",
    "mask_feature_blocks": "mask_taps",
}
_IMPLIED_ARCHITECTURES = ("devit_owl", "devit_rpn", "fm_fsod")
_FUSION_CONFIG_FIELDS = {
    "adapted_box_weight": "tuned_boxes",
    "box_delta_weight": "look_moves",
    "crop_logit_threshold": "gate",
    "crop_size": "look_side",
    "tta_transforms": "turns",
}
_SCORE_COMPONENTS = {
    "adapted_proposer": "tuned",
    "crop_class": "look_class",
    "crop_fit": "look_fit",
    "patch_matcher": "details",
}


def to_stored_keys[Value](tensors: Mapping[str, Value]) -> dict[str, Value]:
    """Rename the keys of `tensors` from runtime names to stored names."""
    return _rename_key_components(tensors, _TENSOR_KEY_COMPONENTS)


def from_stored_keys[Value](tensors: Mapping[str, Value]) -> dict[str, Value]:
    """Rename the keys of `tensors` from stored names to runtime names."""
    return _rename_key_components(tensors, _invert(_TENSOR_KEY_COMPONENTS))


def to_stored_model_config(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the `fields` of a `ModelConfig` to their stored form.

    The architectures of format version 4 are implied by `slim` and `language_model`. Any other is stored by name.
    """
    stored = _rename_key_components(fields, _MODEL_CONFIG_FIELDS)
    stored["slim"] = stored["architecture"] != "devit_rpn"
    if stored["architecture"] in _IMPLIED_ARCHITECTURES:
        del stored["architecture"]
    return stored


def from_stored_model_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the `stored` form of a `ModelConfig` to its fields."""
    fields = _rename_key_components(stored, _invert(_MODEL_CONFIG_FIELDS))
    if not fields.pop("slim", True):
        return fields | {"architecture": "devit_rpn"}
    return {"architecture": "fm_fsod" if fields.get("language_model") else "devit_owl"} | fields


def to_stored_fusion_config(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the `fields` of a `ScoreFusionConfig` to their stored form."""
    weights = _rename_key_components(fields["weights"], _SCORE_COMPONENTS)
    present_fields = {name: value for name, value in fields.items() if value is not None}  # Keeps fingerprints stable.
    return _rename_key_components(present_fields, _FUSION_CONFIG_FIELDS) | {"weights": weights}


def from_stored_fusion_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the `stored` form of a `ScoreFusionConfig` to its fields."""
    fields = _rename_key_components(stored, _invert(_FUSION_CONFIG_FIELDS))
    if isinstance(fields.get("weights"), Mapping):  # Validation reports any other value.
        fields["weights"] = _rename_key_components(fields["weights"], _invert(_SCORE_COMPONENTS))
    return fields


def _rename_key_components[Value](values: Mapping[str, Value], names: Mapping[str, str]) -> dict[str, Value]:
    return {".".join(names.get(part, part) for part in key.split(".")): value for key, value in values.items()}


def _invert(names: Mapping[str, str]) -> dict[str, str]:
    return {stored_name: runtime_name for runtime_name, stored_name in names.items()}
