"""Sample a uniform pool of images from a finished run, in memory that is bounded by the pool."""

import itertools
from collections.abc import Iterator
from functools import partial
from operator import itemgetter

import torch

from devit_model.errors import UserError
from jobs.export.image_reader import SOURCE_COLUMNS, ImageReader
from jobs.output.directory import OutputDirectory
from jobs.output.tables import BANK_COLUMN, HUMAN_SOURCE, SOURCE_COLUMN
from jobs.sources.sampling import Row, sample_rows
from prototypes.bank.bank import Bank
from prototypes.images.decoding import DecodedImage, decode_image
from prototypes.structures.detections import Detections
from prototypes.unlabeled.collection import CollectionImage
from prototypes.unlabeled.pseudo_labels import Targets, make_human_targets, make_pseudo_labels


def sample_output(output: OutputDirectory, teacher: Bank, pool_size: int) -> list[CollectionImage]:
    """Sample images from a run, with their candidates or corrections.

    Args:
        output: The run. Its thresholds apply.
        teacher: Provides the classes. Rows that another bank labeled are labeled again by this one.
        pool_size: The maximum number of corrected images, and that of the others.

    Returns:
        The images.

    Raises:
        UserError: If the run lacks one of the teacher's classes.
    """
    class_names = [record.name for record in teacher.classes]
    if missing_names := [name for name in class_names if name not in output.run.thresholds]:
        raise UserError(
            f"{output.root}: lacks the bank's class {missing_names[0]!r}, since it was remapped or another bank "
            "labeled it; pass the images instead of the output directory"
        )
    thresholds = {name: output.run.thresholds[name] for name in class_names}
    fingerprint = teacher.compute_fingerprint()
    reader = ImageReader(output, None)

    def iterate_rows(is_corrected: bool) -> Iterator[Row]:
        for table in output.read_shards([*SOURCE_COLUMNS, "status"]):
            for row_index, row in enumerate(table.to_pylist()):
                if row["status"] == "ok" and (row[SOURCE_COLUMN] == HUMAN_SOURCE) == is_corrected:
                    yield row | {"row_index": row_index}

    def read_image(row: Row, min_decode_size: int | None) -> DecodedImage:
        return decode_image(reader.read_image(reader.locate_image(row)), min_decode_size, teacher.bands)

    rows = [*sample_rows(iterate_rows(True), pool_size), *sample_rows(iterate_rows(False), pool_size)]
    images = []
    for shard_index, shard_rows in itertools.groupby(sorted(rows, key=itemgetter("shard")), itemgetter("shard")):
        candidates = output.read_shard(shard_index, ["candidates"])["candidates"]
        for row in shard_rows:
            records = [record for record in candidates[row["row_index"]].as_py() if record["label"] in thresholds]
            detections = Detections.from_records(records, row["width"], row["height"])
            is_corrected = row[SOURCE_COLUMN] == HUMAN_SOURCE
            targets = None
            if is_corrected:
                targets = _convert_correction(detections, class_names)
            elif row[BANK_COLUMN] == fingerprint:
                targets = make_pseudo_labels(detections, thresholds)
            images.append(CollectionImage(row["path"], partial(read_image, row), targets, is_corrected))
    return images


def _convert_correction(detections: Detections, class_names: list[str]) -> Targets:
    boxes = torch.from_numpy(detections.boxes) / torch.tensor([detections.width, detections.height] * 2)
    return make_human_targets(boxes, [class_names.index(label) for label in detections.labels])
