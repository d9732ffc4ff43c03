"""Create a student's bank from its teacher's."""

from dataclasses import replace

import torch
from torch import Tensor

from devit_model import pretrained
from devit_model.backbones.owlvit import EMBEDDING_WIDTH, OBJECT_PROMPTS
from devit_model.config import ScoreFusionConfig
from devit_model.models.student.config import make_student_config
from devit_model.models.student.model import PROPOSER_PREFIX
from devit_model.ops.boxes import get_box_sizes
from devit_model.structures.prototypes import Prototypes
from prototypes.bank.bank import Bank
from prototypes.bank.models import Model
from prototypes.bank.schema import ModelRecord

STUDENT_MODEL_NAME = "student"
_OBJECT_QUERIES_KEY = "encoder.proposer.object_queries"

_SIZE_QUANTILE = 0.25
_TARGET_OBJECT_SIZE = 40  # In input pixels, for an object at that quantile.
_SIZE_STEP = 32
_MIN_SIZE = 352
_MAX_SIZE = 512  # The cost grows with the square of the size.


def select_input_size(boxes: Tensor, teacher: Bank) -> int:
    """Select the student's input size in pixels.

    Args:
        boxes: The annotated objects, normalized to their image or tile, shape [object_count, 4].
        teacher: If it needs patch matching, its classes differ in small details, whatever the size of the objects.

    Returns:
        The smallest size at which most objects are larger than a patch, within fixed limits.
    """
    if teacher.fusion_config and "patch_matcher" in teacher.fusion_config.weights:
        return _MAX_SIZE
    object_size = float(get_box_sizes(boxes).prod(1).sqrt().quantile(_SIZE_QUANTILE))
    size = _SIZE_STEP * round(_TARGET_OBJECT_SIZE / object_size / _SIZE_STEP)
    return min(max(size, _MIN_SIZE), _MAX_SIZE)


def create_student_bank(teacher: Bank, size: int) -> Bank:
    """Create an untrained student.

    Args:
        teacher: Provides the classes and the tiling. If it has OWL-ViT prototypes and adapters, the student starts
            from them; otherwise it starts with pretrained boxes and no knowledge of the classes.
        size: The student's input size in pixels.

    Returns:
        A bank with the teacher's thresholds. It has no adapters if the teacher has none.
    """
    config = make_student_config(size)
    record = ModelRecord(name=STUDENT_MODEL_NAME, config=config, weights=pretrained.compute_weight_hashes(config))
    embeddings = teacher.prototypes.embeddings
    whitening = teacher.prototypes.embedding_whitening
    if embeddings is None or embeddings.shape[1] != EMBEDDING_WIDTH:
        embeddings = torch.zeros(len(teacher.classes), EMBEDDING_WIDTH)
        whitening = None
    object_queries = teacher.model.state.get(_OBJECT_QUERIES_KEY, torch.zeros(len(OBJECT_PROMPTS), EMBEDDING_WIDTH))
    fusion_config = ScoreFusionConfig({PROPOSER_PREFIX: 1.0}, proposer_size=size)
    if teacher.fusion_config:
        fusion_config = replace(fusion_config, tta_transforms=teacher.fusion_config.tta_transforms)
    return Bank(
        model=Model(record, {_OBJECT_QUERIES_KEY: object_queries}),
        classes=teacher.classes,
        prototypes=Prototypes(embeddings.clone(), embeddings[:0].clone(), embeddings, embedding_whitening=whitening),
        tiling_config=teacher.tiling_config,
        fusion_config=fusion_config,
        fitted_state={key: value for key, value in teacher.fitted_state.items() if key.startswith(PROPOSER_PREFIX)},
        bands=teacher.bands,
    )
