"""The boxes of one image, as the editor exchanges them with the service and with `devit review --serve`."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict, Field, FiniteFloat, model_validator

from devit_model.errors import UserError
from prototypes.annotations.structures import COMPLETE, NEGATIVE, get_class_key, normalize_class_name
from prototypes.storage.schema import Record
from prototypes.structures.acceptance import compute_accepted_mask, get_class_indices

MAX_IMAGE_BOXES = 5000
MAX_CLASS_NAME_LENGTH = 200
_UNPRINTABLE_CHARACTERS = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")


def _validate_label(label: str) -> str:
    name = normalize_class_name(label)
    if not name or _UNPRINTABLE_CHARACTERS.search(name) or len(name) > MAX_CLASS_NAME_LENGTH:
        raise ValueError(f"a class name needs 1 to {MAX_CLASS_NAME_LENGTH} printable characters")
    if get_class_key(name) == COMPLETE:
        raise ValueError(f"the name {COMPLETE} is reserved")
    return NEGATIVE if get_class_key(name) == NEGATIVE else name


def _validate_class_name(name: str) -> str:
    if name == NEGATIVE:
        raise ValueError(f"the name {NEGATIVE} is reserved")
    return name


Label = Annotated[str, AfterValidator(_validate_label)]
ClassName = Annotated[Label, AfterValidator(_validate_class_name)]
Corners = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]


class LabeledBox(Record):
    """An object or a negative."""

    id: str = Field(pattern=r"^[A-Za-z0-9_-]{1,32}$", description="Unique within the image; chosen by the client.")
    label: Label = Field(description=f"A class, or `{NEGATIVE}` for a box that is none of the classes.")
    box: Corners = Field(description="x0, y0, x1, y1, in pixels of the upright, full-size image.")
    score: float | None = Field(default=None, ge=0, le=1, description="Of an unchanged detection.")


class ImageAnnotation(Record):
    """All boxes of an image."""

    model_config = ConfigDict(defer_build=False)  # FastAPI warns about a deferred model as a request body.

    revision: int = Field(
        default=0, ge=0, description="In a request: the revision that was edited. Any other gives 409."
    )
    boxes: list[LabeledBox] = Field(default=[], max_length=MAX_IMAGE_BOXES)
    complete: bool = Field(default=False, description="Every object in the image has a box.")

    @model_validator(mode="after")
    def _check_unique_ids(self) -> Self:
        if len({box.id for box in self.boxes}) < len(self.boxes):
            raise ValueError("two boxes have the same id")
        return self

    def check_bounds(self, width: int, height: int) -> None:
        """Raise `UserError` unless each box has an area, and lies within an image of `width` by `height` pixels."""
        for labeled_box in self.boxes:
            x0, y0, x1, y1 = labeled_box.box
            if not (0 <= x0 < x1 <= width and 0 <= y0 < y1 <= height):
                raise UserError(f"box {labeled_box.id} has no area, or extends outside the image ({width}×{height})")


def select_suggestions(
    candidates: Sequence[Mapping[str, Any]], thresholds: Mapping[str, float], multi_label: bool
) -> list[LabeledBox]:
    """Apply the acceptance rule to an image's candidates.

    Args:
        candidates: Records with `label`, `score` and `box`.
        thresholds: The minimum score of each class.
        multi_label: Whether an object may be accepted under several classes.

    Returns:
        The accepted candidates that have an area. Each id derives from the index in `candidates`.
    """
    boxes = [candidate["box"] for candidate in candidates]
    accepted_mask = compute_accepted_mask(
        boxes,
        [candidate["score"] for candidate in candidates],
        get_class_indices([candidate["label"] for candidate in candidates], thresholds),
        list(thresholds.values()),
        multi_label=multi_label,
    )
    return [
        LabeledBox(id=f"d{index}", label=candidate["label"], box=candidate["box"], score=candidate["score"])
        for index, (candidate, (x0, y0, x1, y1)) in enumerate(zip(candidates, boxes, strict=True))
        if accepted_mask[index] and x0 < x1 and y0 < y1
    ]
