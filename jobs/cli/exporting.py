"""`devit export`, which converts an output directory for other tools."""

import json
from typing import TYPE_CHECKING, Annotated

from typer import Option

from jobs.cli.options import Command, JsonOption, OutputArgument
from jobs.terminal import show_progress_bars

if TYPE_CHECKING:
    from jobs.export.summary import ExportSummary

MovedImagesOption = Annotated[str | None, Option(help="The image directory, if it has moved since the run.")]
KeepMetadataOption = Annotated[
    bool, Option("--keep-metadata", help="Keep GPS tags and other location data in the copies of the images.")
]


def run_export(
    output_directory: OutputArgument,
    to: Annotated[str, Option(help="The file to write, or a directory for yolo, voc and exports with images.")],
    format: Annotated[str, Option(help="coco, yolo, voc, label-studio, cvat, csv, geojson or geoparquet.")] = "coco",
    min_score: Annotated[
        float | None, Option(help="One threshold for all classes; 0 exports all candidates. Default: the run's.")
    ] = None,
    classes: Annotated[list[str] | None, Option("--class", help="Export only this class. Repeatable.")] = None,
    copy_images: Annotated[bool, Option("--copy-images", help="Copy the images into the export.")] = False,
    link_images: Annotated[bool, Option("--link-images", help="Create symbolic links to local images.")] = False,
    images: MovedImagesOption = None,
    keep_metadata: KeepMetadataOption = False,
    validation: Annotated[
        str | None,
        Option(
            metavar="FRACTION|human",
            help="The fraction of images for validation, or 'human' for the corrected ones. "
            "Default: 0.2 for yolo and voc, else 0.",
        ),
    ] = None,
    group_by: Annotated[
        list[str] | None,
        Option(help="Keep images together that share this column, 'directory' or 'directory:DEPTH'. Repeatable."),
    ] = None,
    skip_uncertain: Annotated[
        bool, Option("--skip-uncertain", help="Leave out images with a candidate just below its threshold.")
    ] = False,
    uncertainty_margin: Annotated[
        float | None, Option(help="How far below counts, as a fraction of the threshold. Default: 0.25.")
    ] = None,
    skip_empty: Annotated[
        bool, Option("--skip-empty", help="Leave out images without a detection, unless a person checked them.")
    ] = False,
    polygons: Annotated[
        bool, Option("--polygons", help="Write masks as polygons: for yolo, coco, geojson and geoparquet.")
    ] = False,
    tile: Annotated[
        int | None,
        Option(help="The side in pixels of the tiles that a raster beyond 256 megapixels is copied as. Default: 1024."),
    ] = None,
    crs: Annotated[
        str | None, Option(help="The coordinate system of geoparquet, such as EPSG:32633. Default: WGS 84.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Export a run's labels for a training, annotation or GIS tool."""
    from jobs.export import write_export

    with show_progress_bars() as progress:
        summary = write_export(
            output_directory,
            to,
            format=format,
            min_score=min_score,
            classes=classes,
            copy_images=copy_images,
            link_images=link_images,
            images=images,
            keep_metadata=keep_metadata,
            validation=validation,
            group_by=group_by,
            skip_uncertain=skip_uncertain,
            uncertainty_margin=uncertainty_margin,
            skip_empty=skip_empty,
            polygons=polygons,
            tile=tile,
            crs=crs,
            progress=progress,
        )
    print(json.dumps(vars(summary), indent=2) if as_json else _format_summary(summary))


def _format_summary(summary: ExportSummary) -> str:
    details = [f"{count:,} in {subset}" for subset, count in sorted(summary.subset_counts.items())]
    if summary.human_image_count:
        details.append(f"{summary.human_image_count:,} human-checked")
    suffix = f" ({', '.join(details)})" if details else ""
    return f"Exported {summary.detection_count:,} detections.\nImages: {summary.image_count:,}{suffix}"


COMMANDS: dict[str, Command] = {"export": run_export}
