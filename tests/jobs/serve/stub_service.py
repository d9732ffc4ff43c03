"""The service's ASGI application on a real socket, with stub replicas: no model and no Ray."""

import asyncio
import json
import threading
from collections import Counter
from contextlib import ExitStack

import httpx2
import numpy as np
import safetensors.numpy

from benchmarks.stub_detector import RUN
from jobs.editor.running import run_application
from jobs.serve.api.app import create_app
from jobs.serve.api.state import AppState
from jobs.serve.messages import BuildProgress, BuildResult, DetectResult
from jobs.serve.settings import ServiceSettings
from jobs.serve.sockets import open_listener
from jobs.serve.tokens import AccessToken
from prototypes.bank.header import METADATA_KEY, read_header
from prototypes.bank.schema import ClassRecord, Header, ValidationReport
from prototypes.storage import StoragePath

TOKEN = "0123456789abcdef"
CALIBRATED_THRESHOLD = 0.5


def make_stub_bank(example_counts, is_fitted=False):
    """Serialize a bank file with valid metadata for `example_counts`, by class, and no real tensors."""
    classes = [
        ClassRecord(name=name, examples=count, threshold=CALIBRATED_THRESHOLD) for name, count in example_counts.items()
    ]
    report = ValidationReport(effort=1 if is_fitted else None)
    header = Header(kind="bank", model=RUN.model, classes=classes, validation_report=report)
    return safetensors.numpy.save({"stub": np.zeros(1)}, {METADATA_KEY: header.model_dump_json()})


class StubReplicas:
    """Implements `ReplicaClient`. It detects `candidates`, and a build waits while `may_finish` is clear."""

    def __init__(self):
        self.candidates = []
        self.label_issues = []
        self.detection_count = 0
        self.cancelled_count = 0
        self.may_finish = threading.Event()
        self.may_finish.set()

    async def detect(self, image, request):
        self.detection_count += 1
        names = {record.name for record in read_header(StoragePath(request.bank.files[0]), "bank").classes}
        return DetectResult("stub", 0, 0, [record for record in self.candidates if record["label"] in names])

    async def count_replicas(self):
        return 1

    async def build_bank(self, request, on_progress):
        on_progress(BuildProgress("Encoding", 1, 4))
        try:
            while not self.may_finish.is_set():
                await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            self.cancelled_count += 1
            raise
        document = json.loads(request.files["annotations.json"])
        names = {category["id"]: category["name"] for category in document["categories"]}
        labels = [names[annotation["category_id"]] for annotation in document["annotations"]]
        example_counts = Counter(label for label in labels if not label.startswith("_"))
        return BuildResult(make_stub_bank(example_counts, request.fit), [], self.label_issues)


class StubService:
    """A running service whose banks are in `bank_directory`, and an authenticated `client`. It can be restarted."""

    def __init__(self, bank_directory):
        self.bank_directory = bank_directory
        self.replicas = StubReplicas()
        self._port = 0
        self._server_stack = ExitStack()
        self.start()
        self.client = httpx2.Client(base_url=self.url, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60)

    def start(self):
        state = AppState(ServiceSettings(banks=str(self.bank_directory)), self.replicas, None)
        listener = self._server_stack.enter_context(open_listener("127.0.0.1", self._port))
        self._port = listener.getsockname()[1]
        self.url = self._server_stack.enter_context(run_application(create_app(state, AccessToken(TOKEN)), listener))

    def stop(self):
        self._server_stack.close()

    def upload_image(self, project_name, file_name, data):
        """Add an image to a project, which is created if necessary, and return the image's route."""
        self.client.put(f"/v1/projects/{project_name}")
        response = self.client.post(
            f"/v1/projects/{project_name}/images", params={"file_name": file_name}, content=data
        )
        return f"/v1/projects/{project_name}/images/{response.raise_for_status().json()['id']}"

    def save_boxes(self, image_route, boxes, revision=0, **fields):
        """Save `boxes`, given as (label, corners), and return the response."""
        records = [{"id": f"b{index}", "label": label, "box": box} for index, (label, box) in enumerate(boxes)]
        return self.client.put(f"{image_route}/annotation", json={"revision": revision, "boxes": records, **fields})

    def read_boxes(self, image_route):
        """Read an image's boxes as (label, corners rounded to pixels)."""
        boxes = self.client.get(f"{image_route}/annotation").json()["boxes"]
        return [(box["label"], [round(value) for value in box["box"]]) for box in boxes]
