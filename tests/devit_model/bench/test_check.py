"""The comparison of a device's results with float32 on the CPU."""

from dataclasses import replace

import pytest
import torch

from devit_model.backbones import owlvit
from devit_model.backends.device import DeviceConfig
from devit_model.bench.cases import CASES
from devit_model.bench.check import FLOAT32_LIMITS, Errors, check_case
from tests.simulated_device import DEVICE, SimulatedDevice


@pytest.mark.parametrize("error", [1.0, float("nan")])
def test_large_or_undefined_error_is_a_violation(error):
    zero_errors = Errors(0, 0, 0, 0, 0, 0)
    assert zero_errors.list_violations(FLOAT32_LIMITS) == []
    assert replace(zero_errors, scores=error).list_violations(FLOAT32_LIMITS) == ["scores"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case_name", "overrides"),
    [
        ("devit-s", {}),
        ("student", {"max_size": 128}),
        ("authors-l", {"proposals": 8, "hidden_width": 8, "map_width": 8}),
    ],
)
def test_device_with_exact_float32_arithmetic_passes(monkeypatch, tmp_path, case_name, overrides):
    monkeypatch.setattr(owlvit, "_DEPTH", 0)
    case = CASES[case_name](3, tmp_path)
    case.config = replace(case.config, width=64, depth=1, min_size=140, max_detections=4, **overrides)
    with SimulatedDevice():
        (result,) = check_case(case, [DeviceConfig(DEVICE, torch.float32)], batch_size=1)
    assert result.list_violations() == []
    assert result.errors.features < 1e-6
