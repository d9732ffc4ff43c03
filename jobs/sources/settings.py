"""The settings with which an image source is listed and read."""

from dataclasses import replace
from typing import Any, Self

from prototypes.storage import StoragePath
from prototypes.storage.schema import Record


class SourceSettings(Record):
    """The part of a job's settings that an `ImageSource` uses. The job validates the values.

    Attributes:
        retry_timeout: Seconds for which transient storage errors are retried.
        image_timeout: Seconds after which one attempt to read an image fails; extended for large files.
        limit: The size of the sample that the job processes, or None if it processes all images.
        prune: The job drops the rows of unlisted images, so an incomplete listing is an error.
        keep_going: An unavailable store leaves the versions of its images unknown, instead of failing the listing.
        uri_column: The manifest column that contains the URIs. None detects it.
        image_column: The Parquet column that contains the image bytes. None detects it.
        fps: Frames to sample per second of video. 0 skips videos.
        source_endpoint: The S3 endpoint URL of the images.
        source_region: The S3 region of the images.
        source_anonymous: Access S3 without credentials.
        source_requester_pays: Accept the request and transfer charges of a requester-pays S3 bucket.
    """

    retry_timeout: float = 600
    image_timeout: float = 60
    limit: int | None = None
    prune: bool = False
    keep_going: bool = False
    uri_column: str | None = None
    image_column: str | None = None
    fps: float = 1
    source_endpoint: str | None = None
    source_region: str | None = None
    source_anonymous: bool = False
    source_requester_pays: bool = False

    @classmethod
    def from_job_settings(cls, settings: Record) -> Self:
        """Copy the fields that `settings` has in common with this class."""
        return cls(**{name: value for name, value in settings if name in cls.model_fields})


def apply_s3_options(path: StoragePath, settings: SourceSettings) -> StoragePath:
    """Return `path` with the s3fs options for the endpoint, region and credentials in `settings`, if it is on S3."""
    if not path.is_s3:
        return path
    options: dict[str, Any] = {}
    if settings.source_endpoint:
        options["endpoint_url"] = settings.source_endpoint
    if settings.source_region:
        options["client_kwargs"] = {"region_name": settings.source_region}
    if settings.source_anonymous:
        options["anon"] = True
    if settings.source_requester_pays:
        options["requester_pays"] = True
    return replace(path, options=options)


def locate_file(url: str, settings: SourceSettings) -> StoragePath:
    """Return the path of the source file `url`, with the S3 options and the retry timeout of `settings`."""
    file = StoragePath(url.removeprefix("file://"), retry_timeout_seconds=settings.retry_timeout)
    return apply_s3_options(file, settings)
