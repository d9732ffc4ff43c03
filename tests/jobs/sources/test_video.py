"""Frames of videos: which are sampled, and that each has the pixels of a plain, sequential decode."""

import io
import random
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pytest
from av.video.reformatter import Interpolation

from benchmarks.archives import make_video
from benchmarks.stub_detector import make_tiny_image
from jobs.sources.members.video_file import VideoFile
from prototypes.images.decoding import ImageError, decode_image
from prototypes.storage import StoragePath
from tests.jobs.label.collection import fail_if_called, read_verified_rows
from tests.jobs.sources.listing import list_collection, make_frames, open_collection, read_collection
from tests.tools import write_files

EVERY_FRAME = 1000  # A value of `fps`.
H264 = {"g": "12", "sc_threshold": "0", "b_strategy": "0"}
X265 = {"x265-params": "keyint=12:log-level=none:pools=none", "preset": "ultrafast"}
FRAGMENTED = {"movflags": "frag_keyframe+empty_moov"}
# The file name, the container format, the codec, the codec's options and the container's options.
ENCODINGS = {
    "h264": ("a.mp4", "mp4", "libx264", H264, {}),
    "open GOP": ("a.MOV", "mov", "libx264", H264 | {"x264-params": "open-gop=1"}, {}),
    "intra refresh": ("a.mp4", "mp4", "libx264", {"g": "12", "intra-refresh": "1", "bf": "0"}, {}),
    "fragmented": ("a.mp4", "mp4", "libx264", H264, FRAGMENTED),
    "h265": ("a.mkv", "matroska", "libx265", X265, {}),
    "matroska without an index": ("a.mkv", "matroska", "libx264", H264, {"live": "1"}),
    "vp9": ("a.webm", "webm", "libvpx-vp9", {"g": "12", "deadline": "realtime", "cpu-used": "8"}, {}),
    "transport stream": ("a.ts", "mpegts", "libx264", H264, {}),
    "program stream": ("a.mpg", "mpeg", "mpeg2video", {"bf": "2"}, {}),
    "h264 in avi": ("a.avi", "avi", "libx264", H264, {}),
    "mpeg4 in avi": ("a.avi", "avi", "mpeg4", {"bf": "2"}, {}),
    "wmv": ("a.wmv", "asf", "wmv2", {}, {}),
    "flv": ("a.flv", "flv", "libx264", H264, {}),
}


def encode_video(encoding, frame_count=50):
    name, container_format, codec, codec_options, container_options = ENCODINGS[encoding]
    options = {"codec_options": codec_options, "container_options": container_options}
    return name, make_video(make_frames(frame_count), container_format, codec, **options)


def decode_sequentially(data):
    flags = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.BITEXACT
    with av.open(io.BytesIO(data)) as container:
        container.streams.video[0].codec_context.options = {"flags": "+bitexact", "idct": "simple"}
        return [frame.to_ndarray(format="rgb24", interpolation=flags) for frame in container.decode(video=0)]


def list_samples(images, **settings):
    entries, _ = list_collection(images, **settings)
    return [(entry["video_frame_index"], round(entry["video_timestamp"], 3)) for entry in entries.values()]


def read_frames(images, **settings):
    """Return the pixels, or else the error message, of each frame by its index."""
    source, entries = open_collection(images, **settings)
    frames = {}
    for entry in entries.values():
        try:
            frames[entry["video_frame_index"]] = decode_image(source.read_image(entry)).pixels
        except ImageError as error:
            frames[entry["video_frame_index"]] = str(error)
    return frames


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_frames_read_in_any_order_equal_a_sequential_decode(tmp_path, encoding):
    name, data = encode_video(encoding)
    expected_frames = decode_sequentially(data)
    source, entries = open_collection(write_files(tmp_path, {name: data}) / name, fps=EVERY_FRAME)
    entries = list(entries.values())
    assert [entry["video_frame_index"] for entry in entries] == list(range(50))
    assert [entry["video_timestamp"] for entry in entries] == pytest.approx(np.arange(50) / 10)
    requests = entries + entries[::7] + random.Random(0).sample(entries, 25)
    with ThreadPoolExecutor(4) as pool:
        contents = [*map(source.read_image, requests), *pool.map(source.read_image, requests)]
    for entry, content in zip(requests * 2, contents, strict=True):
        assert np.array_equal(decode_image(content).pixels, expected_frames[entry["video_frame_index"]]), entry


