"""The CPU time and the memory of labeling zip files, Parquet files and videos, with the stub detector.

Each measurement is one process that lists, plans and labels, without Ray. The exit status is 1 if a target is missed.

Usage: python -m benchmarks.sources {archives,video}
"""

import io
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Annotated

import av
import numpy as np
import typer
from numpy.typing import NDArray
from PIL import Image

from benchmarks import stub_detector
from benchmarks.archives import make_image_table, make_parquet, make_video, make_zip
from benchmarks.usage import MIB, get_peak_memory_bytes
from jobs.label.executors.local import LocalExecutor
from prototypes.images.decoding import encode_image

_MIN_RATE_RATIO = 0.8  # Of an archive's rate to a directory's.
_MAX_VIDEO_COST_RATIO = 1.3  # Of sampling a video to decoding all its frames.
_MAX_MEMORY_RATIO = 1.15  # At `_SIZE_FACTOR` times the size.
_SIZE_FACTOR = 10
_BATCH_SIZE = 4
_IMAGE_SIZE = (640, 480)
_DISTINCT_IMAGE_COUNT = 20
_ROW_GROUP_SIZE = 100  # That of Hugging Face's image datasets.
_ONE_ROW_GROUP = "Parquet with one row group"
_VIDEO_SIZE = (1920, 1080)
_FRAME_RATE = 30
_CLIP_SECONDS = 5  # The clip is one group of pictures, which is repeated.
_H264_OPTIONS = {"preset": "veryfast", "b": "8M"}
_VIDEO_NOISE_LEVELS = 6

app = typer.Typer()


@dataclass(frozen=True)
class Usage:
    """The CPU time of one call, and the peak resident memory of its process."""

    cpu_seconds: float
    peak_mib: float


@app.command("archives")
def compare_archives(image_count: Annotated[int, typer.Option("--images", help="Number of images.")] = 10_000) -> None:
    """Label the same JPEGs from a directory, a zip file and a Parquet file, and a tenth of them."""
    small_count = image_count // _SIZE_FACTOR
    usages: dict[str, list[Usage]] = {}
    with tempfile.TemporaryDirectory() as scratch_directory:
        for count in (small_count, image_count):
            for name, path in _write_collections(Path(scratch_directory, str(count)), count).items():
                usages.setdefault(name, []).append(_measure(partial(_label, path)))
    rates = {name: image_count / large.cpu_seconds for name, (_, large) in usages.items()}
    are_met = []
    for name, (small, large) in usages.items():
        rate_ratio = rates[name] / rates["directory"]
        description = f"{name}: {rates[name]:.0f} images per CPU second, {rate_ratio:.0%} of a directory's rate"
        are_met.append(_report(description, rate_ratio >= _MIN_RATE_RATIO))
        if name == _ONE_ROW_GROUP:  # Memory follows the page size, which reaches Arrow's maximum at 1,024 images.
            print(f"       {name}: {large.peak_mib:.0f} MiB")
        else:
            are_met.append(_report_memory(name, small, large))
    raise typer.Exit(0 if all(are_met) else 1)


