"""Stream the images and detections of an export in batches."""

import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import batched, count, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from devit_model.errors import UserError
from jobs.export.copies import ImageCopy, make_copy, make_tile_copy
from jobs.export.image_reader import SOURCE_COLUMNS, ImageReader, SourceImage
from jobs.export.names import NameAllocator
from jobs.export.raster_tiles import DEFAULT_TILE_SIZE, RasterTile, cut_raster
from jobs.export.settings import ExportSettings, select_classes
from jobs.export.split import EXCLUDED, TRAIN, VALIDATION, TrainValidationSplit
from jobs.export.summary import ExportSummary
from jobs.export.uncertain import find_uncertain_images
from jobs.output.directory import OutputDirectory
from jobs.output.tables import (
    BOX_COLUMNS,
    HUMAN_SOURCE,
    MODEL_SOURCE,
    SOURCE_COLUMN,
    flatten_candidates,
    set_column,
)
from prototypes.images.content import exceeds_pixel_limit
from prototypes.images.decoding import ImageError, decode_image
from prototypes.images.polygons import Polygon, make_box_polygon, trace_polygons
from prototypes.structures.detections import Detections

_MAX_BATCH_CANDIDATES = 50_000
_READER_COUNT = 16  # Also the batch size if images are read.
_FIRST_TILE_ID = 10**12  # Beyond the image ids of any run.
_NO_DETECTIONS = Detections.from_records([], 0, 0)


@dataclass
class ExportedImage:
    """An image, or a tile of a large raster, with its accepted detections."""

    source: SourceImage  # For a tile: the raster, with the tile's size.
    export_id: int  # Unique in the export. Except for a tile, it is the run's image id.
    path: str  # In the run.
    name: str  # In the export.
    subset: str
    is_human: bool  # A person has checked its boxes.
    version: str | None  # Of the file that was labeled.
    detections: Detections
    copy: ImageCopy | None = None  # Present if images are copied or linked.
    polygons: list[list[Polygon]] | None = None  # The regions of each detection, if the export has polygons.

    @property
    def label_source(self) -> str:
        """Who made the boxes: `human` or `model`."""
        return HUMAN_SOURCE if self.is_human else MODEL_SOURCE

    def iterate_detections(self) -> Iterator[tuple[str, float, list[float]]]:
        """Yield the label, the score and the box (x0, y0, x1, y1) of each detection, as Python values."""
        detections = self.detections
        return zip(detections.labels, detections.scores.tolist(), detections.boxes.tolist(), strict=True)


@dataclass(frozen=True)
class ExportBatch:
    """Some `images`, and their `detections` in the same order as one table, whose `image_id` is the `export_id`."""

    images: list[ExportedImage]
    detections: pa.Table


