"""How often the intervals of `devit audit` cover the true values, with the ground truth standing in for the person."""

import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean, median
from typing import Annotated, Any

import numpy as np
import typer

from jobs.audit import audit
from jobs.cli.printing import print_table
from jobs.evaluate.output import join_ground_truth, read_ground_truth
from jobs.evaluate.random_sample import DRAW_COLUMNS, draw_sample
from jobs.output.corrections import Correction, save_corrections
from jobs.output.directory import OutputDirectory
from jobs.review.strategies import ReviewSettings, select_review_rows
from prototypes.annotations.paths import PathIndex
from prototypes.annotations.structures import Annotations
from prototypes.evaluation.accumulator import MetricAccumulator
from prototypes.evaluation.intervals import MatchCounts, estimate_object_count, estimate_proportion

_MIN_COVERAGE = 0.9
_QUANTITIES = ("precision", "recall", "count")
_HARD_IMAGE_COUNT = 10
_POPULATION_MULTIPLIER = 1000

type _Intervals = dict[tuple[str, str], Any]  # By class and quantity: the lower and upper bound, or None.


def main(
    paths: Annotated[
        list[Path], typer.Argument(help="Pairs of a finished run and the ground truth of all its images.")
    ],
    sample_sizes: Annotated[list[int] | None, typer.Option("--sample", help="Repeatable. Default: 10 and 30.")] = None,
    draw_count: Annotated[int, typer.Option("--draws", help="Draws for each run and sample size.")] = 200,
) -> None:
    """Print the coverage, and exit with status 1 if that of any class and quantity is below 90%.

    `audit` rows go through the product, after the ten most uncertain images have been corrected. `large` rows apply the
    same estimators to a collection of a thousand copies of the run, where a sample is a negligible part.
    """
    titles = [title for name in _QUANTITIES for title in (f"{name}: mean", "lowest", "width")]
    min_coverage = 1.0
    for output_directory, truth in zip(paths[::2], paths[1::2], strict=True):
        output = OutputDirectory.open(output_directory)
        ground_truth = read_ground_truth(output, truth)
        counts = _count_matches(output, ground_truth)
        rows = []
        for sample_size in sample_sizes or (10, 30):
            scenarios = {
                "audit": (1, _run_audits(output_directory, ground_truth, sample_size, draw_count)),
                "large": (_POPULATION_MULTIPLIER, _estimate_in_large_run(counts, sample_size, draw_count)),
            }
            for scenario, (multiplier, draws) in scenarios.items():
                cells, coverage = _summarize_draws(draws, _compute_true_values(counts, multiplier))
                min_coverage = min(min_coverage, coverage)
                rows.append([scenario, str(sample_size), *cells])
        print(output_directory)
        print_table(["Scenario", "Sample", *titles], rows)
    if min_coverage < _MIN_COVERAGE:
        sys.exit(f"A class has a coverage of {min_coverage:.1%}, below {_MIN_COVERAGE:.0%}.")


def _count_matches(output: OutputDirectory, ground_truth: Annotations) -> dict[str, MatchCounts]:
    thresholds = output.run.thresholds
    accumulator = MetricAccumulator(ground_truth, thresholds)
    samples = join_ground_truth(output, ground_truth)
    counts = np.stack([accumulator.add(sample).count_matches(len(thresholds)) for sample in samples])
    return {name: MatchCounts(*counts[:, index].T) for index, name in enumerate(thresholds)}


def _compute_true_values(counts: dict[str, MatchCounts], multiplier: int) -> dict[tuple[str, str], float]:
    values = {}
    for name, class_counts in counts.items():
        true_positive_count, accepted_count, object_count = (int(array.sum()) for array in class_counts)
        values[name, "count"] = float(multiplier * object_count)
        if accepted_count:
            values[name, "precision"] = true_positive_count / accepted_count
        if object_count:
            values[name, "recall"] = true_positive_count / object_count
    return values


