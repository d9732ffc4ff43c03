"""Decode single frames of a video. Consecutive requests continue decoding, and others seek to a keyframe."""

import heapq
import math
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from threading import BoundedSemaphore, Condition
from typing import Any

import av
import numpy as np
from av.stream import Discard
from av.video.frame import PictureType
from av.video.reformatter import Interpolation, VideoReformatter

from devit_model.errors import UserError
from jobs.sources.members.video_file import VideoFile
from prototypes.images.limits import MAX_PIXELS, ImageError
from prototypes.storage import StoragePath

# The locators of entries that stand for the part of a video that could not be indexed.
UNREADABLE = "unreadable"
TRUNCATED = "truncated"
DISCONTINUOUS = "discontinuous"
_DEFECT_MESSAGES = {
    UNREADABLE: "damaged video: no frame could be indexed",
    TRUNCATED: "damaged video: the file ends here, before its declared duration",
    DISCONTINUOUS: "damaged video: its timestamps restart here; remux it with `ffmpeg -i INPUT -c copy OUTPUT.mkv`",
}
_DAMAGED_FRAME_MESSAGE = "damaged video: this frame, or one that it depends on, cannot be decoded"

_MAX_THREAD_COUNT = 4  # Of one decoder.
_DECODER_SLOTS = BoundedSemaphore(4)  # Bounds the memory for reference frames, which reading threads would multiply.
_REORDER_SECONDS = 0.002  # Threads that were started in order may arrive in another order within this time.
_MAX_HELD_FRAMES = 8
_MAX_REORDERED_FRAMES = 16  # The limit of H.264 and H.265.
_RECOVERY_SECONDS = 10  # A stream with intra refresh yields frames only some time after a keyframe.
_SEEK_MARGINS_SECONDS = (0, 1, 10)  # A seek in a container without an index may land after its target.
# Identical results on every processor, so that a frame's hash does not depend on the machine.
_DECODER_OPTIONS: dict[str, Any] = {"flags": "+bitexact", "idct": "simple", "max_pixels": str(MAX_PIXELS)}
_CONVERSION_FLAGS = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.BITEXACT


class _FrameError(Exception):
    """The requested frame is missing from the decoder's output, or depends on damaged data."""


class FrameReader:
    """Reads the frames of one video, from any thread. It opens the file on the first read.

    Args:
        file: The video.
        file_version: Its version when it was indexed.
    """

    def __init__(self, file: StoragePath, file_version: str) -> None:
        self._file = file
        self._file_version = file_version
        self._condition = Condition()
        self._waiting_timestamps: list[int] = []  # A heap.
        self._is_decoding = False
        self._decoder: _Decoder | None = None
        self._first_damaged_timestamps: dict[int, int] = {}  # By keyframe.

    def read_frame(self, timestamp: int | None, locator: str) -> bytes:
        """Decode one frame.

        Args:
            timestamp: The frame's timestamp, in the stream's time base. None for a part that could not be indexed.
            locator: The timestamp of the last keyframe at or before it, or else the name of the defect.

        Returns:
            The upright frame as a binary PPM file.

        Raises:
            ImageError: The frame is damaged.
            UserError: The file cannot be read, or has changed.
        """
        if timestamp is None:
            VideoFile(self._file, self._file_version).close()  # Raises the cause, if the file cannot be opened.
            raise ImageError(f"{self._file}: {_DEFECT_MESSAGES[locator]}")
        keyframe = int(locator)
        with self._lock_in_order(timestamp), _DECODER_SLOTS:
            if timestamp < self._first_damaged_timestamps.get(keyframe, math.inf):
                # Threads report errors late, so only a failure of a new decoder with one thread is final.
                for is_last_attempt in (False, True):
                    try:
                        self._decoder = self._decoder or _Decoder(self._file, self._file_version, is_last_attempt)
                        return self._decoder.read_frame(timestamp, keyframe)
                    except _FrameError:
                        self.close()
                    except UserError:
                        self.close()
                        raise
                self._first_damaged_timestamps[keyframe] = timestamp
        raise ImageError(f"{self._file}: {_DAMAGED_FRAME_MESSAGE}")

    def close(self) -> None:
        """Free the decoder. No other thread's read may be in progress."""
        if self._decoder:
            self._decoder.close()
        self._decoder = None

    @contextmanager
    def _lock_in_order(self, timestamp: int) -> Iterator[None]:
        """Admit one thread at a time, the lowest `timestamp` first: a step back would decode from a keyframe again."""
        with self._condition:
            heapq.heappush(self._waiting_timestamps, timestamp)
            if len(self._waiting_timestamps) == 1:
                self._condition.wait(_REORDER_SECONDS)
            self._condition.wait_for(lambda: not self._is_decoding and self._waiting_timestamps[0] == timestamp)
            heapq.heappop(self._waiting_timestamps)
            self._is_decoding = True
        try:
            yield
        finally:
            with self._condition:
                self._is_decoding = False
                self._condition.notify_all()


