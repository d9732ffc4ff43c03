import math

import pytest
import torch

from devit_model.config import ModelConfig
from prototypes.fitting.input_sizes import select_input_sizes


@pytest.mark.parametrize(
    ("object_sizes", "expected_sizes"),
    [
        ([0.3] * 20, (512, 322)),
        ([0.13] * 20, (640, 322)),
        ([0.07] * 20, (768, 448)),
        ([0.03] * 20, (768, 448)),
        ([0.03] * 5 + [0.3] * 25, (768, 448)),  # One class of six is small.
        ([0.3] * 19, (768, 644)),  # Too few examples.
        ([0.9] * 20, (768, 644)),  # Close-ups.
    ],
)
def test_inputs_shrink_only_if_enough_examples_are_all_large(object_sizes, expected_sizes):
    config = select_input_sizes(ModelConfig(), torch.tensor(object_sizes), image_side=640, fit=True)
    assert (32 * math.isqrt(config.proposals), config.max_size) == expected_sizes
    assert config.min_size == config.max_size


@pytest.mark.parametrize(("image_side", "expected_sizes"), [(200, (512, 322)), (280, (512, 448)), (504, (768, 644))])
def test_an_unfitted_bank_keeps_the_details_of_its_images(image_side, expected_sizes):
    config = select_input_sizes(ModelConfig(), torch.full([20], 0.3), image_side, fit=False)
    assert (32 * math.isqrt(config.proposals), config.max_size) == expected_sizes


def test_an_unfitted_bank_of_small_objects_keeps_the_full_sizes():
    assert select_input_sizes(ModelConfig(), torch.full([20], 0.03), image_side=200, fit=False) == ModelConfig()
