"""Serialize detections as a COCO document."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pycocotools import mask as coco_mask
from pydantic_core import to_json

from jobs.output.run import RunRecord
from jobs.output.tables import BOX_COLUMNS

# More than any image has detections, and few enough that JavaScript reads the ids of 900 million images exactly.
ANNOTATION_IDS_PER_IMAGE = 10**7
_DECIMAL_COUNT = 3
_IMAGE_FIELDS = {"image_id": "id", "path": "file_name", "width": "width", "height": "height"}  # By column.


def make_shard_document(
    run: RunRecord, images: pa.Table, detections: pa.Table, first_id: int | None = None
) -> dict[str, Any]:
    """Build the COCO document of one shard.

    Args:
        run: Provides the categories.
        images: The shard's `images/` table.
        detections: Its accepted detections, in which each image's rows are adjacent.
        first_id: The id of the first annotation. If None, each image has its own id range, so that shards can be
            written independently.

    Returns:
        The document, ready for `json.dumps`.
    """
    header = make_coco_header(run)
    category_ids = {category["name"]: category["id"] for category in header["categories"]}
    ok_rows = images.select(list(_IMAGE_FIELDS)).filter(pc.equal(images["status"], "ok"))
    return {
        **header,
        "images": ok_rows.rename_columns(_IMAGE_FIELDS).to_pylist(),
        "annotations": _make_annotations(detections, category_ids, first_id),
    }


def serialize_coco_shard(run: RunRecord, images: pa.Table, detections: pa.Table) -> bytes:
    """Serialize the `make_shard_document` of `run`, `images` and `detections` as JSON in ASCII."""
    return to_json(make_shard_document(run, images, detections), ensure_ascii=True)  # Faster than `json.dumps`.


def make_coco_header(run: RunRecord) -> dict[str, Any]:
    """Build all fields of a COCO document of `run` except `images` and `annotations`."""
    return {
        "info": {"description": "Model-labelled by devit", "version": str(run.format_version)},
        "licenses": [],
        "categories": [
            {"id": category_id, "name": record.name, "supercategory": ""}
            for category_id, record in enumerate(run.classes, 1)
        ],
    }


def _make_annotations(
    detections: pa.Table, category_ids: Mapping[str, int], first_id: int | None
) -> list[dict[str, Any]]:
    """Convert a table of detections, in which each image's rows are adjacent, to COCO annotations."""
    image_ids = detections["image_id"].to_numpy()
    row_indices = np.arange(len(detections))
    if first_id:
        annotation_ids = first_id + row_indices
    else:
        _, first_row_indices, image_indices = np.unique(image_ids, return_index=True, return_inverse=True)
        indices_in_image = row_indices - first_row_indices[image_indices]
        annotation_ids = (image_ids - 1) * ANNOTATION_IDS_PER_IMAGE + indices_in_image + 1
    boxes = np.stack([detections[name].to_numpy() for name in BOX_COLUMNS], 1)  # [detections, 4]
    boxes = boxes.astype(float).round(_DECIMAL_COUNT)
    boxes[:, 2:] = (boxes[:, 2:] - boxes[:, :2]).round(_DECIMAL_COUNT)  # From corners to (x, y, width, height).
    box_areas = boxes[:, 2:].prod(1).round(_DECIMAL_COUNT)
    masks = detections["mask"].to_pylist() if "mask" in detections.column_names else [None] * len(detections)
    sources = detections["source"].to_pylist() if "source" in detections.column_names else ["model"] * len(detections)
    rows = zip(
        annotation_ids.tolist(),
        image_ids.tolist(),
        boxes.tolist(),
        box_areas.tolist(),
        detections["score"].to_numpy().tolist(),
        detections["label"].to_pylist(),
        masks,
        sources,
        strict=True,
    )
    return [
        {
            "id": annotation_id,
            "image_id": image_id,
            "category_id": category_ids[label],
            "bbox": box,
            "area": int(coco_mask.area(mask)) if mask else box_area,
            "iscrowd": 0,
            "segmentation": mask or [],
            "score": score,
            "source": source,
        }
        for annotation_id, image_id, box, box_area, score, label, mask, source in rows
    ]
