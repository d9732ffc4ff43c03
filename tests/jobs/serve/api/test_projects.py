"""The routes of projects, with stub replicas."""

import io
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image

from jobs.serve.annotation import ImageAnnotation
from jobs.serve.errors import ConflictError
from jobs.serve.projects import records
from jobs.serve.projects.store import ProjectStore
from prototypes.annotations.reading import read_annotations
from prototypes.storage import StoragePath
from tests.jobs.serve.stub_service import CALIBRATED_THRESHOLD, make_stub_bank
from tests.tools import encode_test_image

pytestmark = pytest.mark.slow

BOX = [1, 2, 30, 20]
IMAGE = encode_test_image(Image.new("RGB", (64, 48)))


def build_project(client, **options):
    client.post("/v1/projects/birds/build", params=options).raise_for_status()
    while (project := client.get("/v1/projects/birds").json())["bank"]["status"] == "building":
        time.sleep(0.01)
    return project


def test_invalid_requests_name_their_cause_and_change_nothing(stub_service, monkeypatch):
    client = stub_service.client
    route = stub_service.upload_image("birds", "a.png", IMAGE)
    assert "no examples" in client.post("/v1/projects/birds/build").json()["detail"]
    stub_service.save_boxes(route, [("owl", BOX), ("wren", BOX)])
    monkeypatch.setattr(records, "MAX_PROJECT_BOXES", 2)
    monkeypatch.setattr(records, "MAX_PROJECT_IMAGES", 1)
    other_image = encode_test_image(Image.new("L", (8, 8)))
    cases = [
        (client.put("/v1/projects/my birds"), 422, "without spaces"),
        (client.put("/v1/banks/my birds", files={"files": ("a", b"")}), 422, "without spaces"),
        (client.put("/v1/projects/birds"), 409, "exists"),
        (client.put("/v1/projects/default"), 409, "reserved"),
        (client.post("/v1/projects/fish/images?file_name=a.png", content=IMAGE), 404, "no project"),
        (client.post("/v1/projects/birds/images?file_name=a.png", content=IMAGE[:50]), 422, "image"),
        (client.post("/v1/projects/birds/images?file_name=b.png", content=other_image), 422, "at most 1 images"),
        (stub_service.save_boxes(route, [], revision=0), 409, "changed elsewhere"),
        (client.delete(f"{route}?revision=0"), 409, "changed elsewhere"),
        (stub_service.save_boxes(route, [("owl", [1, 2, 65, 20])], revision=1), 422, "outside the image"),
        (stub_service.save_boxes(route, [("owl", [1, 2, 1, 20])], revision=1), 422, "no area"),
        (stub_service.save_boxes(route, [(" ", BOX)], revision=1), 422, "class name"),
        (stub_service.save_boxes(route, [("owl", BOX)] * 3, revision=1), 422, "at most 2 boxes"),
        (client.post("/v1/projects/birds/classes", json={"name": "_Negative"}), 422, "reserved"),
        (client.patch("/v1/projects/birds/classes", json={"name": "owl", "new_name": "Wren"}), 409, "exists"),
        (client.patch("/v1/projects/birds/thresholds", json={"owl": 0.5}), 404, "not built"),
        (client.get(f"{route}/tiles/0/1/0"), 404, "no tile"),
        (client.get(f"{route}/views/preview", headers={"Authorization": ""}), 401, "token"),
    ]
    for response, expected_status, expected_text in cases:
        assert response.status_code == expected_status and expected_text in response.json()["detail"], response.text
    assert stub_service.read_boxes(route) == [("owl", BOX), ("wren", BOX)]
    assert len(list(stub_service.bank_directory.glob("projects/*.images/*"))) == 1


def test_classes_ignore_case_and_are_renamed_and_deleted_in_all_images(stub_service):
    client = stub_service.client
    route = stub_service.upload_image("birds", "a.png", IMAGE)
    stub_service.save_boxes(route, [("Owl", BOX), ("owl ", BOX), ("a/b", BOX)])
    assert stub_service.upload_image("birds", "copy.png", IMAGE) == route
    client.patch("/v1/projects/birds/classes", json={"name": "Owl", "new_name": "barn owl"})
    client.delete("/v1/projects/birds/classes", params={"class_name": "a/b"})
    assert stub_service.read_boxes(route) == [("barn owl", BOX)] * 2
    assert stub_service.save_boxes(route, [("Owl", BOX)], revision=1).status_code == 409
    assert client.get("/v1/projects").json()["projects"] == ["birds"]
    assert client.get("/v1/banks").json()["banks"] == []
    assert client.delete("/v1/projects/birds").status_code == 204
    assert not [path for path in stub_service.bank_directory.rglob("[!.]*") if path.is_file()]


