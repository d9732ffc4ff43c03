"""The commands that run or inspect a labeling job: `demo`, `label` and `status`."""

from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Context, Option

from devit_model.backends.options import DeviceOption
from jobs.cli.help_panels import AUTHORS_PANEL
from jobs.cli.options import (
    CheckpointOption,
    Command,
    JsonOption,
    OutputArgument,
    add_settings_options,
    select_given_values,
)
from jobs.cli.printing import print_json
from jobs.label.settings import JobSettings
from jobs.terminal import show_progress_bars
from prototypes.inference.settings import DetectorSettings


def run_demo(
    directory: Annotated[str, Option("--directory", "--folder", help="Where to write all files.")] = "devit-demo",
    device: Annotated[DeviceOption, Option(help="The device that runs the model.")] = "auto",
    as_json: JsonOption = False,
) -> None:
    """Build a bank, label a few photographs, and draw the boxes."""
    from jobs import demo

    with show_progress_bars() as progress:
        paths = demo.run_demo(directory, progress=progress, device=device)
    if as_json:
        print_json({"images": [str(path) for path in paths]})
    else:
        print("Images with the detections drawn:", *paths, sep="\n  ")


@add_settings_options(JobSettings, DetectorSettings)
def run_label(
    context: Context,
    images: Annotated[
        str,
        Argument(help="A directory, a prefix, a quoted pattern, a video, tar, zip or Parquet files, or a manifest."),
    ],
    out: Annotated[str, Option(help="The output directory. Running the same command again resumes it.")],
    bank: Annotated[list[str] | None, Option(help="A bank file, or the authors' prototype files (repeatable).")] = None,
    model: CheckpointOption = None,
    classes: Annotated[
        str | None, Option(help="A split's name, or comma-separated class names.", rich_help_panel=AUTHORS_PANEL)
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Count what would be labeled, skipped and pruned; write nothing.")
    ] = False,
    as_json: JsonOption = False,
    **settings: Any,
) -> None:
    """Label a collection of images into Parquet and COCO shards."""
    from jobs.label.job import LabelPreview, Summary, label, preview_label

    # A rerun keeps the stored value of some settings, unless they are given.
    options: dict[str, Any] = {"out": out, "model": model, "classes": classes, **select_given_values(context, settings)}
    result: LabelPreview | Summary
    if dry_run:
        result = preview_label(images, bank or (), **options)
    else:
        with show_progress_bars() as progress:
            result = label(images, bank or (), progress=progress, **options)
    if as_json:
        print_json(asdict(result))
    else:
        print(result)


def run_status(output_directory: OutputArgument, as_json: JsonOption = False) -> None:
    """Show a run's progress, rate and most common errors."""
    from jobs.output.status import get_status

    status = get_status(output_directory)
    if as_json:
        print_json(asdict(status))
    else:
        print(status)


COMMANDS: dict[str, Command] = {"demo": run_demo, "label": run_label, "status": run_status}
