"""The settings of a bank build. The command line and the Python call share this definition."""

from typing import Literal

from pydantic import Field

from prototypes.images.bands import BandsField
from prototypes.settings import DeviceSettings


class BuildSettings(DeviceSettings):
    """The keyword arguments of `build_bank`, and the options of `devit bank build`."""

    fit: bool = Field(True, description="Fine-tune on the examples. Without it, the bank is training-free.")
    effort: float | None = Field(
        None, ge=0.01, le=10, description="Multiplies the number of training steps. Default: 1; less on a slow CPU."
    )
    reduce_resolution: bool = Field(
        True, description="Use smaller, faster network inputs if even the smallest examples are large."
    )
    target_precision: float | None = Field(None, gt=0, le=1, description="Set the thresholds for this precision.")
    target_recall: float | None = Field(None, gt=0, le=1, description="Set the thresholds for this recall.")
    bands: BandsField = Field(None, description="Bands used as red, green and blue, e.g. 4,3,2. Stored in the bank.")
    clustering: Literal["mean", "sinkhorn"] = Field(
        "mean", description="How the examples of a class are reduced to its prototype."
    )
