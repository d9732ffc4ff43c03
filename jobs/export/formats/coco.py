"""COCO: one file, or one for each subset."""

import json
import logging
import posixpath
import shutil
from contextlib import ExitStack
from tempfile import TemporaryFile
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from jobs.export.destination import StagedWriter
from jobs.export.formats.images import store_image
from jobs.export.selection import ExportBatch, ExportSelection
from jobs.export.split import SUBSETS, TRAIN
from jobs.output.coco import make_coco_header, make_shard_document
from jobs.output.run import RunRecord
from jobs.output.tables import SOURCE_COLUMN
from prototypes.images.polygons import join_rings

log = logging.getLogger("devit")

_POLYGON_DECIMALS = 3


class _DocumentStream:
    """Streams one document. Its annotations are buffered in a second file, because they follow all images."""

    def __init__(self, file: IO[bytes], annotation_buffer: IO[bytes], header: dict[str, Any]) -> None:
        self._file = file
        self._annotation_buffer = annotation_buffer
        file.write(f'{json.dumps(header)[:-1]}, "images": ['.encode())
        self._images_offset = file.tell()

    def append_document(self, document: dict[str, Any]) -> None:
        self._file.write(_encode_items(document["images"], is_first=self._file.tell() == self._images_offset))
        self._annotation_buffer.write(
            _encode_items(document["annotations"], is_first=self._annotation_buffer.tell() == 0)
        )

    def finish_document(self) -> None:
        self._file.write(b'], "annotations": [')
        self._annotation_buffer.seek(0)
        shutil.copyfileobj(self._annotation_buffer, self._file)
        self._file.write(b"]}\n")


def write_coco(selection: ExportSelection, writer: StagedWriter, file_name: str) -> None:
    """Write `selection` to `writer` as `file_name`; with a split, as `STEM.train.json` and `STEM.val.json`."""
    run = selection.run
    header = make_coco_header(run)
    header["categories"] = [category for category in header["categories"] if category["name"] in selection.classes]
    file_names = {TRAIN: file_name}
    if selection.has_split:
        stem, suffix = posixpath.splitext(file_name)
        file_names = {subset: f"{stem}.{subset}{suffix}" for subset in SUBSETS}

    with ExitStack() as stack:
        streams = {
            subset: _DocumentStream(
                stack.enter_context(writer.reserve_path(name).open("wb")),
                stack.enter_context(TemporaryFile(dir=writer.staging_directory)),
                header,
            )
            for subset, name in file_names.items()
        }
        next_id = 1
        for batch in selection.iterate_batches():
            for subset in sorted({image.subset for image in batch.images}):
                document = _make_subset_document(run, batch, subset, next_id)
                streams[subset].append_document(document)
                next_id += len(document["annotations"])
            for image in batch.images:
                store_image(image, selection, writer)
        for stream in streams.values():
            stream.finish_document()
    if selection.has_split:
        log.warning(f"The split is in {' and '.join(file_names.values())}")


def _make_subset_document(run: RunRecord, batch: ExportBatch, subset: str, first_id: int) -> dict[str, Any]:
    """Make the document of the images of `batch` in `subset`, with annotation ids from `first_id`."""
    images = [image for image in batch.images if image.subset == subset]
    rows = pa.table(
        {
            "image_id": [image.export_id for image in images],
            "path": [image.name for image in images],
            "width": [image.source.size[0] for image in images],
            "height": [image.source.size[1] for image in images],
            "status": ["ok"] * len(images),
            SOURCE_COLUMN: [image.label_source for image in images],
        }
    )
    detections = batch.detections.filter(pc.is_in(batch.detections["image_id"], rows["image_id"].combine_chunks()))
    document = make_shard_document(run, rows, detections, first_id)
    shapes = (polygons for image in images for polygons in image.polygons or ())
    for annotation, polygons in zip(document["annotations"], shapes, strict=False):  # No shapes without --polygons.
        rings = (join_rings(polygon.rings) for polygon in polygons)
        annotation["segmentation"] = [ring.round(_POLYGON_DECIMALS).ravel().tolist() for ring in rings]
    return document


def _encode_items(items: list[object], is_first: bool) -> bytes:
    return (b", " if items and not is_first else b"") + json.dumps(items)[1:-1].encode()
