"""The settings of `devit distill`: those of the distillation, and how to read the collection. No torch is imported."""

from pydantic import Field

from jobs.label.settings import JobSettings
from prototypes.distillation.settings import DistillSettings

_LABEL_FIELDS = JobSettings.model_fields


class DistillJobSettings(DistillSettings):
    """The source options are those of `devit label`."""

    workers: int = Field(1, ge=1, description="The number of GPUs or CPU workers. More than one use Ray Train.")
    fps: float = Field(1, ge=0, le=1000, description=_LABEL_FIELDS["fps"].description)
    image_column: str | None = Field(None, description=_LABEL_FIELDS["image_column"].description)
    uri_column: str | None = Field(None, description=_LABEL_FIELDS["uri_column"].description)
    source_endpoint: str | None = Field(None, description=_LABEL_FIELDS["source_endpoint"].description)
    source_region: str | None = Field(None, description=_LABEL_FIELDS["source_region"].description)
    source_anonymous: bool = Field(False, description=_LABEL_FIELDS["source_anonymous"].description)
    source_requester_pays: bool = Field(False, description=_LABEL_FIELDS["source_requester_pays"].description)
