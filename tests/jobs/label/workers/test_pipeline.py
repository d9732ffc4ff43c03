"""Timeouts, memory limits and progress while images are read, decoded and labeled."""

import io
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from PIL import Image

from benchmarks.stub_detector import StubDetections, StubDetector, make_tiny_image
from jobs.label.workers.crash_tracker import CrashTracker
from jobs.label.workers.pipeline import ImageResult, LabelingPipeline
from jobs.label.workers.watchdog import ModelWatchdog
from jobs.sources import SourceSettings, open_image_source
from prototypes.images.decoding import ImageError
from prototypes.images.jpeg import EncodedJpeg
from prototypes.storage import StoragePath, StorageUnavailableError
from tests.jobs.label.collection import read_verified_rows, write_collection
from tests.tools import ROOT, encode_test_image, write_files

TIMEOUT_SECONDS = 1.5


class ImageHandler(BaseHTTPRequestHandler):
    """Serves `server.images`, and withholds the body of a path for which `server.should_stall` is true."""

    def do_HEAD(self):
        data = self.server.images[self.path]
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", f'"{hash(data)}"')
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        if self.server.should_stall(self.path):
            self.server.stalled.set()
            self.server.released.wait()
        with suppress(ConnectionError):
            self.wfile.write(self.server.images[self.path])


@pytest.fixture
def web_server(tmp_path):
    """Serves the 13 images of `web_server.manifest`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), ImageHandler, bind_and_activate=False) as server:
        server.request_queue_size = 64
        server.server_bind()
        server.server_activate()
        server.images = {f"/{number}.png": make_tiny_image(number) for number in range(13)}
        server.should_stall = lambda path: False
        server.stalled = threading.Event()
        server.released = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.manifest = tmp_path / "list.txt"
        server.manifest.write_text("\n".join(server.url + path for path in server.images))
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


def open_source(images, **settings):
    """Open the collection `images` with `settings`. Returns the source, and a new `ImageResult` for each image."""
    output_directory = StoragePath.from_url(images.parent / "out")
    source = open_image_source(StoragePath.from_url(images), SourceSettings(**settings), output_directory)
    tables = source.list_images(StoragePath.from_url(images.parent / "archives"), lambda: None)
    return source, [ImageResult(entry) for table in tables for entry in table.to_pylist()]


def test_replaced_web_image_is_labeled_again(label, web_server, tmp_path):
    label(web_server.manifest, tmp_path / "out")
    web_server.images["/3.png"] = make_tiny_image(30)
    assert label(web_server.manifest, tmp_path / "out").labelled == 1
    assert read_verified_rows(tmp_path / "out").width[f"{web_server.url}/3.png"] == 31


@pytest.mark.slow
def test_stalled_url_becomes_an_error_row(label, web_server, tmp_path):
    web_server.should_stall = lambda path: path == "/5.png"
    label(web_server.manifest, tmp_path / "out", image_timeout=TIMEOUT_SECONDS)
    rows = read_verified_rows(tmp_path / "out")
    assert len(rows) == 13
    assert rows.error.dropna().to_dict() == {f"{web_server.url}/5.png": "reading timed out after 2 s"}


@pytest.mark.slow
def test_source_that_stalls_for_every_image_is_an_outage(web_server):
    source, results = open_source(web_server.manifest, image_timeout=TIMEOUT_SECONDS, retry_timeout=0)
    pipeline = LabelingPipeline(source, StubDetector())
    assert next(pipeline.label_images(results[:1])).error is None
    web_server.should_stall = lambda path: True
    with pytest.raises(StorageUnavailableError, match=r"1\.png: the store keeps failing: timed out"):
        list(pipeline.label_images(results[1:2]))


@pytest.mark.slow
def test_one_interrupt_ends_a_process_with_a_stalled_read(web_server):
    web_server.should_stall = lambda path: True
    script = """
