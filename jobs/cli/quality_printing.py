"""Print the results of `eval`, `review`, `audit` and `compare` as plain text."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import typer

from jobs.cli.printing import format_number, print_table
from jobs.evaluate.shell import quote_path
from prototypes.storage import redact_credentials

_METRIC_TITLES = {"ap": "AP", "ap50": "AP50", "ap75": "AP75", "precision": "Precision", "recall": "Recall", "f1": "F1"}
_COUNT_TITLES = {"objects": "Objects", "accepted": "Accepted", "true_positives": "Correct"}
_LVIS_FREQUENCY_GROUPS = "rcf"  # Rare, common and frequent classes.
_CHANGE_TITLES = {"first": "First", "second": "Second", "kept": "Kept", "gained": "Gained", "lost": "Lost"}
_UNMET_REQUIREMENT_STATUS = 1


def print_metrics(metrics: Mapping[str, Any]) -> None:
    """Print the box metrics, and any mask metrics, from `metrics`, the result of `evaluate`."""
    _print_metrics_table("Boxes", metrics)
    if "mask" in metrics:
        _print_metrics_table("Masks", metrics["mask"])
    print(f"Images: {metrics['images']:,}. In parentheses: 95% intervals, if these images are a random sample.")
    if metrics["not_in_truth"]:
        counts = ", ".join(f"{name} ({count:,})" for name, count in metrics["not_in_truth"].items())
        print(f"Not in the truth, so all accepted detections count as false positives: {counts}")
    if metrics["not_in_bank"]:
        print(f"Not in the bank, so not scored: {', '.join(metrics['not_in_bank'])}")


def print_review(output_directory: str, review_directory: str, strategy: str, image_count: int) -> None:
    """Say what to do with the `image_count` images of `output_directory` that `strategy` put in `review_directory`."""
    output = quote_path(output_directory)
    correct_command = f"  devit correct {output} {quote_path(review_directory)}"
    print(f"Images to review in {redact_credentials(review_directory)}: {image_count}.")
    if strategy == "uncertain":
        print("Correct them, save the tool's export in that directory, and run:")
        print(correct_command)
    else:
        print("Check every one, and correct it if necessary. Save the tool's export in that directory, and run:")
        print(f"{correct_command} --confirm-unchanged")
    if strategy == "random":
        print(f"  devit audit {output}")
    else:
        print(f"`devit bank build` then learns from the corrections if you pass it {output}.")


def print_audit(result: Mapping[str, Any], output_directory: str) -> None:
    """Print `result`, the audit of `output_directory`."""
    from jobs.audit.sample import CONFIRMATION_ADVICE
    from jobs.review.strategies import MAX_REVIEW_COUNT

    print(f"The model's labels on {result['images']:,} images, estimated from {result['corrected']:,} corrected ones.")
    rows = [
        [
            name,
            f"{row['accepted']:,}",
            _format_proportion(row, "precision"),
            _format_proportion(row, "recall"),
            _format_count(row),
            "-" if row["more_images"] is None else f"{row['more_images']:,}",
        ]
        for name, row in [*result["per_class"].items(), ("(all)", result["overall"])]
    ]
    print_table(["Class", "Accepted", "Precision", "Recall", "True count", "More images"], rows)
    print(f"In parentheses: 95% intervals. More images: the number to add for a width of {result['width']:g}.")
    if result["skipped"]:
        print(f"Sampled images that were skipped, which widens the intervals: {result['skipped']:,}.")
        print(f"Please {CONFIRMATION_ADVICE}.")
    if result["pending"]:
        print(f"Sampled images that are not corrected yet: {result['pending']:,}.")
    if result["images_after_draw"]:
        print(f"Images that were labeled after the draw, and are not covered: {result['images_after_draw']:,}.")
    review_command = f"devit review {quote_path(output_directory)} --strategy random"
    if result["more_images"] or result["images_after_draw"]:
        count_option = f" --count {min(result['more_images'], MAX_REVIEW_COUNT)}" if result["more_images"] else ""
        print(f"To extend the sample: {review_command}{count_option} --serve")
    if result["thresholds_changed"]:
        print("Thresholds have changed since the draw. If they were set from this sample, the estimates are too high.")
        print(f"For an independent sample: {review_command} --seed {result['seed'] + 1} --serve")


def print_comparison(result: Mapping[str, Any]) -> None:
    """Print `result`, from `compare`."""
    rows = [
        [name, *(f"{row[key]:,}" for key in (*_CHANGE_TITLES, "renamed_out", "renamed_in"))]
        for name, row in [*result["per_class"].items(), ("(all)", result["overall"])]
    ]
    print_table(["Class", *_CHANGE_TITLES.values(), "Renamed out", "Renamed in"], rows)
    if result["renames"]:
        rename_rows = [[rename["from"], rename["to"], f"{rename['detections']:,}"] for rename in result["renames"]]
        print_table(["Renamed from", "To", "Detections"], rename_rows)
    print(f"Images compared: {result['images']:,}; changed: {result['changed_images']:,}.")
    if result["only_in_first"] or result["only_in_second"]:
        print(
            f"Not compared: {result['only_in_first']:,} labeled only in the first run, "
            f"and {result['only_in_second']:,} only in the second."
        )


def exit_on_failures(failures: Sequence[Mapping[str, Any]]) -> None:
    """Print each of `failures`, the unmet requirements, to standard error. Exit with status 1 if there is any."""
    for failure in failures:
        value = failure["value"]
        description = "could not be estimated, and must be at least" if value is None else f"is {value:.3f}, below"
        print(f"devit: {failure['class']}: {failure['metric']} {description} {failure['minimum']:g}", file=sys.stderr)
    if failures:
        raise typer.Exit(_UNMET_REQUIREMENT_STATUS)


def _print_metrics_table(title: str, metrics: Mapping[str, Any]) -> None:
    groups = [(f"({name})", metrics[name]) for name in ("base", "novel") if name in metrics]
    rows = [
        [
            row_name,
            *(_format_proportion(values, name) for name in _METRIC_TITLES),
            *(f"{values[name]:,}" if name in values else "" for name in _COUNT_TITLES),
        ]
        for row_name, values in [*metrics["per_class"].items(), *groups, ("(mean)", metrics)]
    ]
    print_table([title, *_METRIC_TITLES.values(), *_COUNT_TITLES.values()], rows)
    if "apr" in metrics:
        print(", ".join(f"AP{group} {format_number(metrics[f'ap{group}'])}" for group in _LVIS_FREQUENCY_GROUPS))


def _format_proportion(values: Mapping[str, Any], name: str) -> str:
    text = format_number(values[name])
    if interval := values.get(f"{name}_interval"):
        return f"{text} ({interval[0]:.2f}-{interval[1]:.2f})"
    return text + " " * len(" (0.00-1.00)") if name in ("precision", "recall") else text


def _format_count(row: Mapping[str, Any]) -> str:
    lower, upper = row["count_interval"]
    text = "-" if row["count"] is None else f"{row['count']:,.0f}"
    return f"{text} ({lower:,}-{upper:,})"
