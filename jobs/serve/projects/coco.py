"""A project's examples as COCO, for a build and for download."""

import json
import posixpath
import zipfile
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

from jobs.export.copies import UNIVERSAL_FORMATS, make_copy
from jobs.export.image_reader import SourceImage
from jobs.export.names import NameAllocator
from jobs.serve.projects.records import BoxWarning, Project, ProjectImage
from prototypes.annotations.structures import COMPLETE
from prototypes.bank.schema import LabelIssue
from prototypes.images.bands import Bands
from prototypes.storage import StoragePath

ANNOTATIONS_NAME = "annotations.json"


def serialize_examples(project: Project, file_names: Mapping[str, str]) -> bytes:
    """Convert a project to a COCO file. Negatives and completeness use the reserved class names.

    Args:
        project: The project.
        file_names: The `file_name` of each image, by id.

    Returns:
        The JSON. The project's boxes have consecutive ids from 1.
    """
    entries = [
        (image_number, box.label, box.box)
        for image_number, image in enumerate(project.images, 1)
        for box in image.annotation.boxes
    ]
    entries += [
        (image_number, COMPLETE, (0, 0, image.width, image.height))
        for image_number, image in enumerate(project.images, 1)
        if image.annotation.complete
    ]
    names = dict.fromkeys([*project.classes, *(label for _, label, _ in entries)])
    category_ids = {name: category_id for category_id, name in enumerate(names, 1)}
    document = {
        "images": [
            {"id": image_number, "file_name": file_names[image.id], "width": image.width, "height": image.height}
            for image_number, image in enumerate(project.images, 1)
        ],
        "categories": [{"id": category_id, "name": name} for name, category_id in category_ids.items()],
        "annotations": [
            {"id": annotation_id, "image_id": image_number, "category_id": category_ids[label], **_describe_box(box)}
            for annotation_id, (image_number, label, box) in enumerate(entries, 1)
        ],
    }
    return json.dumps(document).encode()


def locate_issues(project: Project, issues: Sequence[LabelIssue]) -> list[BoxWarning]:
    """Find the box of each of `issues`, which come from a build on `serialize_examples` of `project`."""
    boxes = [(image.id, box.id) for image in project.images for box in image.annotation.boxes]
    boxes_by_id = {str(annotation_id): ids for annotation_id, ids in enumerate(boxes, 1)}
    return [
        BoxWarning(image_id=ids[0], box_id=ids[1], message=issue.reason)
        for issue in issues
        if (ids := boxes_by_id.get(issue.box))
    ]


def write_archive(
    project: Project, read_image: Callable[[ProjectImage], bytes], bands: Bands | None, file: IO[bytes]
) -> None:
    """Write a zip file that `devit bank build` and annotation tools read.

    Args:
        project: The project.
        read_image: Reads an image's file. As in an export, the copy is an upright JPEG or PNG without location data.
        bands: The service's band selection.
        file: Receives the zip file.
    """
    names = NameAllocator(is_flat=True)
    file_names = {}
    with zipfile.ZipFile(file, "w") as archive:
        for image_number, image in enumerate(project.images, 1):
            source = SourceImage(image_number, StoragePath(image.name), None, None, (image.width, image.height))
            copy = make_copy(
                read_image(image), source, formats=UNIVERSAL_FORMATS, bands=bands, keep_metadata=False, is_link=False
            )
            suffix = copy.choose_suffix(posixpath.splitext(image.name)[1])
            file_names[image.id] = names.allocate_name(image.name, image_number, suffix)
            archive.writestr(f"images/{file_names[image.id]}", copy.data)
        archive.writestr(ANNOTATIONS_NAME, serialize_examples(project, file_names))


def _describe_box(box: Sequence[float]) -> dict[str, Any]:
    x0, y0, x1, y1 = box
    return {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0), "iscrowd": 0}