@app.command("video")
def compare_video(seconds: Annotated[int, typer.Option(help="The video's duration.")] = 300) -> None:
    """Label a 1080p H.264 video at one frame per second, and a tenth of it. Compare with FFmpeg's decoding alone."""
    frames = _generate_frames(_VIDEO_SIZE, _CLIP_SECONDS * _FRAME_RATE, _VIDEO_NOISE_LEVELS)
    clip = make_video(frames, frame_rate=_FRAME_RATE, codec_options=_H264_OPTIONS)
    with tempfile.TemporaryDirectory() as scratch_directory:
        short_video = _repeat_clip(clip, Path(scratch_directory, "short.mp4"), seconds // _SIZE_FACTOR)
        long_video = _repeat_clip(clip, Path(scratch_directory, "long.mp4"), seconds)
        short = _measure(partial(_label, short_video))
        long = _measure(partial(_label, long_video))
        decoding = _measure(partial(_decode_all_frames, long_video))
    ratio = long.cpu_seconds / decoding.cpu_seconds
    description = (
        f"video: {long.cpu_seconds:.1f} CPU seconds for {seconds} s, {ratio:.2f} times FFmpeg's "
        f"{decoding.cpu_seconds:.1f} for decoding it"
    )
    are_met = [_report(description, ratio <= _MAX_VIDEO_COST_RATIO), _report_memory("video", short, long)]
    raise typer.Exit(0 if all(are_met) else 1)


def _report(description: str, is_met: bool) -> bool:
    print("met   " if is_met else "MISSED", description)
    return is_met


def _report_memory(name: str, small: Usage, large: Usage) -> bool:
    description = f"{name}: {small.peak_mib:.0f} MiB, and {large.peak_mib:.0f} MiB at {_SIZE_FACTOR} times the size"
    return _report(description, large.peak_mib <= _MAX_MEMORY_RATIO * small.peak_mib)


def _generate_frames(size: tuple[int, int], frame_count: int, noise_levels: int) -> Iterator[NDArray[np.uint8]]:
    """Pan over a photograph, and add noise from 0 to `noise_levels` - 1. `size` is the width and the height."""
    from skimage.data import coffee

    width, height = size
    scene = np.asarray(Image.fromarray(coffee()).resize((width + 2 * frame_count, height)))
    scene = np.minimum(scene, 256 - noise_levels)
    rng = np.random.default_rng(0)
    for index in range(frame_count):
        yield scene[:, 2 * index : 2 * index + width] + rng.integers(0, noise_levels, (height, width, 1), np.uint8)


def _write_collections(directory: Path, image_count: int) -> dict[str, Path]:
    """Write `image_count` JPEGs in each layout below `directory`, and return the paths by layout."""
    frames = _generate_frames(_IMAGE_SIZE, _DISTINCT_IMAGE_COUNT, noise_levels=1)
    jpegs = [encode_image(Image.fromarray(pixels), "JPEG", quality=75) for pixels in frames]
    # The trailing bytes keep Parquet from storing equal images once.
    files = {f"{index:06d}.jpg": jpeg + b"%d" % index for index, jpeg in zip(range(image_count), cycle(jpegs))}
    paths = {
        "directory": directory / "images",
        "zip": directory / "images.zip",
        "Parquet": directory / "images.parquet",
        _ONE_ROW_GROUP: directory / "one-row-group.parquet",
    }
    paths["directory"].mkdir(parents=True)
    for name, data in files.items():
        (paths["directory"] / name).write_bytes(data)
    table = make_image_table(files)
    paths["zip"].write_bytes(make_zip(files))
    paths["Parquet"].write_bytes(make_parquet(table, row_group_size=_ROW_GROUP_SIZE))
    paths[_ONE_ROW_GROUP].write_bytes(make_parquet(table))
    return paths


def _repeat_clip(clip: bytes, path: Path, seconds: int) -> Path:
    """Write the packets of `clip` to `path` repeatedly, for a duration of `seconds`, and return `path`."""
    with av.open(path, "w") as output:
        with av.open(io.BytesIO(clip), "r") as container:
            stream = output.add_stream_from_template(container.streams.video[0])
        for start_seconds in range(0, seconds, _CLIP_SECONDS):
            with av.open(io.BytesIO(clip), "r") as container:
                for packet in container.demux(video=0):
                    if packet.pts is not None and packet.dts is not None:
                        offset = round(start_seconds / packet.time_base)
                        packet.pts += offset
                        packet.dts += offset
                        packet.stream = stream
                        output.mux(packet)
    return path


def _label(images: Path) -> None:
    summary = stub_detector.label(images, f"{images}-output", batch_size=_BATCH_SIZE, pool_executor=LocalExecutor())
    if summary.errors:
        raise RuntimeError(f"{images}: {summary}")


def _decode_all_frames(video: Path) -> None:
    """Decode with one thread and discard the frames, as `ffmpeg -threads 1 -i VIDEO -f null -` does."""
    with av.open(video, "r") as container:
        container.streams.video[0].codec_context.thread_count = 1
        for _ in container.decode(video=0):
            pass


def _measure(function: Callable[[], None]) -> Usage:
    """Call `function` in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_in_this_process, function).result()


def _measure_in_this_process(function: Callable[[], None]) -> Usage:
    start_seconds = time.process_time()
    function()
    return Usage(time.process_time() - start_seconds, get_peak_memory_bytes(os.getpid()) / MIB)


if __name__ == "__main__":
    app()
