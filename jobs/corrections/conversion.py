"""Convert the annotations of a shard's images to corrections, comparing them with the model's detections."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy.spatial import KDTree

from devit_model.errors import UserError
from jobs.corrections.matching import ImageRow
from jobs.output.corrections import Correction
from jobs.output.directory import OutputDirectory
from jobs.output.tables import BOX_COLUMNS, make_detections_table
from prototypes.annotations.checks import scale_to_image
from prototypes.annotations.structures import AnnotatedImage, stack_boxes

_PIXEL_TOLERANCE = 2.01  # Export and import may each round to whole pixels, or use 1-based indices.
_GROUP_DISTANCE = 10  # Exceeds the tolerance, so that boxes of different images or classes never match.
_IMPORT_KEY_LENGTH = 16
_NO_MATCH = -1


@dataclass(frozen=True)
class ConvertedImage:
    """The correction of an image, and the number of accepted model detections that it replaces."""

    correction: Correction
    detection_count: int


def convert_annotations(
    output: OutputDirectory, shard_index: int, matches: Sequence[tuple[ImageRow, list[AnnotatedImage]]]
) -> list[ConvertedImage]:
    """Make the corrections of one shard.

    An image is omitted if it has no boxes, or exactly the model's, unless a person is known to have checked it. A box
    that equals a detection inherits its mask, since most tools export boxes only.

    Args:
        output: The output directory.
        shard_index: The shard.
        matches: Its annotated rows, each with all annotations of that image.

    Returns:
        The corrections.

    Raises:
        UserError: The stated size of an image contradicts its row, or two annotations of one image disagree.
    """
    images = [
        _merge_annotations([scale_to_image(image, row["width"], row["height"]) for image in annotated_images])
        for row, annotated_images in matches
    ]
    image_ids = np.array([row["image_id"] for row, _ in matches])
    rows = output.read_shard(shard_index, ["image_id", "uri", "path", "candidates"], model_only=True)
    detections = make_detections_table(rows.filter(np.isin(rows["image_id"].to_numpy(), image_ids)))
    detected_ids = np.sort(detections["image_id"].to_numpy())
    detection_counts = detected_ids.searchsorted(image_ids, "right") - detected_ids.searchsorted(image_ids)
    offsets = np.cumsum([len(image.instances) for image in images])
    match_indices = np.split(_match_detections(output, images, image_ids, detections), offsets[:-1])

    converted = []
    for (row, _), image, indices, detection_count in zip(
        matches, images, match_indices, detection_counts.tolist(), strict=True
    ):
        is_unchanged = len(indices) == detection_count and _NO_MATCH not in indices and not image.negatives
        if (is_unchanged or not image.instances) and not (image.confirmed or image.complete):
            continue
        instances = image.instances
        if "mask" in detections.column_names:
            instances = [
                instance
                if instance.segmentation or index == _NO_MATCH
                else replace(instance, segmentation=detections["mask"][index].as_py())
                for instance, index in zip(instances, indices.tolist(), strict=True)
            ]
        rejected_boxes = [negative.box for negative in image.negatives]
        correction = Correction(
            row["image_id"], row["sha256"], instances, rejected_boxes, image.complete, import_key=_hash_content(image)
        )
        converted.append(ConvertedImage(correction, detection_count))
    return converted


def _merge_annotations(images: Sequence[AnnotatedImage]) -> AnnotatedImage:
    """Merge annotations of one image that are equal, or that have no class in common."""
    merged, *others = images if len(images) == 1 else {_hash_content(image): image for image in images}.values()
    for image in others:
        if not {instance.label for instance in image.instances}.isdisjoint(item.label for item in merged.instances):
            raise UserError(
                f"{image.source}: annotates {image.name} differently from {merged.source}; pass only the one that is "
                "right"
            )
        merged = replace(
            merged,
            instances=[*merged.instances, *image.instances],
            negatives=[*merged.negatives, *image.negatives],
            complete=merged.complete or image.complete,
            confirmed=merged.confirmed or image.confirmed,
        )
    return merged


def _match_detections(
    output: OutputDirectory, images: Sequence[AnnotatedImage], image_ids: NDArray[np.int64], detections: pa.Table
) -> NDArray[np.int64]:
    """For each instance of `images`, find a row of `detections` with its image, class and box, or `_NO_MATCH`."""
    run = output.run
    instances = [instance for image in images for instance in image.instances]
    names = list({instance.label for instance in instances})
    class_indices: dict[str | None, int] = {record.name: index for index, record in enumerate(run.classes)}
    output_names = run.map_labels(map(run.resolve_label, names))
    index_by_name = {name: class_indices.get(target, -1) for name, target in zip(names, output_names, strict=True)}
    instance_points = np.column_stack(  # [instances, 6]
        [
            np.repeat(image_ids, [len(image.instances) for image in images]) * _GROUP_DISTANCE,
            np.array([index_by_name[instance.label] for instance in instances]) * _GROUP_DISTANCE,
            stack_boxes(instances),
        ]
    )
    detection_points = np.column_stack(
        [
            detections["image_id"].to_numpy() * _GROUP_DISTANCE,
            pc.index_in(detections["label"], pa.array(list(run.thresholds))).to_numpy() * _GROUP_DISTANCE,
            *(detections[name].to_numpy() for name in BOX_COLUMNS),
        ]
    )
    tree = KDTree(detection_points, balanced_tree=False)
    distances, indices = tree.query(instance_points, p=np.inf, distance_upper_bound=_PIXEL_TOLERANCE)
    return np.where(np.isfinite(distances), indices, _NO_MATCH)


def _hash_content(image: AnnotatedImage) -> str:
    """Hash what a person annotated on `image`, independent of its file and its name."""
    instances = [*image.instances, *image.negatives]
    details = [(instance.label, instance.segmentation, instance.crowd) for instance in instances]
    digest = hashlib.sha256(stack_boxes(instances).tobytes() + repr((details, image.complete)).encode())
    return digest.hexdigest()[:_IMPORT_KEY_LENGTH]
