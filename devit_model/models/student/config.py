"""The configuration of a student."""

from devit_model.backbones.owlvit import EMBEDDING_WIDTH, OWL_PATCH_SIZE
from devit_model.config import ModelConfig
from devit_model.registry import OWL_MODEL_NAME


def make_student_config(size: int) -> ModelConfig:
    """Create the configuration of a student whose input is `size` × `size` pixels. It ignores the heads' fields."""
    return ModelConfig(
        architecture="student",
        backbone=OWL_MODEL_NAME,
        width=EMBEDDING_WIDTH,  # That of its prototypes.
        proposals=(size // OWL_PATCH_SIZE) ** 2,
        min_size=size,
        max_size=size,
    )
