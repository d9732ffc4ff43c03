"""Evaluate the output directory of a label job against ground truth."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from devit_model.errors import UserError
from jobs.output.directory import OutputDirectory
from prototypes.annotations.checks import scale_to_image
from prototypes.annotations.paths import PathIndex
from prototypes.annotations.reading import read_annotations
from prototypes.annotations.splits import load_split
from prototypes.annotations.structures import AnnotatedImage, Annotations
from prototypes.evaluation.metrics import Metrics, compute_metrics
from prototypes.evaluation.protocols import EvaluationSample
from prototypes.evaluation.requirements import QualityRequirements
from prototypes.settings import validate_settings
from prototypes.storage import Url

_COLUMNS = ["path", "width", "height", "candidates"]
_MAX_BUFFERED_BYTES = 2**27  # Beyond this, buffered rows that match no ground-truth image are dropped.
_MAX_PATHS_PER_IMAGE = 2  # A second path suffices to report that a name is ambiguous.
_CONVERSION_BATCH_SIZE = 16  # Rows that are converted to Python objects at once.


def evaluate(
    out: Url,
    truth: Url,
    *,
    split: str | None = None,
    min_precision: float | None = None,
    min_recall: float | None = None,
) -> Metrics:
    """Compute AP of all candidates, and precision, recall and F1 of the accepted detections.

    Mask metrics are added if both the output and the ground truth have masks. Ground truth in the LVIS format is
    evaluated by the LVIS protocol. The model's detections are scored, also on corrected images.

    Args:
        out: The output directory of `devit label`.
        truth: The ground-truth annotations, in any supported format. Only their images are evaluated.
        split: The name of a class split. Adds the means of its base and novel classes.
        min_precision: The precision that every class must reach.
        min_recall: The recall that every class must reach.

    Returns:
        The metrics that `devit eval --json` prints, in [0, 1]. `failures` lists the unmet requirements.

    Raises:
        UserError: If an argument cannot be read, or a ground-truth image does not match exactly one output row.
    """
    requirements = validate_settings(QualityRequirements, {"min_precision": min_precision, "min_recall": min_recall})
    output = OutputDirectory.open(out)
    ground_truth = read_ground_truth(output, truth)
    samples = join_ground_truth(output, ground_truth)
    class_split = load_split(split) if split else None
    run = output.run
    metrics = compute_metrics(
        samples, ground_truth, run.thresholds, class_split, run.settings.masks, run.settings.multi_label
    )
    return metrics | {"failures": requirements.find_evaluation_failures(metrics)}


def read_ground_truth(output: OutputDirectory, truth: Url) -> Annotations:
    """Read the annotations `truth`. A class that `remap` has renamed or merged in `output` gets its current name."""
    ground_truth = read_annotations(truth)
    run = output.run
    if not run.remaps:
        return ground_truth
    current_names = run.map_labels(map(run.resolve_label, ground_truth.classes))
    names = {name: current or name for name, current in zip(ground_truth.classes, current_names, strict=True)}
    images = [
        replace(image, instances=[replace(instance, label=names[instance.label]) for instance in image.instances])
        for image in ground_truth.images
    ]
    return replace(ground_truth, classes=list(dict.fromkeys(names.values())), images=images)


def join_ground_truth(output: OutputDirectory, ground_truth: Annotations) -> Iterator[EvaluationSample]:
    """Pair each ground-truth image with the model's candidates, in one pass over the shards.

    Args:
        output: The output directory.
        ground_truth: The annotations, whose image names may be partial paths.

    Yields:
        One sample per ground-truth image, in the order of the shards.

    Raises:
        UserError: If an image matches no row or several, shares its row with another, or has another aspect ratio.
    """
    tables = _buffer_matching_rows(output.read_shards(_COLUMNS, model_only=True), ground_truth)
    path_index = _make_path_index(tables)
    output_description = f"{output.root}{'' if output.success_marker.exists() else ', which is unfinished'}"
    images_by_path: dict[str, AnnotatedImage] = {}
    for image in ground_truth.images:
        path = path_index.find_unique(image.name, ground_truth.source, output_description)
        if path in images_by_path:
            raise UserError(f"{ground_truth.source}: {images_by_path[path].name} and {image.name} both mean {path}")
        images_by_path[path] = image

    for table in tables:
        is_annotated = pa.array([path in images_by_path for path in table["path"].to_pylist()], pa.bool_())
        for batch in table.filter(is_annotated).to_batches(_CONVERSION_BATCH_SIZE):
            for row in batch.to_pylist():
                image = images_by_path[row["path"]]
                if row["width"] is None:  # An error row has no size and no candidates.
                    yield EvaluationSample(image, (1, 1), [])
                else:
                    size = (row["width"], row["height"])
                    yield EvaluationSample(scale_to_image(image, *size), size, row["candidates"])


def _buffer_matching_rows(shards: Iterable[pa.Table], ground_truth: Annotations) -> list[pa.Table]:
    """Read all `shards`, and keep at least the rows whose paths best match the names in `ground_truth`.

    Which path a name refers to is known only after the last shard, so the best matches so far stay in the buffer.
    """
    tables = []
    buffered_bytes = 0
    max_bytes = _MAX_BUFFERED_BYTES
    for shard in shards:
        tables.append(shard.select(_COLUMNS))
        buffered_bytes += tables[-1].nbytes
        if buffered_bytes > max_bytes:
            path_index = _make_path_index(tables)
            best_paths = [
                path for image in ground_truth.images for path in path_index.find(image.name)[:_MAX_PATHS_PER_IMAGE]
            ]
            table = pa.concat_tables(tables)
            tables = [table.filter(pc.is_in(table["path"], pa.array(best_paths, pa.string())))]
            buffered_bytes = tables[0].nbytes
            max_bytes = 2 * buffered_bytes + _MAX_BUFFERED_BYTES  # Doubling keeps the total cost of filtering linear.
    return tables


def _make_path_index(tables: Iterable[pa.Table]) -> PathIndex:
    return PathIndex(path for table in tables for path in table["path"].to_pylist())
