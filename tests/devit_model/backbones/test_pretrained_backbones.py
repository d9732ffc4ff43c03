"""The pretrained backbones, against transformers' implementations."""

import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import box_convert
from torchvision.transforms.v2.functional import pil_to_tensor

from devit_model.backbones.owlvit import OWL_IMAGE_SIZE
from devit_model.backends.device import DeviceConfig
from devit_model.models.factory import build_encoder
from devit_model.ops.boxes import compute_paired_iou
from devit_model.transforms.preprocessing import FILL_VALUE, IMAGENET_STATISTICS, normalize_images, resize_image
from prototypes.bank.models import load_model
from tests.tools import open_sample_image

pytestmark = pytest.mark.slow


def build_default_encoder(precision):
    model = load_model("devit-s")
    return build_encoder(model.config, model.state, DeviceConfig.select(precision, "cpu"))


@pytest.fixture(scope="module")
def float32_encoder():
    return build_default_encoder("fp32")


@pytest.fixture(scope="module")
def reduced_encoder():
    if DeviceConfig.select("auto", "cpu").is_full_precision:
        pytest.skip("this CPU has no reduced precision")
    return build_default_encoder("auto")


@pytest.fixture(scope="module")
def reference():
    from benchmarks import plain  # It imports transformers, which would slow down test collection.

    return plain


def test_dinov2_matches_transformers(float32_encoder, reference):
    image = resize_image(pil_to_tensor(open_sample_image("coffee.png")), 518, 518)
    pixels = normalize_images(image[None], IMAGENET_STATISTICS)
    expected = reference.load_dinov2()(pixels).last_hidden_state[0, 1:]
    torch.testing.assert_close(float32_encoder.backbone(pixels)[0][0].flatten(0, 1), expected, atol=2e-3, rtol=0)


def test_owlvit_matches_transformers(float32_encoder, reference):
    image = open_sample_image("coffee.png").resize((OWL_IMAGE_SIZE, OWL_IMAGE_SIZE))
    tokens, boxes = reference.compute_owl_tokens(image)
    logits, embeddings = reference.load_owlvit().class_predictor(tokens, reference.compute_object_queries()[None])
    expected_boxes = box_convert(boxes, "cxcywh", "xyxy").clamp(0, 1) * 644
    proposals = float32_encoder([pil_to_tensor(image)])[0].proposals
    torch.testing.assert_close(proposals.boxes, expected_boxes, atol=0.05, rtol=0)
    torch.testing.assert_close(proposals.objectness, logits[0].amax(1), atol=2e-3, rtol=0)
    torch.testing.assert_close(proposals.embeddings, F.normalize(embeddings[0], dim=1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_uniform", [False, True])
def test_reduced_precision_is_close_to_float32(reduced_encoder, float32_encoder, is_uniform):
    if is_uniform:
        image = torch.full((3, 200, 300), FILL_VALUE, dtype=torch.uint8)
    else:
        image = pil_to_tensor(open_sample_image("coffee.png"))
    (actual,) = reduced_encoder([image])
    (expected,) = float32_encoder([image])
    top_indices = expected.proposals.objectness.topk(30).indices
    embedding_similarities = F.cosine_similarity(actual.proposals.embeddings, expected.proposals.embeddings)
    ious = compute_paired_iou(actual.proposals.boxes, expected.proposals.boxes)
    assert F.cosine_similarity(actual.features, expected.features, dim=2).mean() > 0.99
    assert embedding_similarities[top_indices].mean() > 0.99
    assert ious[top_indices].median() > 0.95
