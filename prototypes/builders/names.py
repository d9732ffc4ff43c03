"""Build a bank from class names alone, with OWL-ViT's text encoder."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor

from devit_model import pretrained
from devit_model.constants import PATCH_SIZE
from devit_model.errors import UserError
from devit_model.models.extensions.text_queries import TEXT_LOGIT_SCALE
from devit_model.registry import OWL_MODEL_NAME
from devit_model.structures.prototypes import Prototypes
from prototypes.annotations.structures import COMPLETE, NEGATIVE, get_class_key, normalize_class_name
from prototypes.bank.bank import Bank
from prototypes.bank.models import Model
from prototypes.bank.schema import ClassRecord
from prototypes.images.bands import Bands

_PROMPT_TEMPLATES = ("{}", "a photo of a {}")  # A class's query is the mean of their embeddings.
_TOKENIZER_FILE_NAMES = ("vocab.json", "merges.txt", "special_tokens_map.json", "tokenizer_config.json")
_PROMPT_BATCH_SIZE = 256
_LOGIT_SCALE = 11.0  # OWL-ViT predicts between 10 and 13 for most boxes with a high objectness.
_THRESHOLD = 0.1


def parse_descriptions(names: str | Sequence[str]) -> dict[str, str]:
    """Parse the argument of `--names`.

    Args:
        names: Entries of the form `NAME` or `NAME=DESCRIPTION`. In a single string, commas separate them.

    Returns:
        The text that describes each class, by class name. By default it is the name, with spaces for underscores.

    Raises:
        UserError: If there is no name, or one is empty, reserved or repeated.
    """
    descriptions = {}
    class_keys = set()
    for entry in names.split(",") if isinstance(names, str) else names:
        if not entry.strip():
            continue
        name, _, description = map(normalize_class_name, entry.partition("="))
        class_key = get_class_key(name)
        if class_key in ("", NEGATIVE, COMPLETE):
            raise UserError(f"--names: {entry!r} has no valid class name")
        if class_key in class_keys:
            raise UserError(f"--names: {name!r} occurs twice")
        class_keys.add(class_key)
        descriptions[name] = description or name.replace("_", " ")
    if not descriptions:
        raise UserError('--names has no class; give them as "forklift,pallet"')
    return descriptions


def build_text_bank(descriptions: dict[str, str], model: Model, bands: Bands | None) -> Bank:
    """Build a bank whose classes are text embeddings. It runs no text encoder at inference.

    Args:
        descriptions: The English text that describes each class, by class name.
        model: The model that will propose the boxes.
        bands: The band selection to store.

    Returns:
        A bank without examples, with one uncalibrated threshold for all classes.

    Raises:
        UserError: If the proposer of `model` is not OWL-ViT, or a description is too long.
    """
    if OWL_MODEL_NAME not in model.record.weights:
        raise UserError(f"{model.record.name}: has no text encoder; --names needs devit-s, devit-b or devit-l")
    queries = _encode_descriptions(list(descriptions.values()))
    width = model.config.width
    # No score reads DINOv2's features, so its input is one patch high or wide, and costs almost nothing.
    record = model.record.model_copy(update={"config": replace(model.config, min_size=PATCH_SIZE)})
    return Bank(
        model=replace(model, record=record),
        classes=[ClassRecord(name=name, examples=0, threshold=_THRESHOLD) for name in descriptions],
        prototypes=Prototypes(torch.zeros(len(queries), width), torch.zeros(1, width), queries),
        fitted_state={TEXT_LOGIT_SCALE: torch.tensor(_LOGIT_SCALE)},
        bands=bands,
    )


@torch.no_grad()
def _encode_descriptions(descriptions: list[str]) -> Tensor:
    """Return unit vectors in the space of the proposals' embeddings, shape [description_count, embedding_width]."""
    from transformers import CLIPTokenizer, OwlViTTextConfig, OwlViTTextModel  # Slow to import.

    tokenizer_files = [pretrained.get_weights_file(OWL_MODEL_NAME, name) for name in _TOKENIZER_FILE_NAMES]
    tokenizer = CLIPTokenizer.from_pretrained(tokenizer_files[0].parent)
    config = OwlViTTextConfig()
    prompts = [template.format(description) for description in descriptions for template in _PROMPT_TEMPLATES]
    token_ids = tokenizer(prompts, padding=True, return_tensors="pt", verbose=False)
    lengths = token_ids["attention_mask"].sum(1)
    if (excess_count := int(lengths.max()) - config.max_position_embeddings) > 0:
        description = descriptions[int(lengths.argmax()) // len(_PROMPT_TEMPLATES)]
        raise UserError(f"--names: {description!r} is {excess_count} tokens too long for the text encoder")

    text_model = OwlViTTextModel(config).eval()
    with safe_open(pretrained.get_weights_file(OWL_MODEL_NAME), "pt") as weights:
        text_model.load_state_dict({key: weights.get_tensor(f"owlvit.{key}") for key in text_model.state_dict()})
        projection = weights.get_tensor("owlvit.text_projection.weight")
    # Attention is causal, and the output is read at the end-of-text token, so the padding needs no mask.
    outputs = [text_model(batch).pooler_output for batch in token_ids["input_ids"].split(_PROMPT_BATCH_SIZE)]
    embeddings = F.normalize(torch.cat(outputs) @ projection.T, dim=1)
    return F.normalize(embeddings.unflatten(0, (len(descriptions), -1)).mean(1), dim=1)