import signal, sys
from jobs.label.workers.pipeline import ImageResult, LabelingPipeline
from jobs.sources import SourceSettings, open_image_source
from prototypes.storage import StoragePath
signal.signal(signal.SIGINT, signal.default_int_handler)
manifest = StoragePath.from_url(sys.argv[1])
source = open_image_source(manifest, SourceSettings(image_timeout=3600), manifest.parent / "out")
image = ImageResult({"path": sys.argv[2], "size": None, "archive": None})
list(LabelingPipeline(source, None).label_images([image]))
"""
    command = [sys.executable, "-c", script, web_server.manifest, f"{web_server.url}/0.png"]
    process = subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL)
    try:
        assert web_server.stalled.wait(120)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
    finally:
        process.kill()


@pytest.mark.slow
def test_decoder_that_hangs_or_raises_gives_an_error_row(label, tmp_path):
    released = threading.Event()

    class UnreliableDetector(StubDetector):
        def decode_image(self, data):
            if data == make_tiny_image(1):
                released.wait()
            if data == make_tiny_image(2):
                raise KeyError("tag")
            return super().decode_image(data)

    images = write_collection(tmp_path / "in", 4)
    try:
        label(images, tmp_path / "out", image_timeout=TIMEOUT_SECONDS, detector_class=UnreliableDetector)
    finally:
        released.set()
    assert read_verified_rows(tmp_path / "out").error.dropna().to_dict() == {
        "001.png": "decoding timed out after 2 s",
        "002.png": "decoding failed: KeyError: 'tag'",
    }


@pytest.mark.parametrize(("limit_bytes", "expected_count"), [(2**30, 4), (1000, 1)])
def test_decoded_images_in_memory_are_limited_in_bytes(tmp_path, monkeypatch, limit_bytes, expected_count):
    monkeypatch.setattr("jobs.label.workers.prefetcher._MAX_DECODED_BYTES", limit_bytes)
    image = encode_test_image(Image.new("RGB", (100, 100)), "JPEG")
    source, results = open_source(write_files(tmp_path / "in", {f"{number}.jpg": image for number in range(4)}))
    references = []
    live_counts = []

    class CountingDetector(StubDetector):
        def decode_image(self, data):
            decoded_image = super().decode_image(data)
            references.append(weakref.ref(decoded_image.pixels))
            return decoded_image

    def count_live_images(batch):
        live_counts.append(sum(reference() is not None for reference in references))

    assert len(list(LabelingPipeline(source, CountingDetector(count_live_images, 4)).label_images(results))) == 4
    assert max(live_counts) == expected_count


def test_page_count_of_a_tiff_reaches_its_result(tmp_path):
    page = Image.new("RGB", (8, 8))
    buffer = io.BytesIO()
    page.save(buffer, "TIFF", save_all=True, append_images=[page, page])
    source, results = open_source(write_files(tmp_path / "in", {"a.tif": buffer.getvalue()}))
    assert [result.page_count for result in LabelingPipeline(source, StubDetector()).label_images(results)] == [3]


def test_progress_counts_the_tiles_of_large_images(tmp_path):
    class TilingDetector(StubDetector):
        def candidates(self, batch, progress):
            for completed_count in (0, 30, 40):
                progress("Tiles", completed_count, 40)
            return super().candidates(batch)

    counts = []
    crash_tracker = CrashTracker(
        lambda stage, completed_count, total_count: counts.append((completed_count, total_count))
    )
    source, results = open_source(write_collection(tmp_path / "in", 2))
    list(LabelingPipeline(source, TilingDetector(), crash_tracker.add_tiles).label_images(results))
    assert counts == [(0, 40), (30, 40), (40, 40), (40, 80), (70, 80), (80, 80)]


def test_each_batch_of_tiles_restarts_the_model_timeout(tmp_path, monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr("jobs.label.workers.watchdog.time", SimpleNamespace(monotonic=lambda: clock.seconds))
    watchdog = ModelWatchdog(10)
    expirations = []

    class TilingDetector(StubDetector):
        def candidates(self, batch, progress):
            for seconds in (9, 9, 11):
                progress("Tiles", 0, 3)
                clock.seconds += seconds
                expirations.append(watchdog.is_expired)
            return super().candidates(batch)

    source, results = open_source(write_collection(tmp_path / "in", 1))
    list(LabelingPipeline(source, TilingDetector(), watchdog=watchdog).label_images(results))
    assert expirations == [False, False, True]
    assert not watchdog.is_expired


def test_next_batch_is_read_and_decoded_while_the_model_runs(tmp_path):
    decoded_images = threading.Semaphore(0)
    waits = []

    class SignalingDetector(StubDetector):
        def decode_image(self, data):
            decoded_images.release()
            return super().decode_image(data)

    def wait_for_two_batches(batch):
        if not waits:
            waits.extend(decoded_images.acquire(timeout=30) for _ in range(64))

    source, results = open_source(write_collection(tmp_path / "in", 100))
    assert len(list(LabelingPipeline(source, SignalingDetector(wait_for_two_batches, 32)).label_images(results))) == 100
    assert all(waits)


def test_jpeg_that_the_device_cannot_decode_gets_the_decoders_message(tmp_path):
    class DeviceDecodingDetector(StubDetector):
        def decode_image(self, data):
            return EncodedJpeg.parse(data)

        def candidates(self, batch, progress):
            if any(image.width == 2 for image in batch):
                raise ImageError("damaged image: bad scan")
            return [StubDetections(image.width, image.height, [], [], []) for image in batch]

    files = {f"{width}.jpg": encode_test_image(Image.new("RGB", (width, 8)), "JPEG") for width in (1, 2, 3)}
    source, results = open_source(write_files(tmp_path / "in", files))
    list(LabelingPipeline(source, DeviceDecodingDetector(batch_size=4)).label_images(results))
    assert [result.error for result in results] == [None, "damaged image: bad scan", None]
    assert results[2].detections.width == 3
