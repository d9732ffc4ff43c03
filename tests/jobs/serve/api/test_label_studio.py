"""The requests are formatted as Label Studio 1.23's `ml/api_connector.py` sends them."""

import shutil

import pytest

import devit

LABELING_CONFIG = """<View><Image name="image" value="$photo"/>
<RectangleLabels name="boxes" toName="image"><Label value="Coin"/><Label value="Cat"/></RectangleLabels></View>"""


def test_project_connects_and_gets_predictions_in_percent(client, service, bank, coins):
    credentials = ("label-studio", service.token)
    forwarding_headers = {"X-Forwarded-For": "192.0.2.1"}
    version = devit.load_bank(bank).compute_fingerprint()
    assert client.get("/health", auth=("label-studio", "wrong"), headers=forwarding_headers).status_code == 401
    assert client.get("/health", auth=credentials, headers=forwarding_headers).json() == {"status": "UP"}
    setup = {
        "project": "1.17",
        "schema": LABELING_CONFIG,
        "hostname": service.mock_server.url,
        "access_token": "t",
        "extra_params": None,
    }
    assert client.post("/setup", json=setup, auth=credentials).json() == {"model_version": version}

    urls = [
        "/data/upload/1/missing.png",
        "/data/upload/1/coins.png",
        "/api/projects",
        "/data/upload/../../api/projects",
    ]
    tasks = [
        {"id": task_id, "data": {"photo": url}, "project": 1, "annotations": []} for task_id, url in enumerate(urls)
    ]
    body = {
        "tasks": tasks,
        "project": "1.17",
        "label_config": LABELING_CONFIG,
        "params": {"login": None, "context": None},
    }
    response = client.post("/predict", json=body, auth=credentials).json()
    missing_result, prediction, *forbidden_results = response["results"]
    assert missing_result == []
    assert forbidden_results == [[], []]
    assert len(response["errors"]) == 3
    assert ("/data/upload/1/coins.png", "Bearer a") in service.mock_server.requests
    assert not any("projects" in path for path, _ in service.mock_server.requests)

    expected = [detection for detection in coins.detections if detection["label"] == "coin"]
    assert expected and prediction["model_version"] == version
    for region, detection in zip(prediction["result"], expected, strict=True):
        assert (region["from_name"], region["to_name"], region["type"]) == ("boxes", "image", "rectanglelabels")
        x, y, width, height = (region["value"][key] for key in ("x", "y", "width", "height"))
        pixel_box = [x * 3.84, y * 3.03, (x + width) * 3.84, (y + height) * 3.03]
        assert pixel_box == pytest.approx(detection["box"], abs=0.01)
        assert region["value"]["rectanglelabels"] == ["Coin"]

    failed_response = client.post("/predict", json=body | {"tasks": tasks[:1]})
    assert failed_response.status_code == 422 and "answered 404" in failed_response.json()["detail"]


def test_named_bank_has_a_separate_url(client, service, bank):
    service.bank_directory.mkdir(exist_ok=True)
    shutil.copy(bank, service.bank_directory / "named.safetensors")
    assert client.post("/label-studio/named/setup", json={"schema": LABELING_CONFIG}).status_code == 200
    assert client.post("/label-studio/absent/setup", json={"schema": LABELING_CONFIG}).status_code == 404


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["", "/label-studio/birds"])
def test_webhook_events_are_acknowledged(stub_service, prefix):
    assert stub_service.client.post(f"{prefix}/webhook", json={"action": "ANNOTATION_CREATED"}).status_code == 200
