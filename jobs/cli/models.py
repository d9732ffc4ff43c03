"""`devit bench` and `devit train`."""

from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

from jobs.cli.help_panels import AUTHORS_PANEL
from jobs.cli.options import CheckpointOption, Command, JsonOption, add_settings_options
from jobs.cli.printing import print_json, print_losses
from jobs.terminal import show_progress_bars
from jobs.train.settings import TrainSettings
from prototypes.inference.settings import DetectorSettings


@add_settings_options(DetectorSettings)
def run_bench(
    images: Annotated[str, Argument(help="A directory or a prefix of representative images, or one image.")],
    bank: Annotated[str, Option(help="A bank file.")],
    model: CheckpointOption = None,
    count: Annotated[int, Option(min=1, max=1000, help="The number of images to time.")] = 16,
    as_json: JsonOption = False,
    **settings: Any,
) -> None:
    """Measure a bank's throughput, time per stage, hardware utilization and memory."""
    from jobs.bench import run_benchmark
    from prototypes.bank.bank import load_bank

    timing = run_benchmark(images, load_bank(bank, model), count=count, **settings)
    if as_json:
        print_json(asdict(timing) | {"share_of_ceiling": timing.share_of_ceiling})
    else:
        print(timing)


@add_settings_options(TrainSettings)
def run_train(
    data: Annotated[str, Argument(help="A COCO file, or a directory that contains one and its images.")],
    out: Annotated[str, Option(help="The model file to write.")],
    model: Annotated[str, Option(help="The model whose configuration and frozen backbones to use.")] = "devit-s",
    prototypes: Annotated[
        list[str] | None, Option(help="Class prototype files. Repeatable.", rich_help_panel=AUTHORS_PANEL)
    ] = None,
    background: Annotated[
        str | None, Option(help="The background prototype file.", rich_help_panel=AUTHORS_PANEL)
    ] = None,
    base_data: Annotated[str | None, Option(help="For --stage novel: a dataset of base classes.")] = None,
    work: Annotated[str | None, Option(help="The directory for checkpoints and features. Default: OUT.work")] = None,
    workers: Annotated[int, Option(help="The number of GPUs or CPU workers. Several use Ray Train.")] = 1,
    stop_after: Annotated[int | None, Option(help="Pause at this step. The same command resumes.")] = None,
    as_json: JsonOption = False,
    **settings: Any,
) -> None:
    """Train a model's heads on a COCO-format dataset."""
    from jobs.train.job import train

    with show_progress_bars() as progress:
        loss_history = train(
            data,
            out,
            model=model,
            prototypes=prototypes or (),
            background=background,
            base_data=base_data,
            work=work,
            workers=workers,
            stop_after=stop_after,
            progress=progress,
            **settings,
        )
    if as_json:
        print_json({"losses": loss_history})
    else:
        print_losses(loss_history)


COMMANDS: dict[str, Command] = {"bench": run_bench, "train": run_train}
