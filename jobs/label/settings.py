"""The settings of a label job. None affects the content of a row, so they may differ between runs into one output."""

from typing import Annotated

from pydantic import Field

from jobs.output.run import BankChangePolicy
from prototypes.storage.schema import Record


class JobSettings(Record):
    """The options of `devit label` that control the job. Each field's description is its `--help` text."""

    limit: int | None = Field(
        None, ge=1, description="Label only a random sample of this many images, and estimate the time for the rest."
    )
    on_bank_change: BankChangePolicy = Field(
        "error", description="If OUT has rows of another bank: refuse, keep them, or relabel their images."
    )
    retry_errors: bool = Field(False, description="Label the images that have `error` rows again.")
    prune: bool = Field(False, description="Delete the rows of images that are no longer in IMAGES.")
    force: bool = Field(False, description="Allow a rerun that would delete or replace a large fraction of the rows.")
    recheck: bool = Field(False, description="Read every image, and relabel those whose content hash has changed.")
    keep_going: bool = Field(
        False, description="Write `error` rows and continue, even if most images fail or the store is unavailable."
    )
    max_error_rate: float | None = Field(
        None, ge=0, le=1, description="Fail if more than this fraction of the newly labeled images has `error` rows."
    )
    retry_timeout: Annotated[float, Field(alias="patience")] = Field(
        600, ge=0, description="Seconds for which transient storage errors are retried."
    )
    image_timeout: float = Field(
        60, gt=0, description="Timeout in seconds for reading or decoding one image; extended for large images."
    )
    model_timeout: float = Field(
        1800, gt=0, le=1_000_000, description="Timeout in seconds for loading the model, and for each batch."
    )
    shard_size: int | None = Field(
        None, ge=1, le=100_000, description="Images per new shard. Default: about the square root of their number."
    )
    workers: int | None = Field(
        None, ge=1, description="Maximum number of Ray actors. Default: as many as fit on the cluster."
    )
    gpus: float | None = Field(
        None, ge=0, le=1, description="GPUs per actor: 0, 1 or a fraction. Default: from the GPUs and their cores."
    )
    uri_column: str | None = Field(None, description="The manifest column that contains the image URIs.")
    image_column: str | None = Field(None, description="The Parquet column that contains the image bytes.")
    fps: float = Field(1, ge=0, le=1000, description="Frames to label per second of video. 0 skips videos.")
    source_endpoint: str | None = Field(None, description="The S3 endpoint URL of IMAGES, if not the default one.")
    source_region: str | None = Field(None, description="The S3 region of IMAGES.")
    source_anonymous: bool = Field(False, description="Read IMAGES from S3 without credentials.")
    source_requester_pays: bool = Field(False, description="Accept the charges of a requester-pays S3 bucket.")
