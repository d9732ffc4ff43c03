"""Choose the frames of a video to label. The file is demuxed once, without decoding, to learn each frame's time."""

import posixpath
from array import array
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from devit_model.errors import UserError
from jobs.sources.files import LISTING_SCHEMA
from jobs.sources.indexes import Archive, ArchiveIndex
from jobs.sources.members.locators import get_archive_format, make_member_version
from prototypes.images.limits import ImageError
from prototypes.storage import StorageUnavailableError

if TYPE_CHECKING:
    from jobs.sources.members.video_file import VideoFile

_ROUNDING_SECONDS = 0.001  # Matroska rounds timestamps to milliseconds.
_DURATION_TOLERANCE_SECONDS = 1.0
_MAX_BACKWARD_STEP_SECONDS = 0.5  # Of decoding timestamps. A larger step is a restart, as in concatenated files.


@dataclass(frozen=True)
class _Timeline:
    """The frames of a video.

    Attributes:
        timestamps: Of each frame that a player shows, ascending, in the stream's time base.
        keyframes: For each of those frames, the timestamp of the last keyframe at or before it.
        seconds: The time of each of those frames since the first.
        defect: Why the frames after these could not be indexed, or None if there are none.
    """

    timestamps: NDArray[np.int64]
    keyframes: NDArray[np.int64]
    seconds: NDArray[np.float64]
    defect: str | None


def is_video_name(path: str) -> bool:
    """Return whether the file `path` has a video extension and is not hidden."""
    return get_archive_format(path) == "video"


def sample_frames(video: Archive, fps: float, keep_going: bool) -> ArchiveIndex:
    """List the first frame of each interval of 1 / `fps` seconds that has a frame.

    Args:
        video: The file.
        fps: The number of intervals per second.
        keep_going: An unavailable store makes the video unreadable, instead of failing the listing.

    Returns:
        One entry per sampled frame. A part of the video that cannot be indexed gets one entry, which fails to read.

    Raises:
        StorageUnavailableError: The store keeps failing, and `keep_going` is not set.
    """
    from jobs.sources.members.video import UNREADABLE  # Loads FFmpeg.
    from jobs.sources.members.video_file import VideoFile

    try:
        with closing(VideoFile(video.file, video.version)) as video_file, video_file.source.raise_storage_errors():
            timeline = _read_timeline(video_file)
    except UserError as error:
        if isinstance(error, StorageUnavailableError) and not keep_going:
            raise
        entries = pa.Table.from_pylist([_make_entry(video, 0, 0, UNREADABLE)], LISTING_SCHEMA)
        return ArchiveIndex(entries, is_final=isinstance(error, ImageError))
    seconds = timeline.seconds
    rows = [
        _make_entry(video, frame_index, seconds[frame_index], str(timeline.keyframes[frame_index]))
        | {"offset": timeline.timestamps[frame_index], "size": video_file.frame_bytes}
        for frame_index in _select_frames(seconds, fps).tolist()
    ]
    if not rows:
        rows.append(_make_entry(video, 0, 0, UNREADABLE))
    elif timeline.defect:
        rows.append(_make_entry(video, *_predict_next_sample(seconds, fps), timeline.defect))
    return ArchiveIndex(pa.Table.from_pylist(rows, LISTING_SCHEMA))


def _make_entry(video: Archive, frame_index: int, seconds: float, locator: str) -> dict[str, object]:
    stem = posixpath.splitext(posixpath.basename(video.path))[0]
    return {
        "path": f"{video.path}/{stem}_{frame_index:06d}.png",
        "size": 0,
        "version": make_member_version(video.version, locator),
        "archive": video.path,
        "video_path": video.path,
        "video_frame_index": frame_index,
        "video_timestamp": seconds,
    }


def _get_interval_indices(seconds: NDArray[np.float64], fps: float) -> NDArray[np.float64]:
    return np.floor((seconds + _ROUNDING_SECONDS) * fps)


def _select_frames(seconds: NDArray[np.float64], fps: float) -> NDArray[np.intp]:
    """Return the index of the first frame in each interval, given the ascending times `seconds`."""
    return np.flatnonzero(np.diff(_get_interval_indices(seconds, fps), prepend=-1))


def _predict_next_sample(seconds: NDArray[np.float64], fps: float) -> tuple[int, float]:
    """Extrapolate the index and the time of the sample after `seconds`, so that a repaired file replaces its row."""
    next_seconds = float(_get_interval_indices(seconds[-1:], fps)[0] + 1) / fps
    frame_seconds = seconds[-1] / (len(seconds) - 1) if len(seconds) > 1 else next_seconds
    return max(len(seconds), int(np.ceil((next_seconds - _ROUNDING_SECONDS) / frame_seconds))), next_seconds


def _read_timeline(video: VideoFile) -> _Timeline:
    import av

    from jobs.sources.members.video import DISCONTINUOUS, TRUNCATED

    timestamps = array("q")
    keyframes = array("q")
    last_packets = {}  # By stream.
    packet_count = 0
    last_dts = None
    max_backward_step = _MAX_BACKWARD_STEP_SECONDS / video.time_base
    stream_index = video.stream.index
    defect = None
    try:
        for packet in video.container.demux():
            timestamp = video.get_timestamp(packet)
            if timestamp is None:
                continue
            last_packets[packet.stream_index] = packet
            if packet.stream_index != stream_index:
                continue
            if packet.dts is not None:
                if last_dts is not None and packet.dts < last_dts - max_backward_step:
                    defect = DISCONTINUOUS
                    break
                last_dts = packet.dts
            packet_count += 1
            if packet.is_keyframe:
                keyframes.append(timestamp)
            if not packet.is_discard:  # An edit list hides a discarded frame.
                timestamps.append(timestamp)
    except av.FFmpegError:
        defect = TRUNCATED
    frame_timestamps = np.unique(np.array(timestamps, np.int64))
    keyframe_timestamps = np.unique(np.array(keyframes, np.int64))
    keyframe_indices = keyframe_timestamps.searchsorted(frame_timestamps, "right") - 1
    is_decodable = keyframe_indices >= 0  # A stream that was cut may begin before its first keyframe.
    frame_timestamps = frame_timestamps[is_decodable]
    seconds = (frame_timestamps - frame_timestamps[:1]) * float(video.time_base.numerator) / video.time_base.denominator
    end_times = (((packet.pts or 0) + (packet.duration or 0)) * packet.time_base for packet in last_packets.values())
    end_seconds = float(max(end_times, default=0)) + np.diff(seconds).max(initial=0)
    if not defect and _is_truncated(video, packet_count, end_seconds):
        defect = TRUNCATED
    return _Timeline(frame_timestamps, keyframe_timestamps[keyframe_indices[is_decodable]], seconds, defect)


def _is_truncated(video: VideoFile, packet_count: int, end_seconds: float) -> bool:
    """Compare the `packet_count` of the video stream, or the latest time `end_seconds` of any, with the header."""
    import av

    container = video.container
    if container.format.name.startswith("mov"):
        return packet_count < len(video.stream.index_entries)
    if container.format.name == "avi":  # FFmpeg scales the duration by the size of the file.
        declared_seconds = float(video.stream.frames * video.time_base)
    elif container.duration_estimation_method == "stream":
        declared_seconds = (container.duration or 0) / av.time_base
    else:
        return False
    return end_seconds + _DURATION_TOLERANCE_SECONDS < declared_seconds
