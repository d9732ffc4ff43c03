"""The teacher is a small student here, which keeps labeling cheap."""

import io
import shutil

import pytest
import torch
from PIL import Image

import devit
from jobs.demo import read_sample_image
from jobs.distill.collection import sample_output
from jobs.output.corrections import Correction, save_corrections
from jobs.output.directory import OutputDirectory
from prototypes.annotations.structures import Instance
from prototypes.distillation import distiller, labeling, training
from tests.prototypes.distillation.students import write_student

SETTINGS = {"steps": 4, "size": 192, "precision": "fp32", "allow_worse": True}
IMAGE_COUNT = 13


@pytest.fixture(scope="module")
def teacher(bank, tmp_path_factory):
    return write_student(bank, tmp_path_factory.mktemp("teacher") / "teacher.safetensors")


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    coins = Image.open(io.BytesIO(read_sample_image("coins.png")))
    for index in range(IMAGE_COUNT):
        coins.crop((3 * index, 2 * index, 384 - index, 303)).save(directory / f"{index}.png")
    (directory / "damaged.png").write_bytes(b"not an image")
    return directory


@pytest.fixture(scope="module", autouse=True)
def use_one_unrelated_image():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(labeling, "UNRELATED_IMAGE_NAMES", ("chelsea.png",))
        yield


@pytest.fixture(scope="module")
def finished_run(images, teacher, examples, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    devit.distill(images, teacher, examples, directory / "student.safetensors", work=directory / "work", **SETTINGS)
    return directory


def test_a_student_is_a_bank_with_a_report(finished_run, teacher, images):
    description = devit.describe_bank(finished_run / "student.safetensors")
    report = description["findings"]["distillation"]
    assert report["teacher"] == devit.load_bank(teacher).compute_fingerprint()
    assert (report["steps"], report["training_images"], report["validation_images"]) == (4, 2 + 10, 3)
    assert report["f1"] > 0.3
    detector = devit.Detector(finished_run / "student.safetensors", precision="fp32")
    assert not detector.detect(read_sample_image("rocket.jpg"), min_score=0.01).labels
    detections = detector.detect(images / "0.png")
    assert len(detections) >= 5
    assert set(detections.labels) == {"coin"}


def test_an_interrupted_run_resumes_with_the_same_result(
    finished_run, images, teacher, examples, tmp_path, monkeypatch
):
    monkeypatch.setattr(training, "_CHECKPOINT_INTERVAL_SECONDS", 0)
    interruptions = [("Labeling a sample", 6), (training.STAGE_NAME, 500)]
    reports = []

    def report_progress(stage, completed_count, total_count):
        reports.append((stage, completed_count))
        if interruptions and interruptions[0] == reports[-1]:
            del interruptions[0]
            raise KeyboardInterrupt

    arguments = (images, teacher, examples, tmp_path / "student.safetensors")
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            devit.distill(*arguments, progress=report_progress, **SETTINGS)
    with pytest.raises(devit.UserError, match="another size"):
        devit.distill(*arguments, **SETTINGS | {"size": 256})
    student = devit.distill(*arguments, progress=report_progress, **SETTINGS)

    assert [count for stage, count in reports if stage == training.STAGE_NAME] == [0, 250, 500, 500, 750, 1000]
    expected = devit.load_bank(finished_run / "student.safetensors")
    assert student.compute_fingerprint() == expected.compute_fingerprint()
    assert [path.name for path in tmp_path.iterdir()] == ["student.safetensors"]


def test_a_worse_student_is_not_written_and_its_work_is_kept(
    finished_run, images, teacher, examples, tmp_path, monkeypatch
):
    monkeypatch.setattr(distiller, "_MIN_MEAN_F1", 1.01)
    shutil.copytree(finished_run / "work", tmp_path / "student.safetensors.work")
    with pytest.raises(devit.UserError, match=r"clearly worse.*coin"):
        devit.distill(images, teacher, examples, tmp_path / "student.safetensors", **SETTINGS | {"allow_worse": False})
    assert not (tmp_path / "student.safetensors").exists()
    assert (tmp_path / "student.safetensors.work/checkpoint.pt").exists()


def test_two_workers_continue_a_run_until_its_time_limit(finished_run, images, teacher, examples, tmp_path):
    shutil.copytree(finished_run / "work", tmp_path / "work")
    seconds = torch.load(tmp_path / "work/checkpoint.pt")["seconds"]
    settings = SETTINGS | {"steps": None, "time_limit": 2 * (seconds + 5) / 60, "workers": 2}
    student = devit.distill(images, teacher, examples, tmp_path / "s.safetensors", work=tmp_path / "work", **settings)
    assert student.validation_report.distillation.steps > SETTINGS["steps"]


def test_an_output_provides_its_candidates_and_corrections(teacher, images, tmp_path):
    devit.label(images, teacher, out=tmp_path / "out", precision="fp32")
    output = OutputDirectory.open(tmp_path / "out")
    row = next(row for table in output.read_shards() for row in table.to_pylist() if row["path"] == "0.png")
    correction = Correction(row["image_id"], row["sha256"], [Instance("1", "wheel", (0, 0, 192, 303))])
    save_corrections(output, row["shard"], [correction])
    bank = devit.load_bank(teacher)

    pool = {image.name: image for image in sample_output(output, bank, 100)}

    assert len(pool) == IMAGE_COUNT
    assert [name for name, image in pool.items() if image.is_corrected] == ["0.png"]
    assert pool["0.png"].targets.boxes.tolist() == [[0, 0, 0.5, 1]]
    assert [bank.classes[label].name for label in pool["0.png"].targets.labels] == ["wheel"]
    assert len(pool["1.png"].targets.boxes) >= 5
    assert pool["1.png"].read(None).width == 380
    assert len(sample_output(output, bank, 3)) == 1 + 3


def test_inputs_that_would_lose_data_are_refused(images, teacher, examples, tmp_path):
    with pytest.raises(devit.UserError, match="is the teacher"):
        devit.distill(images, teacher, examples, teacher)
    (tmp_path / "student.safetensors.work").mkdir()
    (tmp_path / "student.safetensors.work/notes.txt").write_text("mine")
    with pytest.raises(devit.UserError, match="is not empty"):
        devit.distill(images, teacher, examples, tmp_path / "student.safetensors")
