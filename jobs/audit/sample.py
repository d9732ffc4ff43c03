"""Join the recorded random sample of a run with its corrections and with the model's candidates."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from devit_model.errors import UserError
from jobs.evaluate.random_sample import (
    DRAW_COLUMNS,
    SampleRecord,
    find_reviewable_rows,
    get_bank_thresholds,
    read_sample_records,
)
from jobs.output.corrections import Correction, read_effective_corrections
from jobs.output.directory import OutputDirectory
from jobs.output.tables import BANK_COLUMN
from prototypes.annotations.structures import AnnotatedImage, Instance
from prototypes.evaluation.protocols import EvaluationSample
from prototypes.progress import ProgressCallback, track_progress

_COLUMNS = [*DRAW_COLUMNS, "path", "candidates"]
_MAX_SKIPPED_FRACTION = 0.1  # Beyond this, the corrected images alone are not taken as representative.
_CONVERSION_BATCH_SIZE = 16  # Rows that are converted to Python objects at once.
_DRAW_COMMAND = "`devit review --strategy random`"
CONFIRMATION_ADVICE = "correct them or, if their detections are right, run `devit correct` with --confirm-unchanged"


class NoSampleError(UserError):
    """The output has no random sample with corrections that is valid for its labels."""


@dataclass(frozen=True)
class AuditSample:
    """The leading images of a draw, up to the last one that a person has corrected.

    Attributes:
        tables: Their rows, with the model's candidates.
        corrections: By image id. An image without one is *skipped*: it was not opened, or it needed no change.
        pending_count: The number of later images of the draw.
        population_size: The number of labeled images that the sample was drawn from.
        population_accepted_counts: The model's accepted detections in those images, by class name.
        excluded_count: The number of images that were labeled after the draw.
        seed: The seed of the draw.
        thresholds_changed: Whether a threshold has changed since the first draw, perhaps to suit this sample.
    """

    tables: list[pa.Table]
    corrections: dict[int, Correction]
    pending_count: int
    population_size: int
    population_accepted_counts: Counter[str]
    excluded_count: int
    seed: int
    thresholds_changed: bool

    @property
    def skipped_count(self) -> int:
        """The number of images without a correction."""
        return sum(map(len, self.tables)) - len(self.corrections)

    @property
    def is_representative(self) -> bool:
        """Whether so few images are skipped that the reason for it has little effect on an estimate."""
        return self.skipped_count <= _MAX_SKIPPED_FRACTION * (len(self.corrections) + self.skipped_count)

    def iterate_images(self) -> Iterator[tuple[bool, EvaluationSample]]:
        """Yield whether each image is corrected, and the image. A skipped one has its detections as ground truth."""
        for table in self.tables:
            for batch in table.to_batches(_CONVERSION_BATCH_SIZE):
                for row in batch.to_pylist():
                    candidates = row["candidates"]
                    correction = self.corrections.get(row["image_id"])
                    if correction:
                        instances = list(correction.instances or ())
                    else:
                        instances = [
                            Instance("", item["label"], item["box"]) for item in candidates if item["accepted"]
                        ]
                    size = (row["width"], row["height"])
                    ground_truth = AnnotatedImage(row["path"], size, instances)
                    yield correction is not None, EvaluationSample(ground_truth, size, candidates)


def load_sample(output: OutputDirectory, progress: ProgressCallback) -> AuditSample:
    """Load the sample of a run, in one pass over its shards.

    Args:
        output: The run.
        progress: Receives progress updates.

    Returns:
        The latest draw or, while that has fewer usable corrections, an earlier one that it extends.

    Raises:
        NoSampleError: No sample is drawn or corrected, or its images have been relabeled with a newer bank.
        UserError: A file is damaged.
    """
    records = read_sample_records(output)
    if not records:
        raise NoSampleError(f"{output.root}: has no random sample; draw one with {_DRAW_COMMAND}, and correct it")
    drawn_ids = {image_id for record in records for image_id in record.image_ids}
    corrections = {correction.image_id: correction for _, correction in read_effective_corrections(output, drawn_ids)}

    def count_usable_images(record: SampleRecord) -> int:
        return sum(1 if image_id in corrections else -1 for image_id in _get_visited_ids(record, corrections))

    started_records = [record for record in records if _get_visited_ids(record, corrections)]
    if not started_records:
        raise NoSampleError(f"{output.root}: no image of the random sample has a correction; {CONFIRMATION_ADVICE}")
    return _collect_rows(output, max(started_records, key=count_usable_images), records, corrections, progress)


def _get_visited_ids(record: SampleRecord, corrected_ids: Collection[int]) -> list[int]:
    """Return the draw's ids before the first uncorrected image that follows the last corrected one of `shown_ids`.

    Any prefix of a draw is a random sample too, so a person who stops early causes no bias.
    """
    corrected_shown_ids = [image_id for image_id in record.shown_ids if image_id in corrected_ids]
    if record.shown_ids and not corrected_shown_ids:
        return []
    end = record.image_ids.index(corrected_shown_ids[-1]) if corrected_shown_ids else 0
    while end < len(record.image_ids) and record.image_ids[end] in corrected_ids:
        end += 1
    return record.image_ids[:end]


def _collect_rows(
    output: OutputDirectory,
    record: SampleRecord,
    all_records: list[SampleRecord],
    corrections: dict[int, Correction],
    progress: ProgressCallback,
) -> AuditSample:
    visited_ids = pa.array(_get_visited_ids(record, corrections), pa.int64())
    tables = []
    reviewable_count = 0
    population_size = 0
    accepted_counts: Counter[str] = Counter()
    shards = output.read_shards(_COLUMNS, model_only=True)
    for shard in track_progress(shards, len(output.list_file_indices("images")), "Reading", progress):
        is_reviewable = find_reviewable_rows(shard)
        population = shard.filter(is_reviewable & record.contains_images(shard["image_id"].to_numpy()))
        reviewable_count += int(is_reviewable.sum())
        population_size += len(population)
        if not set(pc.unique(population[BANK_COLUMN]).to_pylist()) <= set(record.known_banks):
            raise NoSampleError(
                f"{output.root}: was relabeled with a bank that may have learned from the random sample; "
                f"draw a new one with {_DRAW_COMMAND}"
            )
        candidates = population["candidates"].combine_chunks().flatten()
        label_counts = pc.value_counts(candidates.field("label").filter(candidates.field("accepted")))
        accepted_counts.update({item["values"]: item["counts"] for item in label_counts.to_pylist()})
        rows = population.filter(pc.is_in(population["image_id"], visited_ids))
        if len(rows):
            tables.append(rows)

    sample_ids = [image_id for table in tables for image_id in table["image_id"].to_pylist()]
    corrected_ids = [image_id for image_id in sample_ids if image_id in corrections]
    if not corrected_ids:
        raise NoSampleError(f"{output.root}: the sample's images are no longer labeled; draw more with {_DRAW_COMMAND}")
    return AuditSample(
        tables=tables,
        corrections={image_id: corrections[image_id] for image_id in corrected_ids},
        pending_count=len(set(all_records[0].shown_ids) - corrections.keys() - set(sample_ids)),
        population_size=population_size,
        population_accepted_counts=accepted_counts,
        excluded_count=reviewable_count - population_size,
        seed=record.seed,
        thresholds_changed=all_records[-1].thresholds != get_bank_thresholds(output, record.bank),
    )
