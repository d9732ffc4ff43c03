"""Write images as zip files, Parquet files and videos, for the benchmarks and the tests of image sources."""

import io
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from itertools import count
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

HUGGING_FACE_IMAGE_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


def make_zip(files: Mapping[str, bytes], compression: int = zipfile.ZIP_DEFLATED) -> bytes:
    """Return a zip file of `files`, by member name, with the method `compression`."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def make_image_table(files: Mapping[str, bytes], **columns: Any) -> pa.Table:
    """Return a table with `files`, by name, in a Hugging Face column `image`, followed by `columns`."""
    cells = [{"bytes": data, "path": name} for name, data in files.items()]
    return pa.table({"image": pa.array(cells, HUGGING_FACE_IMAGE_TYPE), **columns})


def make_parquet(table: pa.Table, **options: Any) -> bytes:
    """Return a Parquet file of `table`, written with the `options` of `pyarrow.parquet.write_table`."""
    buffer = io.BytesIO()
    pq.write_table(table, buffer, **options)
    return buffer.getvalue()


def make_video(
    frames: Iterable[NDArray[np.uint8]],
    container_format: str = "mp4",
    codec: str = "libx264",
    *,
    frame_rate: int | Fraction = 10,
    pixel_format: str = "yuv420p",
    timestamps: Sequence[int] | None = None,
    rotation: int = 0,
    is_mirrored: bool = False,
    codec_options: Mapping[str, str] | None = None,
    container_options: Mapping[str, str] | None = None,
) -> bytes:
    """Encode a video.

    Args:
        frames: RGB arrays of one shape, [height, width, 3].
        container_format: The name of an FFmpeg muxer.
        codec: The name of an FFmpeg encoder.
        frame_rate: Frames per second.
        pixel_format: The encoder's pixel format.
        timestamps: Of each frame, in units of 1 / `frame_rate` seconds. Default: consecutive.
        rotation: The counterclockwise rotation for display, in degrees.
        is_mirrored: Whether the rotated frame is displayed with left and right exchanged.
        codec_options: The encoder's options.
        container_options: The muxer's options.

    Returns:
        The file's content.
    """
    buffer = io.BytesIO()
    with av.open(buffer, "w", container_format, container_options=dict(container_options or {})) as container:
        stream = container.add_stream(codec, frame_rate, dict(codec_options or {}))
        assert isinstance(stream, av.VideoStream)
        encoder = stream.codec_context
        encoder.pix_fmt = pixel_format
        encoder.thread_count = 1
        if rotation or is_mirrored:
            stream.set_display_rotation(rotation, hflip=is_mirrored)
        for index, (pixels, timestamp) in enumerate(zip(frames, timestamps or count(), strict=False)):
            if index == 0:
                encoder.height, encoder.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = timestamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return buffer.getvalue()
