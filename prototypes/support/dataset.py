"""The support set as a map-style dataset: annotations joined to their images, with validated boxes."""

import copy
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from devit_model.errors import UserError
from prototypes.annotations.checks import merge_duplicate_images, validate_image
from prototypes.annotations.image_locator import ImageLocator
from prototypes.annotations.structures import AnnotatedImage, Annotations, Instance, get_class_key
from prototypes.images import rle
from prototypes.images.bands import Bands, format_bands
from prototypes.images.decoding import DecodedImage, read_image
from prototypes.storage import StoragePath

_MAX_NOTES_IN_ERROR = 3


@dataclass(frozen=True)
class SupportImage:
    """A decoded image and its annotations. Boxes are (x0, y0, x1, y1) in the coordinates of `image.pixels`."""

    image: DecodedImage
    boxes: NDArray[np.float32]  # [object_count, 4]
    labels: NDArray[np.int64]  # [object_count]: indices into `SupportSet.classes`
    segmentations: list[rle.Rle | None]  # One per object.
    negatives: NDArray[np.float32]  # [negative_count, 4]: boxes that contain none of the classes
    crowds: NDArray[np.float32]  # [crowd_count, 4]: regions to ignore
    complete: bool  # Whether every object in the image is annotated.
    name: str
    box_ids: list[str]  # The identifier of each object in its annotation file, for messages.

    def get_mask(self, index: int) -> NDArray[np.bool_] | None:
        """Decode the mask of object `index` to [height, width], or return None if it is absent or empty."""
        segmentation = self.segmentations[index]
        if segmentation is None:
            return None
        height, width = self.image.pixels.shape[:2]
        mask = rle.decode_mask(rle.resize_rle(segmentation, width, height))
        return mask if mask.any() else None

    def get_mask_tensors(self) -> list[Tensor | None]:
        """Return the result of `get_mask` for every object, as tensors."""
        masks = map(self.get_mask, range(len(self.labels)))
        return [None if mask is None else torch.as_tensor(mask) for mask in masks]


class SupportSet:
    """The annotated images, decoded on access: first those with objects, then those with only negatives.

    An image that occurs in several annotation sources is listed once, with all their boxes.

    Args:
        annotations: The annotated images.
        min_decode_size: The minimum side, in pixels, to which a JPEG may be reduced. None decodes the full size.
        objects_only: Whether to omit images without objects.
        bands: The bands to decode as red, green and blue.
        strict_bands: Whether to refuse an image that devit rendered from selected bands, if `bands` is None.
        base_classes: The classes of a bank that is extended. They take the first labels, and need no objects.

    Attributes:
        source: The location of the annotations, for messages.
        locations: The file of each image.
        images: The annotations of each image.
        instance_counts: The number of objects of each class, by class name.
        classes: The class names, in the order of the label indices.

    Raises:
        UserError: If `annotations` contains no object (or, with `base_classes`, no negative either), or
            an image file is not found.
    """

    def __init__(
        self,
        annotations: Annotations,
        min_decode_size: int | None = None,
        *,
        objects_only: bool = False,
        bands: Bands | None = None,
        strict_bands: bool = False,
        base_classes: Sequence[str] = (),
    ) -> None:
        self.source = annotations.source
        has_negatives = any(image.negatives or image.complete for image in annotations.images)
        if not annotations.count_objects() and not (base_classes and has_negatives):
            reasons = "".join(f". {note}" for note in annotations.notes[:_MAX_NOTES_IN_ERROR])
            raise UserError(f"{self.source}: holds no boxes; annotate at least one example of each class{reasons}")
        selected_images = [image for image in annotations.images if image.objects]
        if not objects_only:
            selected_images += [
                image for image in annotations.images if not image.objects and (image.negatives or image.complete)
            ]
        locator = ImageLocator(annotations)
        images_by_location: dict[StoragePath, list[AnnotatedImage]] = defaultdict(list)
        superseded_urls = {locator.find(image).url for image in annotations.images if image.supersedes_others}
        for image in selected_images:
            location = locator.find(image)
            if image.supersedes_others or location.url not in superseded_urls:
                images_by_location[location].append(image)

        self.locations = list(images_by_location)
        self.images = [merge_duplicate_images(images, location) for location, images in images_by_location.items()]
        base_names = {get_class_key(name): name for name in base_classes}
        self.instance_counts = dict.fromkeys(base_classes, 0)
        for name, count in replace(annotations, images=self.images).count_objects().items():
            self.instance_counts[base_names.get(get_class_key(name), name)] = count
        self.classes = list(self.instance_counts)
        self._class_indices = {get_class_key(name): index for index, name in enumerate(self.classes)}
        self._min_decode_size = min_decode_size
        self._bands = bands
        self._strict_bands = strict_bands

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> SupportImage:
        """Decode image `index`, and validate its annotations against its size."""
        image = self._read_image(self.locations[index])
        annotated_image = validate_image(self.images[index], image)
        decoded_height, decoded_width = image.pixels.shape[:2]
        scale = np.array([decoded_width / image.width, decoded_height / image.height] * 2, dtype=np.float32)
        objects = annotated_image.objects
        return SupportImage(
            image=image,
            boxes=_stack_boxes(objects) * scale,
            labels=np.array(
                [self._class_indices[get_class_key(instance.label)] for instance in objects], dtype=np.int64
            ),
            segmentations=[
                rle.to_rle(instance.segmentation, image.width, image.height) if instance.segmentation else None
                for instance in objects
            ],
            negatives=_stack_boxes(annotated_image.negatives) * scale,
            crowds=_stack_boxes([instance for instance in annotated_image.instances if instance.crowd]) * scale,
            complete=annotated_image.complete,
            name=annotated_image.name,
            box_ids=[instance.id for instance in objects],
        )

    def at_full_size(self) -> SupportSet:
        """Return a copy that decodes its images without reducing them."""
        support_set = copy.copy(self)
        support_set._min_decode_size = None
        return support_set

    def select_covering_images(self, shots: float) -> list[int]:
        """Return the indices of the first images that together contain `shots` objects of each class, if possible."""
        object_counts: Counter[str] = Counter()
        indices = []
        for index, image in enumerate(self.images):
            if any(object_counts[instance.label] < shots for instance in image.objects):
                object_counts.update(instance.label for instance in image.objects)
                indices.append(index)
        return indices

    def _read_image(self, location: StoragePath) -> DecodedImage:
        image = read_image(location, self._min_decode_size, self._bands)
        if self._strict_bands and image.bands and not self._bands:
            rendered_bands = format_bands(image.bands)
            raise UserError(
                f"{location}: was rendered from bands {rendered_bands}; "
                f"give --bands {rendered_bands}, so that the bank selects the same bands"
            )
        return image


def _stack_boxes(instances: Sequence[Instance]) -> NDArray[np.float32]:
    return np.array([instance.box for instance in instances], dtype=np.float32).reshape(-1, 4)
