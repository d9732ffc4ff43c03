"""The settings of a distillation. The command line and the Python call share this definition."""

from pydantic import Field

from prototypes.settings import DeviceSettings

MIN_SAMPLE_SIZE = 12


class DistillSettings(DeviceSettings):
    """The keyword arguments of `distill`, and the options of `devit distill`."""

    time_limit: float = Field(60, gt=0, description="Minutes for labeling the sample and training, over all resumes.")
    sample_size: int = Field(
        1000, ge=MIN_SAMPLE_SIZE, le=20_000, description="Maximum number of the collection's images to learn from."
    )
    steps: int | None = Field(
        None, ge=1, description="Label the whole sample and train for this many steps, whatever the time limit."
    )
    size: int | None = Field(
        None, ge=128, le=768, multiple_of=32, description="The student's input size. Default: from the examples."
    )
    allow_worse: bool = Field(False, description="Write the student even if it is clearly worse than its teacher.")
