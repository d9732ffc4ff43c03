"""Print the results of commands to standard output, as JSON or as plain-text tables."""

import json
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from rich.cells import cell_len

from prototypes.images.bands import format_bands

_CLASS_METRICS = ("threshold", "precision", "recall")


def print_json(value: Any) -> None:
    """Print `value` as indented JSON."""
    print(json.dumps(value, indent=2))


def print_bank(description: Mapping[str, Any]) -> None:
    """Print a bank's model, classes and validation results from `description`, the result of `describe_bank`."""
    validation_report = description["findings"] or {}
    tiling_config = description["framing"] or {}
    summary = _describe_model(description, validation_report)
    if tile_size := tiling_config.get("tile"):
        summary.append(f"on tiles of {tile_size} pixels")
    print(f"Model: {', '.join(summary)}")
    if description["bands"]:
        print(f"Bands: {format_bands(description['bands'])}")
    class_rows = [
        [record["name"], str(record["examples"]), *(format_number(record[name]) for name in _CLASS_METRICS)]
        for record in description["classes"]
    ]
    print_table(["Class", "Examples", *map(str.title, _CLASS_METRICS)], class_rows)
    _print_validation_report(validation_report)


def _describe_model(description: Mapping[str, Any], report: Mapping[str, Any]) -> list[str]:
    model = description["model"]
    if report.get("distillation"):
        return ["student", f"{model['config']['max_size']} pixels"]
    if all(record["examples"] == 0 for record in description["classes"]):
        return [model["name"], "from class names"]
    effort = report.get("effort")
    return [model["name"], f"fitted with effort {effort:g}" if effort else "not fitted"]


def _print_validation_report(report: Mapping[str, Any]) -> None:
    if distillation := report.get("distillation"):
        print(
            f"Precision and recall are against the teacher's labels on {distillation['validation_images']:,} "
            f"held-out images; mean F1 {distillation['f1']:.3f}."
        )
        print(
            f"{distillation['speedup']:.1f} times as fast as the teacher. "
            f"Trained for {distillation['steps']:,} steps on {distillation['training_images']:,} images."
        )
    if report.get("ap") is not None:
        print(f"Precision, recall and the AP of {report['ap']:.3f} are from held-out examples.")
        print("An object that you left unmarked counts there as a false positive.")
    if choices := report.get("choices"):
        rows = [[choice["part"], "yes" if choice["used"] else "no", f"{choice['gain']:+.3f}"] for choice in choices]
        print_table(["Component", "Used", "Held-out AP"], rows)
    if confusions := report.get("confusions"):
        rows = [list(map(str, confusion.values())) for confusion in confusions]
        print_table(["Marked as", "Detected as", "Examples"], rows)
    if label_issues := report.get("doubts"):
        rows = [list(issue.values()) for issue in label_issues]
        print_table(["Check this image", "Box", "Marked as", "Reason"], rows)


def print_losses(loss_history: Sequence[Mapping[str, float]]) -> None:
    """Print each loss's mean over the first and the last tenth of `loss_history`, which has one entry per step."""
    window_size = max(1, len(loss_history) // 10)

    def format_mean(steps: Sequence[Mapping[str, float]], loss_name: str) -> str:
        values = [losses[loss_name] for losses in steps if loss_name in losses]
        return format_number(fmean(values) if values else None)

    loss_names = dict.fromkeys(name for losses in loss_history for name in losses)
    rows = [
        [name, format_mean(loss_history[:window_size], name), format_mean(loss_history[-window_size:], name)]
        for name in loss_names
    ]
    print(f"At step {len(loss_history):,}.")
    print_table(["Loss", "First tenth", "Last tenth"], rows)


def format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def print_table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print the first column left-aligned and the others right-aligned. A rich table takes 0.5 s for 1,000 rows."""
    widths = [max(map(cell_len, column)) for column in zip(titles, *rows, strict=True)]
    for row in (titles, *rows):
        paddings = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        right_aligned_cells = [padding + cell for padding, cell in zip(paddings[1:], row[1:], strict=True)]
        print(f" {row[0]}{paddings[0]}", *right_aligned_cells, sep="  ")
