"""A bank's CPU time per image in each precision, beside the plain float32 script, on one thread."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Annotated

import torch
import typer
from PIL import Image

import devit
from benchmarks import plain

_PLAIN_NAME = "plain script"


def main(
    image_directory: Annotated[Path, typer.Argument(help="A directory of images.")],
    bank: Annotated[Path, typer.Argument(help="A bank for those images.")],
    image_count: Annotated[int, typer.Option("--images", help="Number of images to time.")] = 8,
    min_speedup: Annotated[float, typer.Option(help="Fail if the default precision is not this much faster.")] = 0.0,
) -> None:
    """Print the median CPU seconds per image. The pipelines alternate, since a shared machine's speed drifts."""
    torch.set_num_threads(1)
    pipelines: dict[str, Callable[[Path], object]] = {
        _PLAIN_NAME: _run_plain_script,
        "fp32": devit.Detector(bank, device="cpu", precision="fp32").detect,
        "auto": devit.Detector(bank, device="cpu").detect,
    }
    paths = sorted(image_directory.iterdir())[:image_count]
    seconds_by_name: dict[str, list[float]] = {name: [] for name in pipelines}
    for path in [paths[0], *paths]:
        for name, run_pipeline in pipelines.items():
            start_seconds = time.process_time()
            run_pipeline(path)
            seconds_by_name[name].append(time.process_time() - start_seconds)

    medians = {name: median(seconds[1:]) for name, seconds in seconds_by_name.items()}  # The first is the warm-up.
    for name, seconds in medians.items():
        print(f"{name}: {seconds:.2f} s per image, {medians[_PLAIN_NAME] / seconds:.2f} times the script's rate")
    if medians[_PLAIN_NAME] / medians["auto"] < min_speedup:
        raise typer.Exit(1)


def _run_plain_script(path: Path) -> None:
    with Image.open(path) as image:
        plain.compute_dinov2_features(image)
        plain.compute_owl_tokens(image)


if __name__ == "__main__":
    typer.run(main)
