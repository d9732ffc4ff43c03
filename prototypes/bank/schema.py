"""The schema of the metadata in a bank or model file. Importable without torch.

A field's alias, or else its name, is its key in the file and in `devit bank show --json`.
"""

from collections.abc import Callable, Mapping
from pathlib import PureWindowsPath
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WrapSerializer

from devit_model.config import ModelConfig, ScoreFusionConfig
from devit_model.errors import UserError
from devit_model.stored_names import (
    from_stored_fusion_config,
    from_stored_model_config,
    to_stored_fusion_config,
    to_stored_model_config,
)
from prototypes.images.bands import BandsField
from prototypes.migrations import HEADER_VERSION
from prototypes.storage.schema import Record

FileKind = Literal["bank", "model"]


def _convert_names(
    from_stored: Callable[[dict[str, Any]], dict[str, Any]], to_stored: Callable[[dict[str, Any]], dict[str, Any]]
) -> tuple[BeforeValidator, WrapSerializer]:
    """Create the annotations that read and write a dataclass under its stored names."""
    return (
        BeforeValidator(lambda value: from_stored(value) if isinstance(value, dict) else value),
        WrapSerializer(lambda value, serialize: to_stored(serialize(value))),
    )


_READ_MODEL_CONFIG, _WRITE_MODEL_CONFIG = _convert_names(from_stored_model_config, to_stored_model_config)
_READ_FUSION_CONFIG, _WRITE_FUSION_CONFIG = _convert_names(from_stored_fusion_config, to_stored_fusion_config)
StoredModelConfig = Annotated[ModelConfig, _READ_MODEL_CONFIG, _WRITE_MODEL_CONFIG]
StoredFusionConfig = Annotated[ScoreFusionConfig, _READ_FUSION_CONFIG, _WRITE_FUSION_CONFIG]


class ModelRecord(Record):
    """Identifies a model."""

    name: str  # A shipped model's name, or the URL of a model file.
    config: StoredModelConfig
    weights: dict[str, str]  # SHA-256 hashes: of each pretrained network by its name, and of a model file as "file".

    @property
    def public_name(self) -> str:
        """`name` without the directory of a local path."""
        return self.name if "://" in self.name else PureWindowsPath(self.name).name  # Splits at both separators.


class ClassRecord(Record):
    """A class of a bank."""

    name: str
    examples: int | None  # The number of support instances. Unknown for the authors' files.
    threshold: float  # The minimum score of an accepted detection.
    # At the threshold, on held-out examples. None if no example could be held out.
    precision: float | None = None
    recall: float | None = None


class TilingConfig(Record):
    """The sizes of the examples, in pixels, which determine how an image is tiled."""

    tile: int | None  # The tile size, if the example images themselves need tiles.
    image_side: int  # The longest side of any example image.
    object_sides: list[float]  # For each class, the median square root of its boxes' areas.


class ComponentChoice(Record):
    """Whether cross-validation selected a fitted component."""

    part: str  # The component's name.
    used: bool
    gain: float | None  # The held-out AP with the component, minus that without it.


class Confusion(Record):
    """An off-diagonal entry of the confusion matrix of the held-out examples."""

    marked: str  # The annotated class.
    detected: str  # The predicted class.
    examples: int


class LabelIssue(Record):
    """An example whose annotation is probably wrong."""

    image: str
    box: str  # Identifies the annotation within the image.
    marked: str  # The annotated class.
    reason: str


class DistillationReport(Record):
    """How a student was trained, and how it compares with its teacher on held-out images of the collection."""

    teacher: str  # The fingerprint of the teacher's bank.
    training_images: int
    validation_images: int
    steps: int
    f1: float  # Against the teacher's labels, as the mean over classes. Class records have precision and recall.
    speedup: float  # The teacher's time per image over the student's, on the device that distilled it.


class ValidationReport(Record):
    """The results of cross-validation on a bank's examples."""

    ap: float | None = None
    effort: Annotated[float | None, Field(alias="effort")] = None  # The multiplier of the fitting steps.
    choices: list[ComponentChoice] = Field(default_factory=list)
    confusions: list[Confusion] = Field(default_factory=list)
    # These name example files, so they are not saved.
    label_issues: Annotated[list[LabelIssue], Field(alias="doubts")] = Field(default_factory=list)
    distillation: DistillationReport | None = None  # Only in a student's bank.


class Header(Record):
    """All metadata of a bank or model file."""

    kind: FileKind
    format_version: int = HEADER_VERSION
    model: ModelRecord
    classes: list[ClassRecord]
    tiling_config: Annotated[TilingConfig | None, Field(alias="framing")] = None
    fusion_config: Annotated[StoredFusionConfig | None, Field(alias="recipe")] = None  # Only in a fitted bank.
    validation_report: Annotated[ValidationReport | None, Field(alias="findings")] = None
    bands: BandsField = None

    def remove_private_fields(self) -> Header:
        """Return a copy without example file names or local paths. Neither is part of the fingerprint."""
        model = self.model.model_copy(update={"name": self.model.public_name})
        report = self.validation_report and self.validation_report.model_copy(update={"label_issues": []})
        return self.model_copy(update={"model": model, "validation_report": report})

    def replace_thresholds(self, thresholds: Mapping[str, float]) -> Header:
        """Return a copy with `thresholds`, by class name. A changed class loses its precision and recall.

        Raises:
            UserError: If `thresholds` has an unknown class, or a value outside [0, 1].
        """
        records = {record.name: record for record in self.classes}
        for name, threshold in thresholds.items():
            if name not in records:
                raise UserError(f"the bank has no class {name!r}")
            if not 0 <= threshold <= 1:
                raise UserError(f"the threshold of {name!r} is {threshold}; it must be between 0 and 1")
            if threshold != records[name].threshold:
                records[name] = ClassRecord(name=name, examples=records[name].examples, threshold=threshold)
        return self.model_copy(update={"classes": list(records.values())}) if thresholds else self
