"""The editor's latency in Chromium: with 500 boxes on a 40-megapixel image, and from one image of a review to the next.

Usage: python -m benchmarks.editor
"""

import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import psutil
import typer
from PIL import Image
from playwright.sync_api import Browser, Page, expect, sync_playwright

from benchmarks import stub_detector
from jobs.demo import read_sample_image
from jobs.editor.running import reviewing
from jobs.serve.tokens import get_service_token
from prototypes.images.decoding import DecodedImage, decode_image
from prototypes.progress import ProgressCallback, ignore_progress

_MAX_INPUT_MILLISECONDS = 100
_MAX_NEXT_IMAGE_MILLISECONDS = 200
_LARGE_IMAGE_SIZE = 7744, 5168
_LARGE_IMAGE_GRID = 25, 20  # Columns and rows of boxes.
_REVIEW_IMAGE_SIZE = 4000, 3000
_REVIEW_IMAGE_GRID = 5, 4
_REPEAT_COUNT = 20
_TIMEOUT_MILLISECONDS = 120_000
_CHROMIUM_ARGUMENTS = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
# Times each input from its arrival in the browser until the end of the first frame that shows its result.
_TIMING_SCRIPT = """() => {
    const waitForFrameEnd = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    for (const type of ["keydown", "pointermove", "pointerup", "wheel"]) {
        addEventListener(type, ({ timeStamp }) => {
            window.latency = (async () => {
                do await waitForFrameEnd();
                while (document.querySelector("canvas").ariaBusy === "true");
                return performance.now() - timeStamp;
            })();
        });
    }
}"""


@dataclass(frozen=True)
class _GridDetector(stub_detector.StubDetector):
    """Detects a grid of cats."""

    def candidates(
        self, images: Sequence[DecodedImage], progress: ProgressCallback = ignore_progress
    ) -> list[stub_detector.StubDetections]:
        return [_make_grid(image.width, image.height) for image in images]


def _make_grid(width: int, height: int) -> stub_detector.StubDetections:
    grid = _LARGE_IMAGE_GRID if (width, height) == _LARGE_IMAGE_SIZE else _REVIEW_IMAGE_GRID
    cells = np.indices(grid).reshape(2, -1).T
    boxes = np.hstack([cells + 0.2, cells + 0.8]) * np.tile(np.divide((width, height), grid), 2)
    scores = np.full(len(boxes), 0.9, np.float32)
    return stub_detector.StubDetections(width, height, boxes.astype(np.float32), scores, ["cat"] * len(boxes))


@contextmanager
def _open_review(browser: Browser, image_size: tuple[int, int], image_count: int) -> Iterator[Page]:
    """Label `image_count` JPEGs of `image_size`, and open their review."""
    photograph = Image.fromarray(decode_image(read_sample_image("motorcycle_left.png")).pixels).resize(image_size)
    with tempfile.TemporaryDirectory() as directory:
        image_directory = Path(directory, "images")
        image_directory.mkdir()
        for index in range(image_count):
            photograph.save(image_directory / f"{index}.jpg", quality=90, comment=str(index))
        stub_detector.label(image_directory, f"{directory}/out", pooled=False, detector_class=_GridDetector)
        with reviewing(f"{directory}/out", port=0, count=image_count, strategy="random") as url:
            page = browser.new_page(viewport={"width": 1440, "height": 900})
            page.goto(f"{url}/#token={get_service_token()}")
            expect(page.get_by_role("option").first).to_be_visible()
            page.evaluate(_TIMING_SCRIPT)
            yield page
            expect(page.locator("#save-status")).to_have_text("Saved")
            page.close()


def _measure_cpu_seconds() -> float:
    """Sum the CPU time of the server, the browser and its driver. It includes saving and prefetching."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def _measure_input(page: Page, name: str, limit_milliseconds: int, send_input: Callable[[int], object]) -> bool:
    """Print the latency of `send_input`, which gets the repetition's index. Returns whether the median is in limit."""
    latencies = []
    start_cpu_seconds = _measure_cpu_seconds()
    for index in range(_REPEAT_COUNT):
        send_input(index)
        latencies.append(page.evaluate("latency"))
    median = statistics.median(latencies)
    cpu_milliseconds = 1000 * (_measure_cpu_seconds() - start_cpu_seconds) / _REPEAT_COUNT
    print(
        f"{name}: median {median:.0f} ms (limit {limit_milliseconds} ms), maximum {max(latencies):.0f} ms; "
        f"{cpu_milliseconds:.0f} ms of CPU time"
    )
    return median <= limit_milliseconds


def _measure_large_image(page: Page) -> list[bool]:
    mouse = page.mouse
    expect(page.get_by_role("option")).to_have_count(np.prod(_LARGE_IMAGE_GRID).item())

    def draw_box(index: int) -> None:
        mouse.move(300 + 20 * index, 300)
        mouse.down()
        mouse.move(315 + 20 * index, 330)
        mouse.up()

    def pan_image(index: int) -> None:
        if not index:
            mouse.down(button="right")
        mouse.move(700 - 20 * index, 400)

    inputs: dict[str, Callable[[int], object]] = {
        "Hover": lambda index: mouse.move(300 + 20 * index, 400),
        "Draw a box": draw_box,
        "Select a box": lambda _: page.keyboard.press("ArrowDown"),
        "Move a box": lambda _: page.keyboard.press("Shift+ArrowRight"),
        "Zoom to full resolution": lambda _: mouse.wheel(0, -55),
        "Pan at full resolution": pan_image,
    }
    return [_measure_input(page, name, _MAX_INPUT_MILLISECONDS, send_input) for name, send_input in inputs.items()]


def _measure_next_image(page: Page, viewing_seconds: float) -> bool:
    def confirm_image(_: int) -> None:
        page.wait_for_timeout(1000 * viewing_seconds)
        page.keyboard.press("Enter")

    return _measure_input(page, "Next image of 12 megapixels", _MAX_NEXT_IMAGE_MILLISECONDS, confirm_image)


def main(viewing_seconds: Annotated[float, typer.Option(help="The time on each image of the review.")] = 1) -> None:
    """Print each latency, and exit with status 1 if a median exceeds its limit."""
    expect.set_options(timeout=_TIMEOUT_MILLISECONDS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_CHROMIUM_ARGUMENTS)
        with _open_review(browser, _LARGE_IMAGE_SIZE, 1) as page:
            results = _measure_large_image(page)
        with _open_review(browser, _REVIEW_IMAGE_SIZE, _REPEAT_COUNT + 1) as page:
            results.append(_measure_next_image(page, viewing_seconds))
    raise typer.Exit(0 if all(results) else 1)


if __name__ == "__main__":
    typer.run(main)
