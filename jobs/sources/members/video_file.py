"""An open video file: its container, its video stream, and the timestamps that identify its frames."""

import io
from fractions import Fraction
from typing import Any

import av
from av.stream import Disposition

from jobs.sources.members.stream import ArchiveStream
from prototypes.images.limits import ImageError, check_image_size
from prototypes.storage import StoragePath

# FFmpeg detects the format from the content, and some formats are playlists that would open other files or URLs.
_CONTAINER_OPTIONS = {
    "format_whitelist": "asf,avi,flv,matroska,mov,mpeg,mpegts,mxf,ogg",
    "protocol_whitelist": "none",
}
_BUFFER_BYTES = 2 * 2**20  # The size of a range request.
_RGB_BYTES_PER_PIXEL = 3


class VideoFile:
    """A video file that is read by byte range. Use the container inside `source.raise_storage_errors`.

    Args:
        file: The video.
        file_version: Its version when it was listed.

    Attributes:
        source: The file's bytes.
        container: The demuxer.
        stream: The video stream with the most pixels.
        time_base: The unit of the timestamps, in seconds.
        frame_bytes: The size of one frame as RGB pixels.
        has_presentation_timestamps: If false, packets have only decoding timestamps, and the n-th frame that the
            decoder returns is identified by that of the n-th packet.

    Raises:
        ImageError: The file is not a video that FFmpeg can decode.
        UserError: The file cannot be read, or has changed.
    """

    def __init__(self, file: StoragePath, file_version: str) -> None:
        self.source = ArchiveStream(file, file_version)
        with self.source.raise_storage_errors():
            try:
                reader = io.BufferedReader(self.source, _BUFFER_BYTES)
                self.container = av.open(reader, "r", container_options=dict(_CONTAINER_OPTIONS))
            except (av.FFmpegError, OSError, ValueError) as error:
                raise ImageError(f"{file}: damaged video, or not a video in a known format") from error
        try:
            self.stream = self._select_stream()
        except ImageError as error:
            self.close()
            raise ImageError(f"{file}: {error}") from error
        decoder = self.stream.codec_context
        self.time_base = Fraction(self.stream.time_base.numerator, self.stream.time_base.denominator)
        self.frame_bytes = _RGB_BYTES_PER_PIXEL * decoder.width * decoder.height
        # AVI and ASF store none, and FFmpeg can infer them only for older codecs.
        stores_decoding_order = self.container.format.name in ("avi", "asf")
        self.has_presentation_timestamps = not (stores_decoding_order and decoder.name in ("h264", "hevc"))

    def get_timestamp(self, packet: av.Packet[Any]) -> int | None:
        """Return the timestamp of `packet` in units of `time_base`, or None if it has none."""
        return packet.pts if self.has_presentation_timestamps and packet.pts is not None else packet.dts

    def close(self) -> None:
        """Free the demuxer and the decoder."""
        self.container.close()

    def _select_stream(self) -> av.VideoStream:
        streams = [
            stream for stream in self.container.streams.video if not stream.disposition & Disposition.attached_pic
        ]
        if not streams:
            raise ImageError("the file has no video stream")
        streams = [stream for stream in streams if stream.codec_context is not None]
        if not streams:
            raise ImageError("the video's codec is not supported")
        stream = max(streams, key=lambda stream: stream.codec_context.width * stream.codec_context.height)
        if stream.codec_context.width:  # Otherwise no frame near the start could be parsed.
            check_image_size(stream.codec_context.width, stream.codec_context.height, 0)
        return stream
