"""Teach by correcting, with the real service and the real model."""

import time

from playwright.sync_api import expect

from jobs.demo import EXAMPLES, read_sample_image
from prototypes.structures.boxes import compute_box_iou
from tests.jobs.serve.browser import EditorDriver
from tests.tools import open_sample_image

IMAGE_NAME = "motorcycle_left.png"
BUILD_TIMEOUT_MILLISECONDS = 600_000


def test_rejected_detection_is_gone_after_a_rebuild_that_follows_a_cancelled_fit(page, service, client):
    image = read_sample_image(IMAGE_NAME)
    client.put("/v1/projects/garage").raise_for_status()
    image_id = client.post("/v1/projects/garage/images?file_name=a.png", content=image).json()["id"]
    annotation_route = f"/v1/projects/garage/images/{image_id}/annotation"
    examples = [
        {"id": f"{label}{x}", "label": label, "box": [x, y, x + width, y + height]}
        for label, boxes in EXAMPLES[IMAGE_NAME].items()
        for x, y, width, height in boxes
    ]
    client.put(annotation_route, json={"boxes": examples}).raise_for_status()
    page.goto(service.page_url.replace("#", "?project=garage&bank=#"))
    editor = EditorDriver(page, open_sample_image(IMAGE_NAME).size)
    editor.wait_for_image("a.png")
    editor.click_button("Build")
    expect(editor.suggestions.first).to_be_visible(timeout=BUILD_TIMEOUT_MILLISECONDS)
    editor.suggestions.first.click()
    editor.press("x")
    editor.wait_until_saved()
    *_, negative = client.get(annotation_route).json()["boxes"]
    assert negative["label"] == "_negative"

    client.post("/v1/projects/garage/build?fit=true").raise_for_status()
    while not client.get("/v1/banks/garage").json()["progress"]:
        time.sleep(0.1)
    editor.click_button("Cancel")
    editor.click_button("Rebuild")
    expect(page.locator("#build-status")).to_contain_text("up to date", timeout=BUILD_TIMEOUT_MILLISECONDS)
    expect(page.locator("#bank-kind")).to_have_text("Not fitted")

    # The page hides any suggestion on a negative, so the bank itself is asked.
    detections = client.post("/v1/detect?bank=garage", content=image).json()["detections"]
    assert {"wheel", "carton"} <= {detection["label"] for detection in detections}
    assert compute_box_iou(negative["box"], [detection["box"] for detection in detections]).max() < 0.5
