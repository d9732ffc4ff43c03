"""Distinguish a failing image from a failing source, by rereading canary images that are known to be readable."""

from collections.abc import Sequence
from dataclasses import dataclass

from devit_model.errors import UserError
from jobs.sources import ImageEntry, ImageSource
from prototypes.images.content import LargeRaster
from prototypes.storage import StorageUnavailableError, compute_sha256

_CANARY_COUNT = 3  # More than one, so that a deleted canary is not mistaken for an unavailable source.


@dataclass(frozen=True)
class SourceHealthCheck:
    """`canaries` are images that the driver has read, each with the `_read_fingerprint` of its content."""

    canaries: list[tuple[ImageEntry, str | LargeRaster]]

    @classmethod
    def from_sample(cls, source: ImageSource, sample: Sequence[ImageEntry], keep_going: bool) -> SourceHealthCheck:
        """Read the canaries on the driver, before any model loads.

        Args:
            source: The collection.
            sample: Entries of its listing. The first readable ones become the canaries.
            keep_going: Accept a source of which nothing can be read. The check then always passes.

        Returns:
            The health check.

        Raises:
            UserError: The store is unavailable, or no image of `sample` can be read.
        """
        canaries = []
        last_failure = ""
        for entry in sample:
            try:
                canaries.append((entry, _read_fingerprint(source, entry)))
            except UserError as error:
                last_failure = f"{entry['path']}: {error}"
                if isinstance(error, StorageUnavailableError) and not keep_going:
                    raise StorageUnavailableError(f"{source.files}: {last_failure}") from error
            if len(canaries) == _CANARY_COUNT:
                break
        if not canaries and not keep_going:
            raise UserError(f"{source.files}: none of the {len(sample)} sampled images can be read ({last_failure})")
        return cls(canaries)

    def verify(self, source: ImageSource) -> None:
        """Check that `source` still returns the content of at least one canary.

        Raises:
            UserError: It does not. The error has the type of the last read's error.
        """
        last_error = None
        for entry, expected_fingerprint in self.canaries:
            try:
                if _read_fingerprint(source, entry) == expected_fingerprint:
                    return
                last_error = UserError(f"{entry['path']}: its content differs from what the driver read")
            except UserError as error:
                last_error = type(error)(f"{entry['path']}: {error}")
        if last_error:
            raise type(last_error)(f"{source.files}: is no longer available, or a worker cannot read it ({last_error})")


def _read_fingerprint(source: ImageSource, entry: ImageEntry) -> str | LargeRaster:
    """Return the SHA-256 of an image. A large raster is identified by its header, to avoid reading gigabytes."""
    content = source.read_image(entry)
    return content if isinstance(content, LargeRaster) else compute_sha256(content)
