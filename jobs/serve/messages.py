"""The messages between the gateway and the replicas."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from prototypes.bank.schema import ClassRecord, Header, LabelIssue, ModelRecord


def is_fitted_bank(header: Header) -> bool:
    """Check whether the bank with `header` was fitted to its examples."""
    report = header.validation_report
    return header.fusion_config is not None or (report is not None and report.effort is not None)


@dataclass(frozen=True)
class BankSource:
    """A bank's name in the API, the arguments of `load_bank`, and a version that changes with its files."""

    name: str
    files: tuple[str, ...]
    model: str | None = None
    classes: str | None = None
    version: str = ""


@dataclass(frozen=True)
class BankDescription:
    """The metadata of a bank that a replica has loaded."""

    fingerprint: str
    model: ModelRecord
    classes: list[ClassRecord]
    is_fitted: bool


@dataclass(frozen=True)
class DetectRequest:
    """The bank and the options for one image."""

    bank: BankSource
    min_score: float | None = None  # None selects each class's threshold.
    classes: tuple[str, ...] = ()  # Empty selects all classes.
    masks: bool | None = None  # None selects the service's setting.


@dataclass(frozen=True)
class DetectResult:
    """One image's size and detections, and the fingerprint of the bank that detected them."""

    fingerprint: str
    width: int
    height: int
    detections: list[dict[str, Any]]  # The result of `Detections.records`.


@dataclass(frozen=True)
class BuildRequest:
    """The examples and the options of a build."""

    files: dict[str, bytes]  # By relative path.
    fit: bool
    image_directory: str | None = None  # The URL of a project's images. None: they are among `files`.
    model: str | None = None  # None selects the default model.


@dataclass(frozen=True)
class BuildProgress:
    """The arguments of a build's latest progress callback."""

    stage: str
    completed_count: int
    total_count: int


@dataclass(frozen=True)
class BuildResult:
    """A new bank, the notes from reading its annotations, and the examples that may be mislabeled."""

    content: bytes  # Of the bank file.
    notes: list[str]
    label_issues: list[LabelIssue] = field(default_factory=list)


class ReplicaClient(Protocol):
    """The interface through which the HTTP routes call the replicas."""

    async def detect(self, image: bytes, request: DetectRequest) -> DetectResult:
        """Detect objects in the encoded `image`, with the bank and the options of `request`."""

    async def describe_bank(self, bank: BankSource) -> BankDescription:
        """Load `bank` on a detection replica, and get its metadata."""

    async def build_bank(self, request: BuildRequest, on_progress: Callable[[BuildProgress], None]) -> BuildResult:
        """Run the build `request`, and report to `on_progress`. Cancelling the call stops the build."""

    async def count_replicas(self) -> int:
        """Count the running detection replicas."""
