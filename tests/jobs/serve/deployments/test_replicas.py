import json

import pytest
import torch

from devit_model.errors import UserError
from jobs.demo import read_sample_image
from jobs.serve.deployments.build_replica import build_uploaded_bank
from jobs.serve.deployments.detection_replica import DetectionReplica
from jobs.serve.messages import BuildRequest
from jobs.serve.settings import ServiceSettings
from tests.tools import make_coco_annotations


@pytest.fixture
def uploaded_files():
    annotations = make_coco_annotations({"a.png": [("coin", [305, 15, 60, 58])]})
    return {"a.json": json.dumps(annotations).encode(), "a.png": read_sample_image("coins.png")}


@pytest.mark.slow
def test_replicas_with_unusable_gpu_fail_and_name_the_driver(monkeypatch, uploaded_files):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    settings = ServiceSettings(device="cuda")
    with pytest.raises(UserError, match="NVIDIA driver 580"):
        DetectionReplica(settings)
    with pytest.raises(UserError, match="NVIDIA driver 580"):
        build_uploaded_bank(BuildRequest(uploaded_files, fit=False), settings)


def test_build_error_contains_no_model_path(tmp_path, uploaded_files):
    with pytest.raises(UserError, match="the build failed: no such model") as error_info:
        build_uploaded_bank(
            BuildRequest(uploaded_files, False, model=str(tmp_path / "model.safetensors")), ServiceSettings()
        )
    assert str(tmp_path) not in str(error_info.value)
