"""The commands that change an output directory without a model."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from devit_model.errors import UserError
from jobs.cli.options import Command, JsonOption, OutputArgument
from jobs.cli.printing import print_json, print_table
from jobs.terminal import show_progress_bars


def run_correct(
    output_directory: OutputArgument,
    annotations: Annotated[
        list[str],
        Argument(metavar="ANNOTATIONS...", help="A review directory and its export, or annotations in any format."),
    ],
    confirm_unchanged: Annotated[
        bool,
        Option("--confirm-unchanged", help="Every image was checked: also store those that are unchanged or empty."),
    ] = False,
    revert: Annotated[
        bool, Option("--revert", help="Restore the model's detections on the annotated images instead.")
    ] = False,
    images: Annotated[str | None, Option(help="The directory to which the collection has moved.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Store human boxes in a run, in place of the model's detections on those images."""
    from jobs.corrections.job import correct

    with show_progress_bars() as progress:
        summary = correct(
            output_directory,
            annotations,
            confirm_unchanged=confirm_unchanged,
            revert=revert,
            images=images,
            progress=progress,
        )
    if as_json:
        print_json(asdict(summary))
    else:
        print(summary)


def run_remap(
    output_directory: OutputArgument,
    mappings: Annotated[
        list[str] | None,
        Option("--map", metavar="OLD=NEW", help="Rename a class, or merge it into another. Repeatable."),
    ] = None,
    drop: Annotated[list[str] | None, Option(metavar="NAME", help="Omit a class. Repeatable.")] = None,
    undo: Annotated[bool, Option("--undo", help="Cancel the last remap.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Rename, merge or drop a run's classes, without loading a model."""
    from jobs.output.directory import OutputDirectory
    from jobs.output.remap import remap

    class_names = list(OutputDirectory.open(output_directory).run.thresholds)
    mapping: dict[str, str] = {}
    for text in mappings or ():
        name, new_name = _parse_mapping(text, class_names)
        if mapping.setdefault(name, new_name) != new_name:
            raise UserError(f"the class {name!r} is named twice")
    with show_progress_bars() as progress:
        counts = remap(output_directory, mapping, drop=drop or (), undo=undo, progress=progress)
    if as_json:
        print_json(counts)
    else:
        print_table(["Class", "Detections"], [[name, f"{count:,}"] for name, count in counts.items()])


def run_rethreshold(
    output_directory: OutputArgument,
    threshold: Annotated[
        list[str] | None, Option(metavar="CLASS=VALUE", help="A class's new threshold. Repeatable.")
    ] = None,
    bank: Annotated[str | None, Option(help="Use the thresholds of this bank.")] = None,
    from_audit: Annotated[
        bool, Option("--from-audit", help="Use the thresholds with the best F1 on the audit's corrected images.")
    ] = False,
    target_precision: Annotated[
        float | None, Option(help="With --from-audit: reach this precision, with the best recall.")
    ] = None,
    target_recall: Annotated[
        float | None, Option(help="With --from-audit: reach this recall, with the best precision.")
    ] = None,
    multi_label: Annotated[bool | None, Option(help="Accept several classes for one object, or only the best.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Apply other thresholds to a run's stored candidates, without loading a model."""
    from jobs.output.directory import OutputDirectory
    from jobs.output.rethreshold import rethreshold

    thresholds = dict(map(_parse_threshold, threshold or ()))
    if from_audit:
        from jobs.audit import select_thresholds

        selected = select_thresholds(output_directory, target_precision=target_precision, target_recall=target_recall)
        thresholds = selected | thresholds
    elif target_precision is not None or target_recall is not None:
        raise UserError("--target-precision and --target-recall need --from-audit")
    output = OutputDirectory.open(output_directory)
    with show_progress_bars() as progress:
        accepted_count = rethreshold(
            output_directory, thresholds, bank=bank, multi_label=multi_label, progress=progress
        )
    new_thresholds = output.reload().run.thresholds
    if as_json:
        print_json({"detections": accepted_count, "thresholds": new_thresholds})
        return
    for name, old_value in output.run.thresholds.items():
        if new_thresholds.get(name, old_value) != old_value:
            print(f"{name}: {old_value:.4g} -> {new_thresholds[name]:.4g}")
    print(f"The output holds {accepted_count:,} accepted detections.")


def _parse_mapping(text: str, class_names: list[str]) -> tuple[str, str]:
    """Split `text` at its first `=`, or at a later one if it starts with one of `class_names` that contains `=`."""
    prefixes = [name for name in class_names if text.startswith(f"{name}=")]
    name = max(prefixes, key=len, default=text.partition("=")[0])
    if not name or name == text:
        raise UserError(f"--map {text}: write it as OLD=NEW, such as kitten=cat")
    return name, text.removeprefix(f"{name}=")


def _parse_threshold(text: str) -> tuple[str, float]:
    try:
        class_name, value = text.rsplit("=", 1)
        return class_name, float(value)
    except ValueError as error:
        raise UserError(f"--threshold {text}: write it as CLASS=VALUE, such as cat=0.4") from error


COMMANDS: dict[str, Command] = {"correct": run_correct, "remap": run_remap, "rethreshold": run_rethreshold}
