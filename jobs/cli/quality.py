"""The commands that measure and inspect the quality of a run."""

from typing import Annotated, Any

from typer import Argument, Option

from devit_model.backends.options import DeviceOption
from devit_model.errors import UserError
from jobs.cli.exporting import KeepMetadataOption, MovedImagesOption
from jobs.cli.help_panels import AUTHORS_PANEL
from jobs.cli.options import CheckpointOption, Command, JsonOption, OutputArgument
from jobs.cli.printing import print_json
from jobs.cli.quality_printing import exit_on_failures, print_audit, print_comparison, print_metrics, print_review
from jobs.cli.serve import HostOption, PortOption, run_review_server
from jobs.terminal import show_progress_bars
from prototypes.storage import redact_credentials

MinPrecisionOption = Annotated[float | None, Option(help="Exit with status 1 if a class's precision is below this.")]
MinRecallOption = Annotated[float | None, Option(help="Exit with status 1 if a class's recall is below this.")]


def run_report(
    output_directory: OutputArgument,
    to: Annotated[str, Option(help="The HTML file to write.")],
    ground_truth: Annotated[
        str | None, Option("--ground-truth", "--truth", help="Annotations, for AP, curves and a confusion matrix.")
    ] = None,
    classes: Annotated[
        list[str] | None, Option("--class", help="Show this class in detail. Repeatable. Default: the most frequent.")
    ] = None,
    images: MovedImagesOption = None,
    title: Annotated[str | None, Option(help="The page's heading. Default: the output directory's name.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Write one HTML page that shows which classes to trust, and which images to check."""
    from jobs.report import report

    with show_progress_bars() as progress:
        summary = report(
            output_directory, to, truth=ground_truth, classes=classes, images=images, title=title, progress=progress
        )
    if as_json:
        print_json({"to": redact_credentials(to), **summary})
    else:
        print(f"Wrote {redact_credentials(to)}")


def run_review(
    output_directory: OutputArgument,
    to: Annotated[str | None, Option(help="A new directory for the images and their detections.")] = None,
    serve: Annotated[bool, Option("--serve", help="Correct the images in a browser, straight into OUT.")] = False,
    count: Annotated[int, Option(help="The number of images to select.")] = 20,
    strategy: Annotated[
        str,
        Option(help="uncertain: to improve the bank. random: for `devit audit`. confident: to confirm as examples."),
    ] = "uncertain",
    seed: Annotated[int | None, Option(help="Start another random sample. Default: extend the latest.")] = None,
    format: Annotated[str, Option(help="With --to: coco, cvat, label-studio, voc or yolo.")] = "coco",
    images: MovedImagesOption = None,
    keep_metadata: KeepMetadataOption = False,
    host: HostOption = "127.0.0.1",
    port: PortOption = 8000,
    as_json: JsonOption = False,
) -> None:
    """Select images that have no correction yet, to correct in a browser or in an annotation tool."""
    if serve == (to is not None):
        raise UserError("give either --serve, to correct in a browser, or --to DIRECTORY, for an annotation tool")
    selection: dict[str, Any] = {"count": count, "strategy": strategy, "seed": seed}
    if to is None:
        run_review_server(output_directory, host, port, as_json, images=images, **selection)
        return

    from jobs.review import review

    with show_progress_bars() as progress:
        paths = review(
            output_directory,
            to,
            format=format,
            images=images,
            keep_metadata=keep_metadata,
            progress=progress,
            **selection,
        )
    if as_json:
        print_json({"to": redact_credentials(to), "strategy": strategy, "images": paths})
    else:
        print_review(output_directory, to, strategy, len(paths))


def run_audit(
    output_directory: OutputArgument,
    width: Annotated[float, Option(help="Say how many more images narrow the intervals to this width.")] = 0.2,
    min_precision: MinPrecisionOption = None,
    min_recall: MinRecallOption = None,
    as_json: JsonOption = False,
) -> None:
    """Estimate precision, recall and true counts from a corrected random sample."""
    from jobs.audit import audit

    with show_progress_bars() as progress:
        result = audit(
            output_directory, width=width, min_precision=min_precision, min_recall=min_recall, progress=progress
        )
    if as_json:
        print_json(result)
    else:
        print_audit(result, output_directory)
    exit_on_failures(result["failures"])


def run_compare(
    first: Annotated[str, Argument(metavar="OUT1", help="The earlier output directory of `devit label`.")],
    second: Annotated[str, Argument(metavar="OUT2", help="The later one.")],
    to: Annotated[str | None, Option(help="Write an HTML page of the images that changed most.")] = None,
    images: MovedImagesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Count the detections that were gained, lost and renamed between two runs."""
    from jobs.compare import compare

    with show_progress_bars() as progress:
        result = compare(first, second, to, images=images, progress=progress)
    if as_json:
        print_json(result)
        return
    print_comparison(result)
    if to:
        print(f"Wrote {redact_credentials(to)}")
    elif result["changed_images"]:
        print("To see the images that changed most, add --to changes.html")


def run_eval(
    out: Annotated[str, Argument(help="The output directory of `devit label`; with --one-shot, the images.")],
    ground_truth: Annotated[
        str, Option("--ground-truth", "--truth", help="Annotations, in any format that `bank build` reads.")
    ],
    split: Annotated[
        str | None, Option(help="Add metrics for the base and novel classes of this split, such as coco_few_shot.")
    ] = None,
    min_precision: MinPrecisionOption = None,
    min_recall: MinRecallOption = None,
    one_shot: Annotated[
        str | None, Option(help="Run the one-shot protocol with this reference file.", rich_help_panel=AUTHORS_PANEL)
    ] = None,
    model: CheckpointOption = None,
    device: Annotated[
        DeviceOption | None, Option(help="The device for --one-shot. Default: auto.", rich_help_panel=AUTHORS_PANEL)
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Compute AP, precision and recall against ground truth."""
    if one_shot is None and model is None and device is None:
        from jobs.evaluate.output import evaluate

        metrics = evaluate(out, ground_truth, split=split, min_precision=min_precision, min_recall=min_recall)
    elif one_shot is None or model is None or split is None:
        raise UserError("the one-shot protocol needs all of --one-shot, --model and --split; only it takes --device")
    elif min_precision is not None or min_recall is not None:
        raise UserError("--min-precision and --min-recall apply to an output directory, not to the one-shot protocol")
    else:
        from jobs.evaluate.one_shot import evaluate_one_shot

        with show_progress_bars() as progress:
            metrics = evaluate_one_shot(
                out,
                ground_truth,
                model=model,
                references=one_shot,
                split=split,
                device=device or "auto",
                progress=progress,
            )
    print_result = print_json if as_json else print_metrics
    print_result(metrics)
    exit_on_failures(metrics.get("failures", ()))


COMMANDS: dict[str, Command] = {
    "report": run_report,
    "review": run_review,
    "audit": run_audit,
    "eval": run_eval,
    "compare": run_compare,
}
