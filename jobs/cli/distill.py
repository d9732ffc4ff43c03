"""`devit distill` and `devit bank export`."""

from typing import Annotated, Any

from typer import Argument, Option

from jobs.cli.options import Command, JsonOption, add_settings_options
from jobs.cli.printing import print_bank, print_json
from jobs.distill.settings import DistillJobSettings
from jobs.terminal import show_progress_bars
from prototypes.storage import redact_credentials


@add_settings_options(DistillJobSettings)
def run_distill(
    images: Annotated[str, Argument(help="Any source of `devit label`, or an output directory to reuse.")],
    bank: Annotated[str, Option(help="The teacher's bank file.")],
    examples: Annotated[list[str], Option(help="The annotated examples, as for `bank build`. Repeatable.")],
    out: Annotated[str, Option(help="The student's bank file to write. Running the same command again resumes.")],
    example_images: Annotated[
        str | None, Option(help="The examples' image directory, if the annotations come without images.")
    ] = None,
    negatives: Annotated[
        list[str] | None, Option(help="Images or annotations that contain none of the classes. Repeatable.")
    ] = None,
    work: Annotated[
        str | None, Option(help="A directory to keep the sample and checkpoints in. Default: OUT.work, then deleted.")
    ] = None,
    as_json: JsonOption = False,
    **settings: Any,
) -> None:
    """Train a fast student on a bank's labels for a sample of the images."""
    from jobs.distill.job import distill

    with show_progress_bars() as progress:
        student = distill(
            images,
            bank,
            examples,
            out,
            example_images=example_images,
            negatives=negatives or (),
            work=work,
            progress=progress,
            **settings,
        )
    print_description = print_json if as_json else print_bank
    print_description(student.header.model_dump(mode="json"))


def run_bank_export(
    student: Annotated[str, Argument(help="A bank file from `devit distill`.")],
    to: Annotated[str, Option(help="The file to write.")],
    format: Annotated[str, Option(help="The file's format: onnx.")] = "onnx",
    as_json: JsonOption = False,
) -> None:
    """Export a student as a standalone detector."""
    from prototypes.distillation.onnx_export import export_bank

    byte_count = export_bank(student, to, format=format)
    if as_json:
        print_json({"file": redact_credentials(to), "bytes": byte_count})
    else:
        print(f"Wrote {redact_credentials(to)} ({byte_count / 1e6:,.0f} MB).")


COMMANDS: dict[str, Command] = {"distill": run_distill}
BANK_COMMANDS: dict[str, Command] = {"export": run_bank_export}
