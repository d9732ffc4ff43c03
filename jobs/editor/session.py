"""The images of one review: their boxes come from the run's output, and their corrections go straight into it."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa
from pydantic import Field

from jobs.export.image_reader import ImageReader
from jobs.output.correction_files import get_revisions
from jobs.output.corrections import Correction, CorrectionConflictError, read_shard_corrections, save_corrections
from jobs.output.directory import OutputDirectory
from jobs.serve.annotation import ImageAnnotation, LabeledBox, select_suggestions
from jobs.serve.errors import ConflictError, NotFoundError, UnavailableError
from jobs.serve.rendering import ImageFile
from prototypes.annotations.structures import NEGATIVE, Instance
from prototypes.storage import StorageUnavailableError

_SUGGESTION_THRESHOLD_FACTOR = 0.75  # Candidates from this fraction of their class's threshold are suggested.

type _Row = dict[str, Any]


class ReviewAnnotation(ImageAnnotation):
    """The effective labels of an image."""

    reviewed: bool = Field(
        default=True, description="False: the boxes are the model's. Saving that removes a correction."
    )


class ReviewSession:
    """Reads and writes the labels of the selected images. It is thread-safe.

    Args:
        output: The run.
        rows: The selected rows, with the model's candidates.
        images_prefix: The directory to which the collection has moved, if it has.
        on_saved: Called with the index of a shard whose derived files have become stale.
    """

    def __init__(
        self, output: OutputDirectory, rows: pa.Table, images_prefix: str | None, on_saved: Callable[[int], None]
    ) -> None:
        self._on_saved = on_saved
        self.output = output
        self._reader = ImageReader(output, images_prefix)
        self._rows = rows
        self._image_rows = rows.drop_columns("candidates").to_pylist()
        self._indices = {row["image_id"]: index for index, row in enumerate(self._image_rows)}
        self._revisions = {row["image_id"]: row["correction_revision"] for row in self._image_rows}
        self._corrections: dict[int, Correction] = {}  # Those in effect at `_revisions`.
        self._lock = threading.RLock()

    def list_images(self) -> list[dict[str, Any]]:
        """Describe the images in review order, as of their latest read or write."""
        return [
            {
                "id": str(row["image_id"]),
                "name": row["path"],
                "width": row["width"],
                "height": row["height"],
                "revision": self._revisions[row["image_id"]],
                "reviewed": row["image_id"] in self._corrections,
            }
            for row in self._image_rows
        ]

    def locate_image(self, image_id: int) -> ImageFile:
        """Locate the image `image_id`. Reading it verifies that it is the one that was labeled."""
        source = self._reader.locate_image(self._get_row(image_id))
        return ImageFile(image_id, source.size, partial(self._reader.read_image, source))

    def list_suggestions(self, image_id: int) -> list[LabeledBox]:
        """List the candidates of the image `image_id` that missed their threshold narrowly."""
        run = self.output.run
        thresholds = {name: _SUGGESTION_THRESHOLD_FACTOR * threshold for name, threshold in run.thresholds.items()}
        candidates = [candidate for candidate in self._list_candidates(image_id) if not candidate["accepted"]]
        return select_suggestions(candidates, thresholds, run.settings.multi_label)

    def read_annotation(self, image_id: int) -> ReviewAnnotation:
        """Read the correction of the image `image_id`, which any process may have written, or else its detections."""
        row = self._get_row(image_id)
        with _convert_output_errors():
            revision = get_revisions(self.output.read_corrections(row["shard"])).get(image_id, 0)
            if revision != self._revisions[image_id]:
                self._load_correction(row)
        if correction := self._corrections.get(image_id):
            return _convert_correction(correction)
        boxes = [
            LabeledBox(id=f"d{index}", label=candidate["label"], box=candidate["box"], score=candidate["score"])
            for index, candidate in enumerate(self._list_candidates(image_id))
            if candidate["accepted"]
        ]
        return ReviewAnnotation(revision=revision, boxes=boxes, reviewed=False)

    def save_annotation(self, image_id: int, annotation: ReviewAnnotation) -> ReviewAnnotation:
        """Store an image's correction in the output.

        Args:
            image_id: The image.
            annotation: Its boxes, and the revision that was edited. A box keeps its mask if it has not moved.

        Returns:
            `annotation` with its new revision.

        Raises:
            ConflictError: The image has another revision, or other content.
            UserError: A box is invalid.
        """
        row = self._get_row(image_id)
        with self._lock, _convert_output_errors():
            masks = dict(self._list_masks(image_id))
            instances = [
                Instance(box.id, box.label, box.box, masks.get(_round_box(box.box)))
                for box in annotation.boxes
                if box.label != NEGATIVE
            ]
            correction = Correction(
                image_id,
                row["sha256"],
                instances if annotation.reviewed else None,
                [box.box for box in annotation.boxes if box.label == NEGATIVE],
                annotation.complete,
                annotation.revision,
                replaces_rejected_boxes=True,
            )
            revision = save_corrections(self.output, row["shard"], [correction], defer_derived_files=True)[image_id]
            self._on_saved(row["shard"])
            self._load_correction(row)
        return annotation.model_copy(update={"revision": revision})

    def _get_row(self, image_id: int) -> _Row:
        if image_id not in self._indices:
            raise NotFoundError(f"image {image_id} is not in this review")
        return self._image_rows[self._indices[image_id]]

    def _list_candidates(self, image_id: int) -> list[dict[str, Any]]:
        self._get_row(image_id)
        return self._rows["candidates"][self._indices[image_id]].as_py()

    def _list_masks(self, image_id: int) -> Iterator[tuple[tuple[int, ...], Any]]:
        """Yield each known mask with its rounded box, those of a correction last."""
        for candidate in self._list_candidates(image_id):
            yield _round_box(candidate["box"]), candidate.get("mask")
        if correction := self._corrections.get(image_id):
            for instance in correction.instances or ():
                yield _round_box(instance.box), instance.segmentation

    def _load_correction(self, row: Mapping[str, Any]) -> None:
        image_id = row["image_id"]
        with self._lock:
            self.output = self.output.reload()  # The correction may have added a class.
            revision = get_revisions(self.output.read_corrections(row["shard"])).get(image_id, 0)
            corrections = (correction for _, correction in read_shard_corrections(self.output, row["shard"]))
            if correction := next((other for other in corrections if other.image_id == image_id), None):
                self._corrections[image_id] = correction
            else:
                self._corrections.pop(image_id, None)
            self._revisions[image_id] = revision


def _round_box(box: Iterable[float]) -> tuple[int, ...]:
    return tuple(map(round, box))


def _convert_correction(correction: Correction) -> ReviewAnnotation:
    """Crowd regions are not shown; `save_corrections` keeps them."""
    instances: Sequence[Instance] = correction.instances or ()
    entries = [(instance.label, instance.box) for instance in instances if not instance.crowd]
    entries += [(NEGATIVE, box) for box in correction.rejected_boxes]
    boxes = [LabeledBox(id=f"c{index}", label=label, box=box) for index, (label, box) in enumerate(entries)]
    return ReviewAnnotation(revision=correction.revision or 0, boxes=boxes, complete=correction.complete)


@contextmanager
def _convert_output_errors() -> Iterator[None]:
    try:
        yield
    except CorrectionConflictError as error:
        raise ConflictError(str(error)) from error
    except StorageUnavailableError as error:  # The page retries, and keeps the edit meanwhile.
        raise UnavailableError(str(error)) from error
