"""Write output directories directly, with no model and no Ray."""

import json
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks import stub_detector
from devit_model.config import ModelConfig
from jobs.output.directory import OutputDirectory
from jobs.output.run import RunRecord
from jobs.output.tables import make_images_schema, to_parquet
from prototypes.bank.schema import ClassRecord, ModelRecord
from prototypes.inference.settings import DetectorSettings
from prototypes.storage import StoragePath

# Class names that need escaping in HTML, CSV, paths, XML, YAML or format strings.
SPECIAL_CHARACTER_CLASSES = [
    "<script>alert(1)</script>",
    "=1+1",
    "../x",
    'say "a" & b',
    "no",
    "007",
    "猫: ñ, #1",
    "{0}",
]


def make_row(path, *candidates, size=(64, 48), **fields):
    """Make the `ok` row of the image `path`, from `candidates` given as (label, score, box[, mask])."""
    records = [dict(zip(("label", "score", "box", "mask"), candidate, strict=False)) for candidate in candidates]
    records.sort(key=lambda record: -record["score"])
    return {"path": path, "status": "ok", "width": size[0], "height": size[1], "candidates": records, **fields}


def make_error_row(path, error="the file is empty"):
    """Make the row of the image `path`, which failed with the message `error`."""
    return {"path": path, "status": "error", "error": error, "candidates": []}


def write_run(root, thresholds, rows, shard_size=2, masks=False):
    """Write a finished run.

    Args:
        root: Receives the output in `out`, and in `photos` an image for each `ok` row that has no `uri`.
        thresholds: The threshold of each class.
        rows: The rows of `images/`, without ids.
        shard_size: Rows per shard.
        masks: Whether the candidates have masks.

    Returns:
        The output directory.
    """
    run = RunRecord(
        bank="0123456789abcdef",
        classes=[ClassRecord(name=name, examples=10, threshold=value) for name, value in thresholds.items()],
        model=ModelRecord(name="devit-s", config=ModelConfig(), weights={}),
        settings=DetectorSettings(masks=masks),
    )
    output_directory = root / "out"
    output_directory.mkdir(parents=True)
    (output_directory / "run.json").write_text(run.model_dump_json())
    output = OutputDirectory.open(StoragePath.from_url(output_directory))
    complete_rows = []
    for image_id, row in enumerate(rows, 1):
        file = root / "photos" / row["path"]
        if "uri" not in row and row["status"] == "ok":
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (row["width"], row["height"]), (image_id * 37 % 256, 90, 160)).save(file)
        complete_rows.append({"image_id": image_id, "uri": str(file), **row})
    for shard_index, start in enumerate(range(0, len(rows), shard_size)):
        table = pa.Table.from_pylist(complete_rows[start : start + shard_size], make_images_schema(masks))
        output.get_file("images", shard_index).write(to_parquet(table))
    output.success_marker.write(b"")
    return output_directory


def make_random_rows(seed, classes, paths):
    """Make a row for each of `paths`, with a random size and up to six boxes of `classes`, some at its edges."""
    rng = np.random.default_rng(seed)
    rows = []
    for path in paths:
        size = rng.integers(20, 300, 2)
        candidates = []
        for _ in range(rng.integers(0, 7)):
            top_left = rng.uniform(-0.1, 0.7, 2).clip(0)
            bottom_right = (top_left + rng.uniform(0.15, 0.6, 2)).clip(0, 1)
            box = [*(top_left * size).tolist(), *(bottom_right * size).tolist()]
            candidates.append((classes[rng.integers(len(classes))], float(np.float32(rng.random())), box))
        rows.append(make_row(path, *candidates, size=size.tolist()))
    return rows


def write_annotations(file, boxes_by_name):
    """Write a COCO `file` from lists of (label, (x0, y0, x1, y1)) by image name, and return it."""
    labels = sorted({label for boxes in boxes_by_name.values() for label, _ in boxes})
    boxes = [(image_id, *item) for image_id, items in enumerate(boxes_by_name.values()) for item in items]
    document = {
        "categories": [{"id": index, "name": label} for index, label in enumerate(labels)],
        "images": [{"id": image_id, "file_name": name} for image_id, name in enumerate(boxes_by_name)],
        "annotations": [
            {"id": index, "image_id": image_id, "category_id": labels.index(label), "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for index, (image_id, label, (x0, y0, x1, y1)) in enumerate(boxes)
        ],
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(document))
    return file


def read_labels(output_directory):
    """Read `detections/` as lists of (label, x0, source) by path, and assert that `coco/` has the same labels."""
    rows = [
        row for file in sorted(output_directory.glob("detections/*.parquet")) for row in pq.read_table(file).to_pylist()
    ]
    coco_labels = []
    for file in sorted(output_directory.glob("coco/*.json")):
        document = json.loads(file.read_text())
        names = {category["id"]: category["name"] for category in document["categories"]}
        coco_labels += [(names[item["category_id"]], item["source"]) for item in document["annotations"]]
    assert coco_labels == [(row["label"], row["source"]) for row in rows]
    labels = {}
    for row in rows:
        labels.setdefault(row["path"], []).append((row["label"], row["x0"], row["source"]))
    return labels


def use_stub_bank(fingerprint, **thresholds):
    """Make a context in which the stub detector's runs have the bank `fingerprint`, with the classes `thresholds`."""
    classes = [ClassRecord(name=name, examples=1, threshold=value) for name, value in thresholds.items()]
    run = stub_detector.RUN.model_copy(update={"bank": fingerprint, "classes": classes})
    return mock.patch.object(stub_detector, "RUN", run)
