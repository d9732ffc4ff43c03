"""The format-independent content of annotation files."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from prototypes.images.geometry import Box, Segmentation
from prototypes.storage import StoragePath

FRACTIONS = (1, 1)  # The stated size of an image whose coordinates are normalized to [0, 1].
NEGATIVE = "_negative"  # The class name of a box that is none of the classes.
COMPLETE = "_complete"  # The name of a box or tag which says that every object in its image is annotated.
_ZERO_WIDTH_CHARACTERS = re.compile("[\u200b\ufeff]")


def normalize_class_name(name: str) -> str:
    """Normalize the whitespace and the Unicode form of a class `name`."""
    words = _ZERO_WIDTH_CHARACTERS.sub("", name).replace("\0", " ").split()
    return unicodedata.normalize("NFC", " ".join(words))


def get_class_key(name: str) -> str:
    """Return a key that is equal for each spelling of `name` that differs only in case or whitespace."""
    return normalize_class_name(name).casefold()


@dataclass(frozen=True)
class Instance:
    """One annotated object or region."""

    id: str  # Identifies it in messages.
    label: str
    box: Box
    segmentation: Segmentation | None = None
    crowd: bool = False

    def scale(self, scale_x: float, scale_y: float) -> Instance:
        """Multiply the coordinates by `scale_x` and `scale_y`. An RLE has its own size, and is unchanged."""
        x0, y0, x1, y1 = self.box
        scales = scale_x, scale_y
        segmentation = self.segmentation
        if isinstance(segmentation, list):
            segmentation = [
                [value * scales[index % 2] for index, value in enumerate(polygon)] for polygon in segmentation
            ]
        return replace(self, box=(x0 * scale_x, y0 * scale_y, x1 * scale_x, y1 * scale_y), segmentation=segmentation)


@dataclass(frozen=True)
class AnnotatedImage:
    """The annotations of one image."""

    name: str  # As the file gives it, with forward slashes. It may lack its suffix.
    size: tuple[int, int] | None  # The width and height to which the boxes refer, if the file states them.
    instances: list[Instance] = field(default_factory=list)
    # LVIS only: the classes known to be absent, and those of which only some instances are annotated.
    absent: frozenset[str] | None = None
    incomplete: frozenset[str] = frozenset()
    negatives: list[Instance] = field(default_factory=list)  # Boxes that are none of the classes.
    complete: bool = False  # Every object in the image is annotated.
    confirmed: bool = False  # The tool recorded that a person submitted it.
    source: StoragePath | None = None  # The annotation file.
    directory: StoragePath | None = None  # The directory or archive in which that file was found.
    file: StoragePath | None = None  # The image file, if the format determines it.
    boxes_are_upright: bool = False  # The tool is known to apply the EXIF orientation before boxes are drawn.
    supersedes_others: bool = False  # A stored correction, which replaces other sources' annotations of its `file`.

    @property
    def objects(self) -> list[Instance]:
        """The instances that are not crowd regions."""
        return [instance for instance in self.instances if not instance.crowd]

    def scale_to_size(self, width: int, height: int) -> AnnotatedImage:
        """Scale the annotations to an image of `width` and `height`, without validating the stated size."""
        if self.size is None or self.size == (width, height):
            return replace(self, size=(width, height))
        scale_x = width / self.size[0]
        scale_y = height / self.size[1]
        return replace(
            self,
            size=(width, height),
            instances=[instance.scale(scale_x, scale_y) for instance in self.instances],
            negatives=[negative.scale(scale_x, scale_y) for negative in self.negatives],
        )


@dataclass(frozen=True)
class Annotations:
    """The annotations of one or more files."""

    source: StoragePath  # The first source, if there are several.
    classes: list[str]
    images: list[AnnotatedImage]
    frequencies: dict[str, str] = field(default_factory=dict)  # LVIS only: "r", "c" or "f" for each class.
    notes: list[str] = field(default_factory=list)  # Messages on what the reader skipped or changed.
    image_directory: StoragePath | None = None  # The directory of the images that the sources do not contain.

    def count_objects(self) -> dict[str, int]:
        """Count the objects of each class that has any, in the order of `classes`."""
        counts = Counter(instance.label for image in self.images for instance in image.objects)
        return {name: counts[name] for name in self.classes if counts[name]}


def concatenate_annotations(
    source: StoragePath, parts: list[Annotations], notes: list[str] | None = None
) -> Annotations:
    """Concatenate `parts` into the annotations of `source`, with `notes` before their own."""
    return Annotations(
        source,
        list(dict.fromkeys(name for part in parts for name in part.classes)),
        [image for part in parts for image in part.images],
        {name: frequency for part in parts for name, frequency in part.frequencies.items()},
        [*(notes or []), *(note for part in parts for note in part.notes)],
    )


def stack_boxes(instances: Iterable[Instance]) -> NDArray[np.float64]:
    """Return the boxes of `instances`, shape [instance_count, 4]."""
    return np.array([instance.box for instance in instances], np.float64).reshape(-1, 4)
