"""The options of an export."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, FiniteFloat

from devit_model.errors import UserError
from jobs.output.run import RunRecord
from prototypes.annotations.structures import get_class_key
from prototypes.settings import MIN_TILE_SIZE
from prototypes.storage.schema import Record

FormatName = Literal["coco", "yolo", "voc", "label-studio", "cvat", "csv", "geojson", "geoparquet"]
_MAP_FORMATS = ("geojson", "geoparquet")
_POLYGON_FORMATS = ("yolo", "coco", *_MAP_FORMATS)
_DEFAULT_VALIDATION_FRACTIONS = {"yolo": 0.2, "voc": 0.2}
_DEFAULT_UNCERTAINTY_MARGIN = 0.25
_MAX_TILE_SIZE = 4096
_MAX_LISTED_CLASSES = 20

_Names = Annotated[list[str] | None, BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]


def _parse_validation(value: Any) -> float | str | None:
    if value is None or value == "human":
        return value
    with suppress(TypeError, ValueError):
        if 0 <= float(value) < 1:
            return float(value)
    raise ValueError("expected a fraction that is at least 0 and less than 1, or 'human'")


class ExportSettings(Record):
    """The keywords of `export`."""

    format: Annotated[FormatName, BeforeValidator(lambda name: str(name).lower().replace("_", "-"))] = "coco"
    min_score: FiniteFloat | None = None  # Replaces the run's thresholds.
    classes: _Names = None
    copy_images: bool = False
    link_images: bool = False
    keep_metadata: bool = False  # Keep location data in the copies.
    # The directory to which the collection has moved, if it has.
    images: Annotated[str | None, BeforeValidator(lambda path: path and os.fspath(path))] = None
    # The fraction of images for validation, or "human" for the corrected images. None: the format's default.
    validation: Annotated[float | Literal["human"] | None, BeforeValidator(_parse_validation)] = None
    group_by: _Names = None  # As for `parse_group_keys`.
    skip_uncertain: bool = False
    uncertainty_margin: float | None = Field(None, gt=0, le=1)  # As a fraction of a class's threshold.
    skip_empty: bool = False
    polygons: bool = False
    tile: int | None = Field(None, ge=MIN_TILE_SIZE, le=_MAX_TILE_SIZE)  # The side of a large raster's tiles.
    crs: Annotated[str | None, BeforeValidator(lambda crs: crs and str(crs))] = None

    @property
    def with_images(self) -> bool:
        """Whether the export contains copies of the images, or links to them."""
        return self.copy_images or self.link_images

    @property
    def min_uncertain_ratio(self) -> float:
        """The fraction of its threshold from which a rejected candidate makes an image uncertain."""
        return 1 - (self.uncertainty_margin or _DEFAULT_UNCERTAINTY_MARGIN)

    @property
    def validation_fraction(self) -> float | Literal["human"]:
        """The target fraction of images in the validation subset, or "human". With 0, there is no split."""
        return _DEFAULT_VALIDATION_FRACTIONS.get(self.format, 0) if self.validation is None else self.validation

    def check_combination(self, run: RunRecord) -> None:
        """Raise `UserError` if two options conflict, if one would have no effect, or if `run` lacks what one needs."""
        if self.link_images and self.copy_images:
            raise UserError("--link-images cannot go with --copy-images")
        if self.link_images and self.format == "cvat":
            raise UserError("--link-images cannot go with a zip; use --copy-images")
        if self.keep_metadata and not self.with_images:
            raise UserError("--keep-metadata has no effect without --copy-images or --link-images")
        if self.images and not self.with_images and self.format in ("coco", "cvat", "csv"):
            raise UserError(f"--images has no effect on a {self.format} export without images; add --copy-images")
        if self.validation and self.format == "cvat" and not self.copy_images:
            raise UserError("--validation needs --copy-images for cvat: annotations for one task have no subsets")
        if self.group_by and not self.validation_fraction:
            raise UserError("--group-by has no effect without a split; add --validation")
        if self.uncertainty_margin and not self.skip_uncertain:
            raise UserError("--uncertainty-margin has no effect without --skip-uncertain")
        if self.polygons and self.format not in _POLYGON_FORMATS:
            raise UserError(f"--polygons is for {', '.join(_POLYGON_FORMATS)}, not for {self.format}")
        if self.polygons and not run.settings.masks:
            raise UserError("--polygons needs masks, and the run has none; label with --masks into a new --out")
        if self.tile and not self.with_images:
            raise UserError("--tile has no effect without --copy-images or --link-images")
        if self.with_images and self.format in _MAP_FORMATS:
            raise UserError(f"a {self.format} export holds no images; remove --copy-images and --link-images")
        if self.crs and self.format != "geoparquet":
            raise UserError("--crs is for geoparquet only; GeoJSON is always in WGS 84")


def select_classes(run: RunRecord, names: Sequence[str] | None) -> list[str]:
    """Resolve the class names that a user gave.

    Args:
        run: The run.
        names: In any letter case. None selects all classes.

    Returns:
        The run's names of these classes, in the run's order.

    Raises:
        UserError: `names` is empty, or the run lacks one of them.
    """
    all_names = list(run.thresholds)
    if names is None:
        return all_names
    if not names:
        raise UserError("classes is empty; pass None for all classes")
    known_keys = set(map(get_class_key, all_names))
    for name in names:
        if get_class_key(name) not in known_keys:
            ellipsis = ", ..." if len(all_names) > _MAX_LISTED_CLASSES else ""
            listed_names = ", ".join(all_names[:_MAX_LISTED_CLASSES])
            raise UserError(f"the run has no class {name!r}; it has {listed_names}{ellipsis}")
    selected_keys = set(map(get_class_key, names))
    return [name for name in all_names if get_class_key(name) in selected_keys]
