import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pyarrow.parquet as pq
import pytest
from PIL import ExifTags, Image
from prometheus_client.parser import text_string_to_metric_families

import devit
from jobs.runtime.network import is_loopback
from jobs.serve.limits import MAX_BODY_BYTES
from jobs.serve.sockets import open_listener
from tests.tools import encode_test_image, open_sample_image, write_files


def post_concurrently(client, bodies):
    with ThreadPoolExecutor(len(bodies)) as executor:
        return list(executor.map(lambda body: client.post("/v1/detect", content=body), bodies))


def make_png_with_declared_size(side):
    data = bytearray(encode_test_image(Image.new("L", (1, 1))))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


def test_service_and_label_job_give_the_same_detections(client, bank, tmp_path, assert_same_detections):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    large_image = open_sample_image("motorcycle_right.png").resize((2964, 2000)).transpose(Image.Transpose.ROTATE_90)
    images = {
        "coins.png": encode_test_image(open_sample_image("coins.png")),
        "rotated.jpg": encode_test_image(large_image, "JPEG", exif=exif),
    }
    devit.label(write_files(tmp_path / "images", images), bank, out=tmp_path / "out", workers=1)
    rows = pq.read_table(tmp_path / "out/images").to_pylist()
    accepted_rows = pq.read_table(tmp_path / "out/detections").to_pylist()
    assert len(rows) == 2
    for row in rows:
        response = client.post("/v1/detect?min_score=0", content=images[row["path"]])
        assert response.headers["Devit-Bank"] == devit.load_bank(bank).compute_fingerprint()
        assert (response.json()["width"], response.json()["height"]) == (row["width"], row["height"])
        assert_same_detections(response.json()["detections"], row["candidates"])
        default_detections = client.post("/v1/detect", files={"image": images[row["path"]]}).json()["detections"]
        expected = [
            detection | {"box": [detection[corner] for corner in ("x0", "y0", "x1", "y1")]}
            for detection in accepted_rows
            if detection["path"] == row["path"]
        ]
        assert_same_detections(default_detections, expected)


def test_options_filter_by_class_and_score(client, service, detector, coins, assert_same_detections):
    options = {"classes": ["Wheel", "coin "], "min_score": 0.02, "url": f"{service.mock_server.url}/photos/coins.png"}
    result = client.post("/v1/detect", params=options).json()
    assert set(result) == {"width", "height", "detections"}
    assert set(result["detections"][0]) == {"label", "score", "box"}
    all_detections = detector.detect(coins.image, 0.02).records()
    expected = [detection for detection in all_detections if detection["label"] in ("wheel", "coin")]
    assert_same_detections(result["detections"], expected)


def test_masks_equal_those_of_the_python_api(client, detector, coins):
    response = client.post("/v1/detect?masks=true", content=coins.image)
    try:
        expected = detector.with_bank(detector.bank, masks=True).detect(coins.image).masks
    except devit.UserError as error:
        assert (response.status_code, response.json()["detail"]) == (422, str(error))
    else:
        assert [detection["mask"] for detection in response.json()["detections"]] == expected


@pytest.mark.parametrize(
    ("query", "arguments", "status", "message"),
    [
        ("", {}, 422, "the image is empty"),
        ("", {"content": make_png_with_declared_size(20_000)}, 422, "256 megapixels"),
        ("", {"files": {"file": b"x"}}, 422, "only 'image'"),
        ("", {"files": {"image": b"x"}, "data": {"min_score": "0"}}, 422, "options go in the URL"),
        ("", {"content": b"x", "headers": {"Content-Type": "multipart/form-data"}}, 400, "boundary"),
        ("?min_score=50", {"content": b"x"}, 422, "min_score"),
        ("?min_score=nan", {"content": b"x"}, 422, "min_score"),
        ("?minscore=0.5", {"content": b"x"}, 422, "minscore"),
        ("?classes=cat", {"content": b"x"}, 422, "no class 'cat'"),
        ("?bank=absent", {"content": b"x"}, 404, "no bank is named absent"),
        ("?bank=../bank", {"content": b"x"}, 422, "bank"),
        ("?url={server}/private/a.png", {}, 403, "--allow-url"),
        ("?url={server}/data/upload/1/coins.png", {}, 403, "--allow-url"),
        ("?url={server}/photos/coins.png", {"content": b"x"}, 422, "both"),
        ("", {"content": b"x", "headers": {"Authorization": "", "X-Forwarded-For": "192.0.2.1"}}, 401, "token"),
    ],
)
def test_invalid_request_gets_status_and_explanation(client, service, query, arguments, status, message):
    response = client.post("/v1/detect" + query.format(server=service.mock_server.url), **arguments)
    assert response.status_code == status and message in response.json()["detail"]


def test_oversized_body_is_rejected_with_or_without_content_length(client):
    for body in (bytes(MAX_BODY_BYTES + 1), (bytes(2**20) for _ in range(40))):
        response = client.post("/v1/detect", content=body)
        assert response.status_code == 413 and "32 MB" in response.json()["detail"]


def test_invalid_images_do_not_fail_concurrent_requests(client, coins, assert_same_detections):
    truncated = encode_test_image(open_sample_image("coins.png"), "JPEG")[:3000]
    first, html, partial, last = post_concurrently(client, [coins.image, b"<html>", truncated, coins.image])
    assert html.status_code == 422 and "not an image" in html.json()["detail"]
    assert partial.status_code == 422 and "truncated" in partial.json()["detail"]
    for response in (first, last):
        assert_same_detections(response.json()["detections"], coins.detections)


def test_full_queue_rejects_requests_and_counts_them_in_metrics(client, coins):
    responses = post_concurrently(client, [coins.image] * 30)
    assert {response.status_code for response in responses} == {200, 429}
    rejected_responses = [response for response in responses if response.status_code == 429]
    assert {response.headers["Retry-After"] for response in rejected_responses} == {"1"}
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert samples["devit_requests_total", "detect", "429"] >= len(rejected_responses)
    assert samples[("devit_replicas",)] == 1


def test_request_is_retried_when_its_replica_crashes(client, service, coins, assert_same_detections):
    replica = service.find_process("devit:Detecting")
    replica.suspend()  # Keeps the request in progress until the replica is killed.
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(client.post, "/v1/detect", content=coins.image)
        try:
            while "devit_open_requests 2.0" not in client.get("/metrics").text:
                assert not future.done()
        finally:
            replica.kill()
        assert httpx2.get(f"{service.url}/healthz", timeout=60).status_code == 200
        assert_same_detections(future.result().json()["detections"], coins.detections)
    assert httpx2.get(f"{service.url}/readyz", timeout=60).json() == {"replicas": 1}


def test_every_process_listens_on_loopback_only(service):
    sockets = [socket for child in service.process.children(recursive=True) for socket in child.net_connections()]
    addresses = {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"}
    assert addresses and all(map(is_loopback, addresses)), addresses


def test_port_in_use_is_rejected(service):
    with pytest.raises(devit.UserError, match="cannot listen"):
        open_listener("127.0.0.1", httpx2.URL(service.url).port)
