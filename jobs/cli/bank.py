"""`devit bank build` and `devit bank show`."""

import sys
from typing import Annotated, Any

from typer import Argument, Option

from devit_model.errors import UserError
from jobs.cli.options import Command, JsonOption, add_settings_options
from jobs.cli.printing import print_bank, print_json
from jobs.terminal import show_progress_bars
from prototypes.builders.settings import BuildSettings
from prototypes.storage import StoragePath

ImagesOption = Annotated[str | None, Option(help="The image directory, if the annotations come without images.")]
NegativesOption = Annotated[
    list[str] | None, Option(help="Images or annotations that contain none of the classes. Repeatable.")
]


@add_settings_options(BuildSettings)
def run_bank_build(
    out: Annotated[str, Option(help="The bank file to write.")],
    examples: Annotated[
        list[str] | None, Argument(help="What an annotation tool exported, or an output directory with corrections.")
    ] = None,
    model: Annotated[str | None, Option(help="A model's name or file. Default: devit-s.")] = None,
    images: ImagesOption = None,
    negatives: NegativesOption = None,
    classes: Annotated[list[str] | None, Option("--class", help="Take only this class. Repeatable.")] = None,
    base: Annotated[str | None, Option(metavar="BANK", help="A bank to add the examples to, without training.")] = None,
    names: Annotated[
        str | None, Option(help="Instead of examples: comma-separated class names, each optionally NAME=DESCRIPTION.")
    ] = None,
    base_data: Annotated[str | None, Option(help="For fm-fsod: a dataset of base classes to fit on as well.")] = None,
    unlabeled: Annotated[
        str | None, Option(metavar="IMAGES", help="A collection to learn from as well, by self-training.")
    ] = None,
    use_masks: Annotated[
        bool, Option("--use-masks/--use-boxes", help="Average an example's features under its mask, if it has one.")
    ] = True,
    as_json: JsonOption = False,
    **settings: Any,
) -> None:
    """Build a bank from a few annotated examples of each class, or from class names."""
    if not examples and names is None and not (base and negatives):
        raise UserError("pass the examples to build the bank from, or --names")
    from jobs.corrections.banks import build_bank

    with show_progress_bars() as progress:
        bank = build_bank(
            examples or (),
            out,
            model=model,
            images=images,
            negatives=negatives or (),
            classes=classes or (),
            base=base,
            names=names,
            base_data=base_data,
            unlabeled=unlabeled,
            use_masks=use_masks,
            progress=progress,
            **settings,
        )
    print_description = print_json if as_json else print_bank
    print_description(bank.header.model_dump(mode="json"))


def run_bank_show(
    bank: Annotated[str | None, Argument(help="A bank file.")] = None,
    as_json: JsonOption = False,
    examples: Annotated[list[str] | None, Option(help="Examples to draw, as for `bank build`. Repeatable.")] = None,
    draw: Annotated[str | None, Option(help="A new directory for the example images, with their boxes drawn.")] = None,
    images: ImagesOption = None,
    negatives: NegativesOption = None,
    bands: Annotated[str | None, Option(help="The bands to draw, such as 4,3,2. Default: the bank's.")] = None,
) -> None:
    """Show a bank's classes, thresholds and validation results, or draw its examples."""
    from prototypes.bank.header import describe_bank

    if bool(examples) != bool(draw) or not (bank or draw):
        raise UserError("pass a bank to show, or --examples with --draw; a bank contains no images")
    if not draw and (images or negatives or bands):
        raise UserError("--images, --negatives and --bands apply only to --examples with --draw")
    if as_json and not bank:
        raise UserError("--json prints a bank's metadata; pass a bank")
    if bank:
        description = describe_bank(bank)
        bands = bands or description["bands"]
        print_description = print_json if as_json else print_bank
        print_description(description)
    if examples and draw:
        from jobs.corrections.banks import resolve_examples
        from prototypes.support.drawing import draw_examples

        with show_progress_bars() as progress:
            paths = draw_examples(
                resolve_examples(examples, images),
                draw,
                images=images,
                negatives=negatives or (),
                bands=bands,
                progress=progress,
            )
        print(f"Drew {len(paths)} images in {StoragePath.from_url(draw)}", file=sys.stderr if as_json else None)


COMMANDS: dict[str, Command] = {"build": run_bank_build, "show": run_bank_show}