def _run_audits(
    output_directory: Path, ground_truth: Annotations, sample_size: int, draw_count: int
) -> Iterator[_Intervals]:
    """Audit a copy of the run once for each seed.

    The draws see the run as it is when only the hard images are corrected. All images are then corrected once, which
    gives each audit the same result as correcting only its own sample, since it reads no other correction.
    """
    with tempfile.TemporaryDirectory() as scratch_directory:
        copy = shutil.copytree(output_directory, Path(scratch_directory, "output"), copy_function=shutil.copyfile)
        output = OutputDirectory.open(copy)
        hard_rows = select_review_rows(output, ReviewSettings(count=_HARD_IMAGE_COUNT))
        _correct_images(output, ground_truth, set(hard_rows["path"].to_pylist()))
        shards = list(output.read_shards(DRAW_COLUMNS, model_only=True))
        _correct_images(output, ground_truth)
        for seed in range(draw_count):
            shutil.rmtree(copy / "samples", ignore_errors=True)
            draw_sample(output, shards, sample_size, seed)
            per_class = audit(copy)["per_class"]
            yield {(name, key): row[f"{key}_interval"] for name, row in per_class.items() for key in _QUANTITIES}


def _correct_images(output: OutputDirectory, ground_truth: Annotations, paths: set[str] | None = None) -> None:
    """Store the ground truth as the corrections of `paths`, or of all images."""
    shards = [shard.to_pylist() for shard in output.read_shards(["image_id", "path", "sha256", "width", "height"])]
    path_index = PathIndex(row["path"] for rows in shards for row in rows)
    images = {path_index.find(image.name)[0]: image for image in ground_truth.images}
    for rows in filter(None, shards):
        corrections = [
            Correction(
                row["image_id"], row["sha256"], images[row["path"]].scale_to_size(row["width"], row["height"]).instances
            )
            for row in rows
            if paths is None or row["path"] in paths
        ]
        if corrections:
            save_corrections(output, rows[0]["shard"], corrections)


def _estimate_in_large_run(counts: dict[str, MatchCounts], sample_size: int, draw_count: int) -> Iterator[_Intervals]:
    rng = np.random.default_rng(0)
    image_count = len(next(iter(counts.values())).objects)
    population_size = _POPULATION_MULTIPLIER * image_count
    for _ in range(draw_count):
        indices = rng.choice(population_size, sample_size, replace=False) % image_count
        intervals: _Intervals = {}
        for name, class_counts in counts.items():
            sample = MatchCounts(*(array[indices] for array in class_counts))
            for key, trials in (("precision", sample.accepted), ("recall", sample.objects)):
                intervals[name, key] = estimate_proportion(sample.true_positives, trials)[1:] if trials.any() else None
            accepted_count = _POPULATION_MULTIPLIER * int(class_counts.accepted.sum())
            intervals[name, "count"] = estimate_object_count(sample, population_size, accepted_count)[1:]
        yield intervals


def _summarize_draws(draws: Iterable[_Intervals], true_values: dict[tuple[str, str], float]) -> tuple[list[str], float]:
    """Return three cells for each quantity, and the lowest coverage. Draws that give no interval do not count.

    The cells are the mean and the lowest coverage over the classes, and the median width: for a count, relative to it.
    """
    is_covered = defaultdict(list)
    widths = defaultdict(list)
    for intervals in draws:
        for (name, key), value in true_values.items():
            if interval := intervals[name, key]:
                lower, upper = interval
                is_covered[name, key].append(lower <= value <= upper)
                widths[key].append((upper - lower) / (max(value, 1) if key == "count" else 1))
    cells = []
    for quantity in _QUANTITIES:
        coverages = [fmean(flags) for (_, key), flags in is_covered.items() if key == quantity]
        cells += [f"{fmean(coverages):.1%}", f"{min(coverages):.1%}", f"{median(widths[quantity]):.2f}"]
    return cells, min(map(fmean, is_covered.values()))


if __name__ == "__main__":
    typer.run(main)
