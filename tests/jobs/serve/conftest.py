import os
import subprocess
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import httpx2
import psutil
import pytest

from jobs.demo import read_sample_image
from jobs.serve import build_scheduler
from tests.jobs.serve.browser import open_page
from tests.jobs.serve.stub_service import StubService
from tests.tools import DEVIT


class MockServer(ThreadingHTTPServer):
    """A loopback server. `responses` maps a path to (status, headers, body); `requests` has (path, Authorization)."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _MockHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.responses = {}
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Ignore disconnects, which some tests cause."""


class _MockHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.path, self.headers.get("Authorization")))
        status, headers, body = self.server.responses.get(self.path, (404, {}, b""))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_server():
    with MockServer() as server:
        yield server


@pytest.fixture
def other_server():
    with MockServer() as server:
        yield server


class SampleImage(NamedTuple):
    image: bytes
    detections: list[dict]  # Those of `Detector.detect`.


@dataclass
class RunningService:
    """A `devit serve` process."""

    url: str
    page_url: str
    token_file: Path
    token: str
    bank_directory: Path
    process: psutil.Process
    mock_server: MockServer  # The mock Label Studio. Its /photos is an allowed URL prefix.

    def find_process(self, title):
        """Find the Ray worker whose process title contains `title`."""
        for child in self.process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if title in " ".join(child.cmdline()):
                    return child
        pytest.fail(f"no process has the title {title}")


@pytest.fixture(autouse=True)
def isolate_token(monkeypatch, tmp_path_factory):
    """Keep the tests from using the developer's token."""
    monkeypatch.delenv("DEVIT_TOKEN", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture(scope="package")
def service(bank, tmp_path_factory):
    """`devit serve` with one detection replica and a generated token, as a user starts and stops it."""
    directory = tmp_path_factory.mktemp("service")
    token_file = directory / "state/devit/token"
    with MockServer() as mock_server:
        for path in ("/photos/coins.png", "/data/upload/1/coins.png"):
            mock_server.responses[path] = (200, {}, read_sample_image("coins.png"))
        mock_server.responses["/api/token/refresh/"] = (200, {"Content-Type": "application/json"}, b'{"access": "a"}')
        options = ["--port", "0", "--max-replicas", "1", "--threads", "1", "--queue", "5"]
        options += ["--bank", bank, "--allow-url", f"{mock_server.url}/photos", "--label-studio", mock_server.url]
        environment = {"DEVIT_TOKEN": "", "LABEL_STUDIO_API_KEY": "a.personal.token"}
        environment["XDG_STATE_HOME"] = str(directory / "state")
        with (directory / "log").open("w") as log:
            process = psutil.Popen(
                [DEVIT, "serve", *options],
                cwd=directory,
                env=os.environ | environment,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        try:
            line = next((line for line in process.stdout if line.startswith(b"Serving at ")), None)
            assert line, (directory / "log").read_text()
            url = line.decode().split()[-1]
            page_url = process.stdout.readline().decode().split()[-1]
            token = token_file.read_text()
            threading.Thread(target=process.stdout.read, daemon=True).start()
            yield RunningService(url, page_url, token_file, token, directory / "devit-banks", process, mock_server)
            children = process.children(recursive=True)
        finally:
            process.terminate()
            status = process.wait(120)
    assert status == 0
    _, running_children = psutil.wait_procs(children, 30)
    assert not [child for child in running_children if child.status() != psutil.STATUS_ZOMBIE]
    assert token not in (directory / "log").read_text()


@pytest.fixture(scope="package")
def client(service):
    with httpx2.Client(
        base_url=service.url, headers={"Authorization": f"Bearer {service.token}"}, timeout=300
    ) as http_client:
        yield http_client


@pytest.fixture(scope="package")
def coins(detector):
    image = read_sample_image("coins.png")
    return SampleImage(image, detector.detect(image).records())


@pytest.fixture(scope="package")
def assert_same_detections():
    def compare_detections(actual, expected):
        assert expected
        assert [detection["label"] for detection in actual] == [detection["label"] for detection in expected]
        for detection, expected_detection in zip(actual, expected, strict=True):
            assert detection["box"] == pytest.approx(expected_detection["box"], abs=0.01)
            assert detection["score"] == pytest.approx(expected_detection["score"], abs=1e-4)

    return compare_detections


@pytest.fixture
def stub_service(tmp_path, monkeypatch):
    monkeypatch.setattr(build_scheduler, "HEARTBEAT_SECONDS", 0.05)
    service = StubService(tmp_path / "banks")
    with service.client:
        yield service
    service.stop()


@pytest.fixture
def page(browser):
    with open_page(browser) as browser_page:
        yield browser_page
