import io
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import devit
from devit_model.state_dicts import add_key_prefix
from jobs.demo import read_sample_image
from tests.prototypes.distillation.students import write_student
from tests.tools import ROOT


def test_onnx_runtime_gives_the_detections_of_the_student(bank, tmp_path):
    import onnxruntime

    student = write_student(bank, tmp_path / "student.safetensors")
    student = devit.load_bank(student)
    # Every image is below this floor, so the filter lowers its logits a little.
    domain_state = {"descriptors": torch.eye(2, 512), "floor": torch.tensor(1.0), "slope": torch.tensor(0.1)}
    student = replace(student, fitted_state=student.fitted_state | add_key_prefix("domain", domain_state))
    devit.export_bank(student, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    detector = devit.Detector(student, precision="fp32")
    coins = np.asarray(Image.open(io.BytesIO(read_sample_image("coins.png"))).convert("RGB"))
    larger_coins = np.asarray(Image.fromarray(coins).resize((700, 520)))

    detection_count = 0
    for batch in ([coins, np.zeros_like(coins), coins[:, ::-1]], [larger_coins], [coins[:200, :220]]):
        output_names = ["image_indices", "boxes", "scores", "labels"]
        image_indices, boxes, scores, labels = session.run(output_names, {"images": np.stack(batch)})
        for index, image in enumerate(batch):
            expected = detector.detect(np.ascontiguousarray(image))
            rows = image_indices == index
            assert rows.sum() == len(expected)
            # Nearly equal scores may swap places.
            order = [np.abs(boxes[rows] - box).sum(1).argmin() for box in expected.boxes]
            np.testing.assert_allclose(boxes[rows][order], expected.boxes, atol=0.5)
            np.testing.assert_allclose(scores[rows][order], expected.scores, atol=0.005)
            assert labels[rows][order].tolist() == expected.labels
            detection_count += len(expected)
    assert detection_count > 10
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["devit"])
    assert metadata["classes"] == [record.name for record in detector.bank.classes]
    assert str(ROOT).encode() not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize(
    ("name", "format", "message"),
    [
        ("a.onnx", "onnx", "only a student"),
        ("a.safetensors", "onnx", "must end in"),
        ("a.onnx", "tflite", "only format"),
    ],
)
def test_invalid_exports_are_refused(bank, tmp_path, name, format, message):
    with pytest.raises(devit.UserError, match=message):
        devit.export_bank(bank, tmp_path / name, format=format)
    assert not (tmp_path / name).exists()