class _Decoder:
    """A position in a video. With `is_conservative` it uses one thread, and starts well before a keyframe."""

    def __init__(self, file: StoragePath, file_version: str, is_conservative: bool) -> None:
        self._file = file
        self._file_version = file_version
        self._is_conservative = is_conservative
        self._video = self._open_video()
        self._reformatter = VideoReformatter()
        self._display_matrix: tuple[int, ...] | None = None
        self._frames: Iterator[av.VideoFrame] = iter(())
        self._is_at_start = True
        self._target = 0
        self._keyframe = 0
        self._last_frame_timestamp: float = math.inf
        self._last_packet_timestamp: float = -math.inf  # The highest that the decoder has received.

    def read_frame(self, timestamp: int, keyframe: int) -> bytes:
        """Return the frame at `timestamp` as a PPM file, or raise `_FrameError`. Decoding starts at `keyframe`."""
        self._target = timestamp
        self._keyframe = keyframe
        try:
            try:
                if timestamp <= self._last_frame_timestamp or keyframe > self._last_packet_timestamp:
                    self._frames = self._hold_b_frames(self._decode_packets(self._seek(keyframe)))
                frame = next(
                    (frame for frame in self._frames if frame.pts is not None and frame.pts >= timestamp), None
                )
            finally:
                self._video.source.raise_error()
            if frame is None or frame.pts != timestamp:
                raise _FrameError
            self._last_frame_timestamp = timestamp
            return self._convert_frame(frame)
        except av.FFmpegError as error:
            raise _FrameError from error

    def close(self) -> None:
        self._frames = iter(())
        self._video.close()

    def _open_video(self) -> VideoFile:
        video = VideoFile(self._file, self._file_version)
        for stream in video.container.streams:
            if stream.index != video.stream.index:
                stream.discard = Discard.all
        codec = video.stream.codec_context
        codec.options = dict(_DECODER_OPTIONS)
        codec.thread_type = "FRAME"
        codec.thread_count = 1 if self._is_conservative else min(_MAX_THREAD_COUNT, os.process_cpu_count() or 1)
        return video

    def _seek(self, keyframe: int) -> Iterator[av.Packet[Any]]:
        """Return the packets from `keyframe` on or, for a conservative decoder, from an earlier keyframe."""
        self._last_packet_timestamp = -math.inf
        ticks_per_second = math.ceil(1 / self._video.time_base)
        start = keyframe - (_RECOVERY_SECONDS * ticks_per_second if self._is_conservative else 0)
        if not self._is_at_start or start > (self._video.stream.start_time or 0):
            for margin_seconds in _SEEK_MARGINS_SECONDS:
                try:
                    self._video.container.seek(start - margin_seconds * ticks_per_second, stream=self._video.stream)
                except av.FFmpegError:
                    continue
                if packets := self._skip_to_keyframe(keyframe):
                    return packets
            self._video.source.raise_error()
            self._video.close()
            self._video = self._open_video()
        if packets := self._skip_to_keyframe(keyframe):
            return packets
        raise _FrameError

    def _skip_to_keyframe(self, keyframe: int) -> Iterator[av.Packet[Any]] | None:
        """Return the packets for `_seek` from the demuxer's position, or None if that is after `keyframe`."""
        self._is_at_start = False
        packets = self._video.container.demux(self._video.stream)
        for packet in packets:
            timestamp = self._video.get_timestamp(packet)
            if timestamp is None or not packet.is_keyframe:
                continue
            if timestamp > keyframe:
                break
            if timestamp == keyframe or self._is_conservative:
                return chain([packet], packets)
        return None

    def _decode_packets(self, packets: Iterator[av.Packet[Any]]) -> Iterator[av.VideoFrame]:
        """Yield frames in presentation order. Damage at or after the requested keyframe raises `_FrameError`."""
        video = self._video
        codec = video.stream.codec_context
        can_skip_frames = codec.name == "h264" and video.has_presentation_timestamps
        packet_timestamps: deque[int | None] = deque(maxlen=_MAX_REORDERED_FRAMES + 2 * _MAX_THREAD_COUNT)
        for packet in packets:
            timestamp = video.get_timestamp(packet)
            if timestamp is not None:
                self._last_packet_timestamp = max(self._last_packet_timestamp, timestamp)
                packet_timestamps.append(timestamp)
            if can_skip_frames:  # No frame depends on a non-reference frame, and about half of all frames are such.
                codec.skip_frame = "NONREF" if timestamp is not None and timestamp < self._target else "DEFAULT"
            try:
                frames = codec.decode(packet)
            except av.FFmpegError:
                if self._is_conservative and self._last_packet_timestamp < self._keyframe:
                    continue
                raise
            for frame in frames:
                if not video.has_presentation_timestamps:
                    frame.pts = packet_timestamps.popleft() if packet_timestamps else None
                elif frame.pts is None:
                    frame.pts = frame.best_effort_timestamp
                if (frame.is_corrupt or frame.decode_error_flags) and (frame.pts or 0) >= self._keyframe:
                    raise _FrameError
                yield frame

    @staticmethod
    def _hold_b_frames(frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
        """Delay each B-frame until the later frame that it depends on has been checked for damage."""
        held_frames: deque[av.VideoFrame] = deque()
        for frame in frames:
            held_frames.append(frame)
            while len(held_frames) > (_MAX_HELD_FRAMES if frame.pict_type == PictureType.B else 0):
                yield held_frames.popleft()
        yield from held_frames

    def _convert_frame(self, frame: av.VideoFrame) -> bytes:
        """Convert `frame` to RGB, apply the video's rotation and reflection, and prepend a PPM header."""
        if self._display_matrix is None:  # Read once: `side_data` creates a reference cycle, which retains the frame.
            side_data = frame.side_data.get("DISPLAYMATRIX")
            self._display_matrix = (1, 0, 0, 0, 1) if side_data is None else tuple(memoryview(side_data).cast("i"))
        rgb_frame = self._reformatter.reformat(frame, format="rgb24", interpolation=_CONVERSION_FLAGS, threads=1)
        pixels = rgb_frame.to_ndarray()  # [height, width, 3]
        a, b, _, c, d = self._display_matrix[:5]  # The displayed position is (a·x + c·y, b·x + d·y).
        if abs(b) > abs(a):
            pixels = pixels.transpose(1, 0, 2)[:: _get_step(b), :: _get_step(c)]
        else:
            pixels = pixels[:: _get_step(d), :: _get_step(a)]
        header = f"P6\n{pixels.shape[1]} {pixels.shape[0]}\n255\n".encode()
        return b"".join([header, np.ascontiguousarray(pixels).data])


def _get_step(coefficient: int) -> int:
    return -1 if coefficient < 0 else 1
