"""`devit review --serve`: the routes, the page and the command."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager

import httpx2
import numpy as np
import pyarrow.parquet as pq
import pytest
import tenacity
from playwright.sync_api import expect

import devit
from devit_model.errors import UserError
from jobs.editor import derived_files
from jobs.editor.running import reviewing
from jobs.output.corrections import read_effective_corrections
from jobs.output.directory import OutputDirectory
from jobs.serve.sockets import open_listener
from prototypes.annotations.reading import read_annotations
from prototypes.images.rle import encode_mask
from tests.jobs.serve.browser import EditorDriver, assert_accessible, open_page
from tests.jobs.written_runs import make_row, write_run
from tests.tools import ROOT

pytestmark = pytest.mark.slow

IMAGE_SIZE = 320, 240
THRESHOLDS = {"cat": 0.5, "dog": 0.5}
LEFT_BOX = [10, 10, 60, 60]
MIDDLE_BOX = [100, 100, 150, 150]
RIGHT_BOX = [200, 20, 260, 90]


@pytest.fixture
def output_directory(tmp_path):
    """A run whose images are selected in the order a, b, c."""
    rows = [
        make_row(
            "a.png", ("cat", 0.52, LEFT_BOX), ("cat", 0.51, MIDDLE_BOX), ("dog", 0.49, RIGHT_BOX), size=IMAGE_SIZE
        ),
        make_row("b.png", ("dog", 0.6, LEFT_BOX), size=IMAGE_SIZE),
        make_row("c.png", ("cat", 0.9, RIGHT_BOX), size=IMAGE_SIZE),
    ]
    return write_run(tmp_path, THRESHOLDS, rows)


@contextmanager
def open_review(output_directory, **options):
    headers = {"Authorization": f"Bearer {devit.get_service_token()}"}
    with (
        reviewing(output_directory, port=0, **options) as url,
        httpx2.Client(base_url=f"{url}/v1", headers=headers, timeout=60) as client,
    ):
        yield client


def read_corrections(output_directory):
    return {
        row["path"]: correction
        for row, correction in read_effective_corrections(OutputDirectory.open(output_directory))
    }


def test_corrections_made_in_the_browser_reach_an_export(browser, output_directory, tmp_path):
    with reviewing(output_directory, port=0) as url, open_page(browser) as page:
        page.goto(f"{url}/#token={devit.get_service_token()}")
        editor = EditorDriver(page, IMAGE_SIZE)
        editor.wait_for_image("a.png")
        expect(editor.suggestions).to_contain_text("dog")
        editor.click(125, 125)
        editor.press("Delete")
        editor.click(230, 50)
        editor.press("a", "2")
        editor.drag(20, 150, 70, 200)
        editor.click(35, 35)
        editor.press("Delete", "Escape", "1")
        editor.drag(*LEFT_BOX)  # Drawing the object again removes its negative.
        assert_accessible(page)
        editor.press("Enter")
        editor.wait_for_image("b.png")
        editor.press("Enter")  # Unchanged, and confirmed.
        editor.wait_for_image("c.png")
        editor.drag(20, 150, 70, 200)
        expect(page.locator("#review-count")).to_have_text("3 of 3 reviewed")
        editor.wait_until_saved()
        editor.press("Control+z")  # The image is the model's again.
        editor.wait_until_saved()
        page.reload()
        expect(page.locator("#review-count")).to_have_text("2 of 3 reviewed")

    corrections = read_corrections(output_directory)
    assert {path: correction.rejected_boxes for path, correction in corrections.items()} == {
        "a.png": [tuple(MIDDLE_BOX)],
        "b.png": [],
    }
    devit.export(output_directory, tmp_path / "export", format="coco", copy_images=True)
    exported_boxes = {
        image.name.rpartition("/")[2]: sorted(
            (instance.label, [round(value) for value in instance.box]) for instance in image.instances
        )
        for image in read_annotations(tmp_path / "export").images
    }
    assert exported_boxes == {
        "a.png": [("cat", LEFT_BOX), ("dog", [20, 150, 70, 200]), ("dog", RIGHT_BOX)],
        "b.png": [("dog", LEFT_BOX)],
        "c.png": [("cat", RIGHT_BOX)],
    }


def test_second_review_of_a_bucket_cannot_overwrite_the_first(output_directory, s3):
    s3.put(str(output_directory), f"{s3.bucket}/out", recursive=True)
    s3.put(str(output_directory.parent / "photos"), f"{s3.bucket}/photos", recursive=True)
    url = f"s3://{s3.bucket}/out"
    route = "review/images/1/annotation"
    with open_review(url, images=f"s3://{s3.bucket}/photos") as first_client, open_review(url) as second_client:
        assert first_client.get("review/images/1/views/preview").headers["Content-Type"] == "image/jpeg"
        annotation = first_client.get(route).json() | {"reviewed": True}
        assert first_client.put(route, json=annotation | {"boxes": annotation["boxes"][:1]}).json()["revision"] == 1
        assert second_client.put(route, json=annotation | {"boxes": []}).status_code == 409
        assert [box["box"] for box in second_client.get(route).json()["boxes"]] == [LEFT_BOX]
    assert list(read_corrections(url)) == ["a.png"]


def test_removed_negative_is_gone_and_unmoved_box_keeps_its_mask(tmp_path):
    mask = encode_mask(np.ones((48, 64), bool))
    row = make_row("a.png", ("cat", 0.6, [1, 1, 20, 20], mask), ("cat", 0.55, [30, 1, 50, 20], mask))
    output_directory = write_run(tmp_path, THRESHOLDS, [row], masks=True)
    route = "review/images/1/annotation"
    with open_review(output_directory) as client:
        first_box, second_box = client.get(route).json()["boxes"]
        boxes = [first_box, second_box | {"box": [30, 1, 60, 20]}]
        negative = {"id": "n", "label": "_negative", "box": [1, 30, 20, 40]}
        client.put(route, json={"revision": 0, "boxes": [*boxes, negative]}).raise_for_status()
        client.put(route, json={"revision": 1, "boxes": boxes}).raise_for_status()
    correction = read_corrections(output_directory)["a.png"]
    assert [bool(instance.segmentation) for instance in correction.instances] == [True, False]
    assert not correction.rejected_boxes


def test_detections_table_follows_a_correction_during_the_review(output_directory, monkeypatch):
    monkeypatch.setattr(derived_files, "REWRITE_INTERVAL_SECONDS", 0.01)
    with open_review(output_directory) as client:
        client.put("review/images/1/annotation", json={"boxes": []}).raise_for_status()
        for attempt in tenacity.Retrying(wait=tenacity.wait_fixed(0.05), stop=tenacity.stop_after_delay(60)):
            with attempt:
                assert pq.read_table(output_directory / "detections/000000.parquet")["path"].to_pylist() == ["b.png"]


def test_routes_need_the_token_and_name_a_missing_image(output_directory):
    (output_directory.parent / "photos/a.png").unlink()
    with open_review(output_directory, count=1) as client:
        assert client.get("review", headers={"Authorization": ""}).status_code == 401
        assert "--images" in client.get("review/images/1/views/preview").json()["detail"]
        assert client.get("review/images/2/views/preview").status_code == 404


def test_used_port_and_external_host_are_refused(output_directory):
    with open_listener("127.0.0.1", 0) as listener, pytest.raises(UserError, match="another --host or --port"):
        reviewing(output_directory, port=listener.getsockname()[1]).__enter__()
    with pytest.raises(UserError, match="set DEVIT_TOKEN"):
        reviewing(output_directory, host="192.0.2.1").__enter__()


def test_command_imports_neither_torch_nor_ray_and_stops_on_sigterm(output_directory):
    script = "import sys; sys.modules |= {'torch': None, 'ray': None}; from jobs.cli import main; main()"
    command = [sys.executable, "-c", script, "review", output_directory, "--serve", "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as process:
        try:
            lines = []
            for line in process.stdout:
                lines.append(line)
                if line.startswith("}"):
                    break
            result = json.loads("".join(lines))
            headers = {"Authorization": f"Bearer {result['page_url'].rpartition('=')[2]}"}
            assert len(httpx2.get(f"{result['url']}/v1/review", headers=headers, timeout=60).json()["images"]) == 3
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
