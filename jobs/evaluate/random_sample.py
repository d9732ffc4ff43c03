"""Draw a simple random sample of a run's images, and record it in `samples/` of the output directory.

Each image has a pseudo-random key, and a sample is the images with the lowest keys. A later draw therefore extends the
earlier one, also after the run has grown. The keys ignore corrections: an image that was corrected because it is hard
is in the sample with the same probability as any other. They do depend on the bank, so a bank that has learned from one
sample is audited on an independent one.
"""

import json
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field

from devit_model.errors import UserError
from jobs.output.directory import OutputDirectory
from jobs.output.tables import HUMAN_SOURCE, SOURCE_COLUMN
from prototypes.images import limits
from prototypes.storage import StoragePath, compute_sha256
from prototypes.storage.schema import Record

FORMAT_VERSION = 1
DRAW_COLUMNS = ["image_id", "status", "width", "height"]
_DIRECTORY_NAME = "samples"


class SampleRecord(Record):
    """One draw: the content of a file in `samples/`."""

    format_version: int = FORMAT_VERSION
    seed: int
    bank: str  # The fingerprint of the output's bank at the time of the draw.
    known_banks: list[str]  # All banks of the output at that time. None of them can have learned from this draw.
    thresholds: list[float]  # Of the classes of `bank`, at the time of the draw.
    id_ranges: list[tuple[int, int]] = Field(min_length=1)  # The population: sorted, inclusive ranges of image ids.
    image_ids: list[int]  # The sample, by ascending key.
    shown_ids: list[int]  # Those of `image_ids` that had no correction.

    def contains_images(self, image_ids: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Test whether each of `image_ids` is in the population."""
        first_ids, last_ids = np.array(self.id_ranges).T
        range_indices = first_ids.searchsorted(image_ids, "right") - 1
        return (range_indices >= 0) & (image_ids <= last_ids[range_indices])


def find_reviewable_rows(shard: pa.Table) -> NDArray[np.bool_]:
    """Mark the labeled images of `shard`, which has `DRAW_COLUMNS`, except rasters too large to correct completely."""
    widths, heights = (shard[name].fill_null(0).to_numpy().astype(np.int64) for name in ("width", "height"))
    return pc.equal(shard["status"], "ok").to_numpy() & (widths * heights <= limits.MAX_PIXELS)


def draw_sample(output: OutputDirectory, shards: Iterable[pa.Table], count: int, seed: int | None) -> list[int]:
    """Extend the output's random sample until it has `count` uncorrected images, and record it.

    Args:
        output: The run.
        shards: Its tables with `DRAW_COLUMNS`, read with `model_only`.
        count: The maximum number of images to return.
        seed: Another value starts an independent sample. None continues the latest one.

    Returns:
        The ids of the sample's uncorrected images, in the order in which to correct them.

    Raises:
        UserError: A record is damaged.
    """
    files = _list_record_files(output)
    previous = _read_record(files[-1]) if files else None
    if seed is None:
        seed = previous.seed if previous else 0
    salt = np.uint64(int(compute_sha256(f"{output.run.bank} {seed}".encode())[:16], 16))

    id_ranges = []
    corrected_ids = []
    shown_ids = np.zeros(0, np.int64)
    for shard in filter(len, shards):
        image_ids = shard["image_id"].to_numpy()
        id_ranges.append((int(image_ids.min()), int(image_ids.max())))
        is_reviewable = find_reviewable_rows(shard)
        is_corrected = pc.equal(shard[SOURCE_COLUMN], HUMAN_SOURCE).to_numpy()
        corrected_ids.append(image_ids[is_reviewable & is_corrected])
        shown_ids = _sort_by_key(np.concatenate([shown_ids, image_ids[is_reviewable & ~is_corrected]]), salt)[:count]
    sample_ids = _sort_by_key(np.concatenate([shown_ids, *corrected_ids]), salt).tolist()
    if not sample_ids:
        return []
    if len(shown_ids) == count:
        sample_ids = sample_ids[: sample_ids.index(shown_ids[-1]) + 1]

    record = SampleRecord(
        seed=seed,
        bank=output.run.bank,
        known_banks=[bank.fingerprint for bank in output.run.list_banks()],
        thresholds=get_bank_thresholds(output, output.run.bank),
        id_ranges=_merge_ranges(id_ranges),
        image_ids=sample_ids,
        shown_ids=shown_ids.tolist(),
    )
    if record != previous:
        index = int(files[-1].name.removesuffix(".json")) + 1 if files else 1
        while not (output.root / _DIRECTORY_NAME / f"{index:06d}.json").create(record.model_dump_json().encode()):
            index += 1
    return record.shown_ids


def get_bank_thresholds(output: OutputDirectory, fingerprint: str) -> list[float]:
    """Get the thresholds that `output` applies to the bank `fingerprint`. `remap` does not alter them."""
    banks = (bank for bank in output.run.list_banks() if bank.fingerprint == fingerprint)
    return [record.threshold for bank in banks for record in bank.classes]


def read_sample_records(output: OutputDirectory) -> list[SampleRecord]:
    """Read the latest draw of `output`, and the earlier ones that it extends, newest first. There may be none.

    Raises:
        UserError: A record is damaged, or has a newer format version.
    """
    records = [_read_record(file) for file in reversed(_list_record_files(output))]
    return [record for record in records if (record.bank, record.seed) == (records[0].bank, records[0].seed)]


def _list_record_files(output: OutputDirectory) -> list[StoragePath]:
    directory = output.root / _DIRECTORY_NAME
    names = directory.list_files()
    return [directory / name for name in names if name.endswith(".json") and name.removesuffix(".json").isdecimal()]


def _read_record(file: StoragePath) -> SampleRecord:
    content = file.read()
    try:
        fields = json.loads(content)
        version = fields["format_version"]
        if version > FORMAT_VERSION:
            raise UserError(f"{file}: its format version is {version}, newer than {FORMAT_VERSION}; upgrade devit")
        return SampleRecord.model_validate(fields)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file}: damaged; delete it and run `devit review --strategy random` again") from error


def _sort_by_key(image_ids: NDArray[np.int64], salt: np.uint64) -> NDArray[np.int64]:
    """Sort `image_ids` by their SplitMix64 hashes. The hash is a bijection, so there are no ties."""
    keys = salt + image_ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
    return image_ids[np.argsort(keys ^ (keys >> 31))]


def _merge_ranges(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for first_id, last_id in sorted(ranges):
        if merged and first_id <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(merged[-1][1], last_id))
        else:
            merged.append((first_id, last_id))
    return merged
