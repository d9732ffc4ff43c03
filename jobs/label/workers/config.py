"""The picklable configuration that the driver gives to each worker."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from jobs.label.health_check import SourceHealthCheck
from jobs.label.settings import JobSettings
from jobs.output.directory import OutputDirectory
from jobs.sources import ImageSource

if TYPE_CHECKING:
    from prototypes.inference.detector import Detector

DEFAULT_THREAD_COUNT = 2


class DetectorSpec(Protocol):
    """A picklable description of a detector, from which a worker loads it when the first image needs it."""

    def load(self) -> Detector:
        """Load the detector in this process."""

    def distribute(self, thread_count: int) -> DetectorSpec:
        """On a driver that is connected to Ray, make a spec that an actor with `thread_count` CPU threads can load."""


@dataclass(frozen=True)
class WorkerConfig:
    """Everything that a worker needs to run shard tasks.

    Attributes:
        output: The output directory, which holds the manifest and receives the shards.
        source: The collection to read.
        settings: The job's settings.
        detector_spec: The detector to run.
        health_check: Verifies the source before a worker commits `error` rows.
        thread_count: Number of images that a worker decodes at the same time.
    """

    output: OutputDirectory
    source: ImageSource
    settings: JobSettings
    detector_spec: DetectorSpec
    health_check: SourceHealthCheck
    thread_count: int = DEFAULT_THREAD_COUNT