def test_images_together_may_exceed_the_body_limit(stub_service):
    rng = np.random.default_rng(0)
    for index in range(3):  # 12.6 MB each.
        image = Image.fromarray(rng.integers(0, 256, (2048, 2048, 3), np.uint8))
        route = stub_service.upload_image("birds", f"{index}.png", encode_test_image(image, compress_level=0))
        stub_service.save_boxes(route, [("owl", BOX)])
    assert build_project(stub_service.client)["bank"]["classes"][0]["examples"] == 3


def test_views_and_export_are_upright_and_have_no_location(stub_service, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitudeRef] = "N"
    photo = encode_test_image(Image.new("RGB", (2500, 1100)), "JPEG", exif=exif)
    route = stub_service.upload_image("birds", "../a.jpg", photo)
    stub_service.save_boxes(route, [("owl", [1, 2, 30, 2400]), ("_negative", BOX)], complete=True)
    stub_service.upload_image("birds", "A.jpg", IMAGE)
    expected_sizes = {"views/preview": (901, 2048), "tiles/0/1/2": (76, 452), "tiles/1/0/0": (550, 1024)}
    for path, expected_size in expected_sizes.items():
        assert Image.open(io.BytesIO(stub_service.client.get(f"{route}/{path}").content)).size == expected_size

    (tmp_path / "birds.zip").write_bytes(stub_service.client.get("/v1/projects/birds/export").content)
    with zipfile.ZipFile(tmp_path / "birds.zip") as archive:
        assert archive.namelist() == ["images/a.jpg", "images/A_2.jpg", "annotations.json"]
        copy = Image.open(archive.open("images/a.jpg"))
        assert copy.size == (1100, 2500) and not copy.getexif().get_ifd(ExifTags.IFD.GPSInfo)
    annotations = read_annotations(tmp_path / "birds.zip")
    image = annotations.images[0]
    assert annotations.classes == ["owl"] and image.complete
    assert [instance.box for instance in image.instances + image.negatives] == [(1, 2, 30, 2400), tuple(BOX)]


def test_thresholds_survive_a_rebuild_but_not_a_fit(stub_service):
    client = stub_service.client
    stub_service.save_boxes(stub_service.upload_image("birds", "a.png", IMAGE), [("owl", BOX)])
    foreign_bank = make_stub_bank({"wren": 1})
    (stub_service.bank_directory / "birds.safetensors").write_bytes(foreign_bank)
    assert client.post("/v1/projects/birds/build").status_code == 409
    assert b"0.125" in client.get("/v1/banks/birds/file", params={"thresholds": '{"wren": 0.125}'}).content
    assert client.get("/v1/banks/birds/file").content == foreign_bank

    build_project(client, replace=True)
    assert client.patch("/v1/projects/birds/thresholds", json={"wren": 0.25}).status_code == 422
    client.patch("/v1/projects/birds/thresholds", json={"owl": 0.25}).raise_for_status()
    assert build_project(client)["bank"]["classes"][0]["threshold"] == 0.25
    assert build_project(client, fit=True)["bank"]["classes"][0]["threshold"] == CALIBRATED_THRESHOLD


@pytest.mark.parametrize("storage", ["local", "s3"])
def test_one_of_concurrent_edits_to_an_image_wins(storage, request, tmp_path):
    root = f"s3://{request.getfixturevalue('s3').bucket}" if storage == "s3" else tmp_path
    store = ProjectStore(StoragePath.from_url(root))
    store.create_project("birds")
    image_ids = [store.add_image("birds", "a.png", bytes([index]), (64, 48)).id for index in range(2)]

    def try_edit(image_id):
        try:
            store.update_project("birds", lambda project: project.annotate_image(image_id, ImageAnnotation()))
        except ConflictError:
            return None
        return image_id

    with ThreadPoolExecutor(6) as executor:
        assert sorted(filter(None, executor.map(try_edit, image_ids * 3))) == sorted(image_ids)
    assert [image.annotation.revision for image in store.read_project("birds").images] == [1, 1]