@pytest.mark.parametrize(
    ("frame_rate", "timestamps", "fps", "expected_samples"),
    [
        (10, range(25), 1, [(0, 0), (10, 1), (20, 2)]),
        (10, range(25), 0.5, [(0, 0), (20, 2)]),
        (10, range(50, 53), 1, [(0, 0)]),
        (30, range(4), 30, [(0, 0), (1, 0.033), (2, 0.067), (3, 0.1)]),
        (30, range(22), 3, [(0, 0), (10, 0.333), (20, 0.667)]),
        (Fraction(30000, 1001), range(61), 1, [(0, 0), (30, 1.001), (60, 2.002)]),
        (10, [0, 1, 2, 13, 14, 57, 58, 60], 1, [(0, 0), (3, 1.3), (5, 5.7), (7, 6)]),
    ],
)
def test_first_frame_of_each_interval_is_sampled(tmp_path, frame_rate, timestamps, fps, expected_samples):
    frames = make_frames(len(timestamps))
    for name, container_format in {"a.mp4": "mp4", "a.mkv": "matroska"}.items():
        data = make_video(frames, container_format, frame_rate=frame_rate, timestamps=timestamps)
        assert list_samples(write_files(tmp_path, {name: data}) / name, fps=fps) == expected_samples
        pixels = list(read_frames(tmp_path / name, fps=fps).values())
        assert np.array_equal(pixels, np.array(decode_sequentially(data))[[index for index, _ in expected_samples]])


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_frame_is_upright(tmp_path, rotation, is_mirrored):
    [pixels] = make_frames(1)
    data = make_video([pixels], "mov", "png", pixel_format="rgb24", rotation=rotation, is_mirrored=is_mirrored)
    expected = np.rot90(pixels, rotation // 90)
    frames = read_frames(write_files(tmp_path, {"a.mov": data}))
    assert np.array_equal(frames[0], expected[:, ::-1] if is_mirrored else expected)


@pytest.mark.parametrize("encoding", ["fragmented", "matroska without an index", "transport stream", "h264 in avi"])
def test_cut_recording_keeps_its_intact_frames(tmp_path, encoding):
    name, data = encode_video(encoding)
    expected_frames = decode_sequentially(data)
    frames = read_frames(write_files(tmp_path, {name: data[: len(data) * 3 // 4]}))
    intact_frames = {index: pixels for index, pixels in frames.items() if not isinstance(pixels, str)}
    assert list(intact_frames)[:2] == [0, 10]
    assert all(np.array_equal(pixels, expected_frames[index]) for index, pixels in intact_frames.items())


@pytest.mark.parametrize(("name", "container_format"), [("a.mkv", "matroska"), ("a.avi", "avi")])
def test_truncated_video_ends_with_an_error_row_that_the_whole_file_replaces(label, tmp_path, name, container_format):
    data = make_video(make_frames(80), container_format, "mpeg4")
    images = write_files(tmp_path / "in", {name: data[: len(data) * 2 // 3]})
    label(images, tmp_path / "out")
    rows = read_verified_rows(tmp_path / "out")
    assert list(rows.status[:3]) == ["ok"] * 3
    assert rows.error.iloc[-1] == "damaged video: the file ends here, before its declared duration"
    label(write_files(images, {name: data}), tmp_path / "out")
    assert list(read_verified_rows(tmp_path / "out").status) == ["ok"] * 8


def remux_with_audio(data, path, audio_seconds, **container_options):
    """Write the video `data` to `path`, with a silent audio stream before its video stream."""
    with av.open(io.BytesIO(data)) as source, av.open(path, "w", container_options=container_options) as target:
        audio_stream = target.add_stream("aac", 8000, layout="mono")
        video_stream = target.add_stream_from_template(source.streams.video[0])
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio_seconds), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        silence.pts = 0
        target.mux([*audio_stream.encode(silence), *audio_stream.encode()])
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = video_stream
                target.mux(packet)
    return path


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_longer_audio_stream_is_no_sign_of_truncation(tmp_path, name):
    _, data = encode_video("h264", 25)
    frames = read_frames(remux_with_audio(data, tmp_path / name, audio_seconds=9))
    assert np.array_equal(list(frames.values()), decode_sequentially(data)[::10])


def test_truncated_mp4_with_its_index_first_ends_with_an_error(tmp_path):
    _, data = encode_video("h264", 80)
    video = remux_with_audio(data, tmp_path / "a.mp4", audio_seconds=8, movflags="faststart")
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 3 // 4])
    frames = list(read_frames(video).values())
    assert np.array_equal(frames[:3], decode_sequentially(data)[:30:10])
    assert "the file ends here" in frames[-1]


def test_frames_that_an_edit_list_hides_are_not_counted(tmp_path):
    data = make_video(make_frames(30), timestamps=range(-5, 25), codec_options=H264)
    expected_frames = decode_sequentially(data)
    assert len(expected_frames) == 25
    frames = read_frames(write_files(tmp_path, {"a.mp4": data}))
    assert list(frames) == [0, 10, 20]
    assert np.array_equal(list(frames.values()), expected_frames[::10])


def test_damaged_packet_fails_only_the_frames_up_to_the_next_keyframe(tmp_path):
    name, data = encode_video("h264")
    expected_frames = decode_sequentially(data)
    with av.open(io.BytesIO(data)) as container:
        packet = list(container.demux())[17]
        damaged_data = data[: packet.pos + 8] + bytes(packet.size - 8) + data[packet.pos + packet.size :]
    frames = read_frames(write_files(tmp_path, {name: damaged_data}), fps=EVERY_FRAME)
    failed_indices = {index for index, pixels in frames.items() if isinstance(pixels, str)}
    assert set(range(20, 24)) <= failed_indices <= set(range(13, 24))
    assert all(np.array_equal(frames[index], expected_frames[index]) for index in set(range(50)) - failed_indices)


def test_restarting_timestamps_end_the_video_with_an_error(tmp_path):
    name, data = encode_video("transport stream", 25)
    frames = read_frames(write_files(tmp_path, {name: data * 2}))
    assert "timestamps restart" in frames.pop(30)
    assert np.array_equal(list(frames.values()), decode_sequentially(data)[::10])


def test_file_that_is_no_video_gets_a_final_error_row(label, tmp_path):
    _, data = encode_video("h264", 15)
    playlist = b"ffconcat version 1.0\nfile good.mp4\n"
    files = {"good.mp4": data, "empty.mp4": b"", "no index.mp4": data[:1500], "playlist.mp4": playlist}
    label(write_files(tmp_path / "in", files), tmp_path / "out")
    rows = read_verified_rows(tmp_path / "out")
    assert list(rows.query("status == 'ok'").video_path) == ["good.mp4"] * 2
    errors = rows.query("status == 'error'").set_index("video_path").error.to_dict()
    assert errors == dict.fromkeys(files.keys() - {"good.mp4"}, "damaged video, or not a video in a known format")
    assert label(tmp_path / "in", tmp_path / "out", fail_if_called).labelled == 0
    assert len(list(tmp_path.glob("out/manifest/*.parquet"))) == 1


def test_metadata_that_is_not_utf8_is_ignored(tmp_path):
    _, data = encode_video("h264", 3)
    images = write_files(tmp_path, {"a.mp4": data.replace(b"VideoHandler", b"Vid\xe9oHandler")})
    assert list(read_collection(images)) == ["a.mp4/a_000000.png"]


def test_video_added_to_images_is_labeled_and_a_higher_rate_adds_frames(label, tmp_path):
    images = write_files(tmp_path / "in", {"a.png": make_tiny_image(1)})
    label(images, tmp_path / "out")
    write_files(images, {"day 1/clip.v2.mp4": encode_video("h264", 15)[1]})
    assert label(images, tmp_path / "out", fps=0).labelled == 0
    assert label(images, tmp_path / "out").labelled == 2
    assert label(images, tmp_path / "out", fps=2).labelled == 1
    rows = read_verified_rows(tmp_path / "out")[["video_path", "video_frame_index", "video_timestamp"]]
    assert rows.loc["a.png"].isna().all()
    assert rows.loc["day 1/clip.v2.mp4/clip.v2_000005.png"].tolist() == ["day 1/clip.v2.mp4", 5, 0.5]
    assert list_collection(images, fps=0)[1] == {".mp4 files": 1}


def test_shard_reads_only_its_part_of_a_long_video(tmp_path, monkeypatch):
    data = make_video(make_frames(600), "mp4", "mpeg4", codec_options={"g": "10", "b": "2M", "qmax": "2"})
    source, entries = open_collection(write_files(tmp_path, {"a.mp4": data}))
    byte_counts = []
    read = StoragePath.read

    def read_and_count(file, start, end):
        byte_counts.append(end - start)
        return read(file, start, end)

    monkeypatch.setattr(StoragePath, "read", read_and_count)
    monkeypatch.setattr(f"{VideoFile.__module__}._BUFFER_BYTES", 2**10)
    for entry in list(entries.values())[40:43]:
        source.read_image(entry)
    assert 0 < sum(byte_counts) < len(data) / 3
