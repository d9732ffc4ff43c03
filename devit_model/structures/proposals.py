"""The output of a region proposer."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor


@dataclass(frozen=True)
class Proposals:
    """Class-agnostic boxes for one image.

    Attributes:
        boxes: x0, y0, x1, y1 in pixels of the backbone's input, shape [proposal_count, 4].
        objectness: Logits, shape [proposal_count].
        embeddings: L2-normalized, shape [proposal_count, embedding_width]. The width is 0 if the proposer has none.
    """

    boxes: Tensor
    objectness: Tensor
    embeddings: Tensor

    @classmethod
    def create_empty(cls, device: torch.device) -> "Proposals":
        """Create zero proposals on `device`."""
        return cls(*(torch.zeros(shape, device=device) for shape in ([0, 4], [0], [0, 0])))

    @classmethod
    def concatenate(cls, parts: Sequence["Proposals"]) -> "Proposals":
        """Concatenate `parts` along the first dimension."""
        return cls(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(cls)))
