"""The state of one image on its way through a worker."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any

from jobs.label.workers.decoding_cost import DecodingCost
from jobs.sources import ImageEntry
from prototypes.images.content import ImageContent

if TYPE_CHECKING:
    from prototypes.structures.detections import Detections


@dataclass
class ImageResult:
    """The state of one image, which each stage of the pipeline extends.

    Attributes:
        entry: The image's manifest entry.
        previous_sha256: The content hash of its existing row. An image with that content is not labeled again.
        data: The file's content, until it is decoded.
        sha256: The hash of that content. None if the image could not be read.
        decoding_cost: Parsed from the file's header.
        memory_bytes: The memory that the image occupies. An estimate until it is decoded.
        image: The result of `Detector.decode_image`, until the model has run.
        captured_at: The EXIF capture time.
        page_count: Number of pages in the file. Only the first is labeled.
        detections: All candidates. None if the image failed or is unchanged.
        error: Why the image failed.
        labeled_at: When the pipeline finished with the image.
    """

    entry: ImageEntry
    previous_sha256: str | None = None
    data: ImageContent | None = None
    sha256: str | None = None
    decoding_cost: DecodingCost = field(default_factory=DecodingCost)
    memory_bytes: int = 0
    image: Any = None
    captured_at: datetime | None = None
    page_count: int = 1
    detections: Detections | None = None
    error: str | None = None
    labeled_at: datetime | None = None

    @property
    def is_unchanged(self) -> bool:
        """Whether the image was read, and has the content of its existing row."""
        return self.sha256 is not None and self.sha256 == self.previous_sha256
