import pytest
import torch

from devit_model.backends import onednn


@pytest.fixture
def force_onednn(monkeypatch):
    """Enable the oneDNN code paths on a CPU that would not select them. oneDNN emulates bfloat16 on AVX-512."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("torch is built without oneDNN")
    monkeypatch.setattr(onednn, "HAS_ONEDNN", True)


@pytest.fixture
def force_onednn_bfloat16(force_onednn):
    """As `force_onednn`, for a test that needs oneDNN's bfloat16 kernels."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("oneDNN has no bfloat16 kernels for this CPU")


@pytest.fixture
def require_int8():
    """Skip a test of the 8-bit layers on a CPU that does not use them."""
    if not onednn.is_int8_supported():
        pytest.skip("this CPU does not use int8")


@pytest.fixture(params=["pytorch", "onednn"])
def linear_backend(request, monkeypatch):
    """Run a test once with PyTorch's default kernels and once with oneDNN's."""
    if request.param == "onednn":
        request.getfixturevalue("force_onednn")
    else:
        monkeypatch.setattr(onednn, "HAS_ONEDNN", False)