class ExportSelection:
    """One pass over the rows of a run.

    Args:
        output: The run.
        tables: Rows from its `read_shard`. Their `accepted` field decides, and not `settings.min_score`.
        settings: The export's options.
        image_formats: The image formats that the consumer reads.
        names: Allocates the images' names. If None, the names are the paths.
        split: Assigns the subsets. If None, all images are in `train`.

    Attributes:
        summary: Counts the images that were yielded or left out so far.
    """

    def __init__(
        self,
        output: OutputDirectory,
        tables: Iterable[pa.Table],
        settings: ExportSettings,
        image_formats: Collection[str],
        names: NameAllocator | None = None,
        split: TrainValidationSplit | None = None,
    ) -> None:
        self.run = output.run
        self.settings = settings
        self.has_split = split is not None
        self.has_corrections = bool(output.list_file_indices("corrections"))
        self.classes = select_classes(output.run, settings.classes)
        self.reader = ImageReader(output, settings.images)
        self.summary = ExportSummary()
        self._uncertain_scores = {
            name: settings.min_uncertain_ratio * self.run.thresholds[name] for name in self.classes
        }
        self._tables = tables
        self._image_formats = image_formats
        self._names = names
        self._split = split
        self._tile_ids = count(_FIRST_TILE_ID)

    def __iter__(self) -> Iterator[ExportedImage]:
        return (image for batch in self.iterate_batches() for image in batch.images)

    def iterate_batches(self) -> Iterator[ExportBatch]:
        """Yield non-empty batches."""
        batch_size = max(1, _MAX_BATCH_CANDIDATES // self.run.model.config.max_detections)
        if self.settings.with_images:
            batch_size = min(batch_size, _READER_COUNT)
        pool = ThreadPoolExecutor(_READER_COUNT)
        try:
            for table in self._tables:
                for start in range(0, len(table), batch_size):
                    for batch in self._load_batches(self._filter_rows(table.slice(start, batch_size)), pool):
                        if batch.images:
                            yield self._complete_batch(batch)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # A stalled read must not delay the cleanup.

    def discard_image(self, image: ExportedImage, reason: str) -> None:
        """Record that a writer leaves out `image`, which it was given, for a `reason` in `SKIP_REASONS`."""
        self._count_image(image, -1)
        self.summary.skipped_counts[reason] += 1

    def _filter_rows(self, rows: pa.Table) -> pa.Table:
        labeled_rows = rows.filter(pc.equal(rows["status"], "ok"))
        self._count_skipped("error", len(rows) - len(labeled_rows))
        if self._split is None:
            return labeled_rows
        # A running job may have added images since the split was computed.
        known_rows = labeled_rows.filter(self._split.contains_images(labeled_rows["image_id"].to_numpy()))
        subsets = map(self._split.get_subset, known_rows["image_id"].to_pylist())
        included_rows = known_rows.filter(pa.array([subset != EXCLUDED for subset in subsets], pa.bool_()))
        self._count_skipped("near_validation", len(known_rows) - len(included_rows))
        return included_rows

    def _load_batches(self, rows: pa.Table, pool: ThreadPoolExecutor) -> Iterator[ExportBatch]:
        """Yield the images of `rows`, with their copies. The tiles of large rasters follow the other images."""
        records = rows.select([*SOURCE_COLUMNS, "version", SOURCE_COLUMN]).to_pylist()
        images = [self._make_image(record) for record in records]
        is_cut = np.array([self.settings.with_images and exceeds_pixel_limit(*image.source.size) for image in images])
        if not is_cut.all():
            whole_images = [images[index] for index in np.flatnonzero(~is_cut)]
            whole_rows = rows.filter(~is_cut) if is_cut.any() else rows
            batch = self._select_detections(whole_images, self._list_candidates(whole_rows))
            if self.settings.with_images:
                for image, copy in zip(batch.images, pool.map(self._load_copy, batch.images), strict=True):
                    image.copy = copy
            yield batch
        for index in np.flatnonzero(is_cut).tolist():
            yield from self._load_tiles(images[index], self._list_candidates(rows.slice(index, 1)), pool)

    def _make_image(self, record: Mapping[str, Any]) -> ExportedImage:
        source = self.reader.locate_image(record)
        return ExportedImage(
            source=source,
            export_id=source.image_id,
            path=record["path"],
            name=record["path"],
            subset=self._split.get_subset(source.image_id) if self._split else TRAIN,
            is_human=record[SOURCE_COLUMN] == HUMAN_SOURCE,
            version=record["version"],
            detections=_NO_DETECTIONS,
        )

    def _list_candidates(self, rows: pa.Table) -> pa.Table:
        return flatten_candidates(rows, accepted_only=not self.settings.skip_uncertain)

    def _select_detections(self, images: Sequence[ExportedImage], candidates: pa.Table) -> ExportBatch:
        """Give each of `images` its accepted `candidates` of the selected classes, and apply the skip options."""
        detections = candidates.filter(candidates["accepted"]).drop_columns("accepted")
        if self.settings.classes:
            detections = detections.filter(pc.is_in(detections["label"], pa.array(self.classes, pa.string())))
        if self.settings.skip_uncertain:
            uncertain_ids = set(find_uncertain_images(candidates, self._uncertain_scores))
            self._count_skipped("uncertain", len(uncertain_ids))
            images = [image for image in images if image.export_id not in uncertain_ids]
            detections = detections.filter(~pc.field("image_id").isin(pa.array(uncertain_ids, pa.int64())))

        labels = detections["label"].to_numpy().tolist()
        scores = detections["score"].to_numpy()
        boxes = np.column_stack([detections[name].to_numpy() for name in BOX_COLUMNS])
        export_ids = pa.array([image.export_id for image in images], pa.int64())
        image_indices = pc.index_in(detections["image_id"], export_ids).to_numpy()  # Sorted.
        offsets = image_indices.searchsorted(np.arange(len(images) + 1)).tolist()
        for image, (start, end) in zip(images, pairwise(offsets), strict=True):
            image.detections = Detections(*image.source.size, boxes[start:end], scores[start:end], labels[start:end])
        # An image that a person found empty is true background.
        kept_images = [image for image in images if image.detections or image.is_human or not self.settings.skip_empty]
        self._count_skipped("empty", len(images) - len(kept_images))
        return ExportBatch(kept_images, detections)

    def _load_copy(self, image: ExportedImage) -> ImageCopy:
        source = image.source
        if self.settings.link_images and not source.file.is_local:
            raise UserError(f"{source.file}: a link needs a local file; see --copy-images and --images")
        return make_copy(
            self.reader.read_image(source),
            source,
            formats=self._image_formats,
            bands=self.run.settings.bands,
            keep_metadata=self.settings.keep_metadata,
            is_link=self.settings.link_images,
        )

    def _load_tiles(
        self, raster: ExportedImage, candidates: pa.Table, pool: ThreadPoolExecutor
    ) -> Iterator[ExportBatch]:
        """Yield the tiles of the large `raster`, with their copies."""
        bands = self.run.settings.bands
        validation_top = self._find_validation_top(candidates)
        try:
            decoded_image = decode_image(self.reader.read_image(raster.source), bands=bands)
            raster.source.check_size((decoded_image.width, decoded_image.height))
            assert decoded_image.windows
            tile_size = self.settings.tile or DEFAULT_TILE_SIZE
            for tiles in batched(cut_raster(decoded_image.windows, candidates, tile_size), _READER_COUNT, strict=False):
                images = [self._make_tile_image(raster, tile, validation_top) for tile in tiles]
                pixels_by_id = {image.export_id: tile.pixels for image, tile in zip(images, tiles, strict=True)}
                tile_candidates = pa.concat_tables(
                    set_column(tile.candidates, "image_id", pa.array(np.full(len(tile.candidates), image.export_id)))
                    for image, tile in zip(images, tiles, strict=True)
                )
                batch = self._select_detections(images, tile_candidates)
                copies = [pool.submit(make_tile_copy, pixels_by_id[image.export_id], bands) for image in batch.images]
                for image, copy in zip(batch.images, copies, strict=True):
                    image.copy = copy.result()
                yield batch
        except ImageError as error:
            raise ImageError(f"{raster.source.file}: {error}") from error

    def _find_validation_top(self, candidates: pa.Table) -> float:
        """Return the y from which a raster's tiles are for validation, if the run has no other image for that."""
        accepted = candidates.filter(candidates["accepted"])
        if not self._split or not self._split.unassigned_fraction or not len(accepted):
            return np.inf
        return float(np.quantile(accepted["y0"].to_numpy(), 1 - self._split.unassigned_fraction))

    def _make_tile_image(self, raster: ExportedImage, tile: RasterTile, validation_top: float) -> ExportedImage:
        left, top, right, bottom = tile.box
        return replace(
            raster,
            source=replace(raster.source, size=(right - left, bottom - top)),
            export_id=next(self._tile_ids),
            name=f"{posixpath.splitext(raster.path)[0]}_x{left}_y{top}.png",
            subset=VALIDATION if top and (top + bottom) / 2 >= validation_top else raster.subset,
        )

    def _complete_batch(self, batch: ExportBatch) -> ExportBatch:
        if self.settings.polygons:
            masks = iter(batch.detections["mask"].to_pylist())
            for image in batch.images:
                image.polygons = [self._trace_mask(next(masks), box) for box in image.detections.boxes.tolist()]
        for image in batch.images:
            self._assign_name(image)
            self._count_image(image, 1)
        return batch

    def _trace_mask(self, mask: dict[str, Any] | None, box: list[float]) -> list[Polygon]:
        polygons = trace_polygons(mask) if mask else []
        self.summary.boxed_polygon_count += not polygons
        return polygons or [make_box_polygon(box)]

    def _assign_name(self, image: ExportedImage) -> None:
        if self._names:
            suffix = posixpath.splitext(image.name)[1]
            suffix = image.copy.choose_suffix(suffix) if image.copy else suffix
            image.name = self._names.allocate_name(image.name, image.source.image_id, suffix)

    def _count_image(self, image: ExportedImage, increment: int) -> None:
        summary = self.summary
        summary.image_count += increment
        summary.detection_count += increment * len(image.detections)
        summary.human_image_count += increment * image.is_human
        summary.converted_count += increment * bool(image.copy and image.copy.is_converted)
        if self.has_split:
            summary.subset_counts[image.subset] += increment

    def _count_skipped(self, reason: str, image_count: int) -> None:
        if image_count:
            self.summary.skipped_counts[reason] += image_count
