from typing import get_args

import pytest

import devit
from devit_model.config import ArchitectureName
from prototypes.builders.build import BANK_BUILDERS
from prototypes.builders.names import parse_descriptions
from tests.prototypes.support.factories import write_coin_examples


def test_every_architecture_but_the_student_has_a_builder():
    assert set(BANK_BUILDERS) == set(get_args(ArchitectureName)) - {"student"}


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"clustering": "sinkhorn"}, "--clustering is for the authors' checkpoints"),
        ({"base_data": "base"}, "--base-data is for fitting"),
        ({"base_data": "base", "model": "fm-fsod", "fit": False}, "--base-data is for fitting"),
        ({"target_precision": 0.9, "target_recall": 0.9}, "--target-precision or --target-recall"),
    ],
)
def test_inapplicable_options_are_refused(tmp_path, options, expected_message):
    with pytest.raises(devit.UserError, match=expected_message):
        devit.build_bank(write_coin_examples(tmp_path), **options)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"names": " , "}, "has no class"),
        ({"names": "cat,Cat=kitten"}, "'Cat' occurs twice"),
        ({"names": ["=kitten"]}, "no valid class name"),
        ({"names": "_negative"}, "no valid class name"),
        ({"names": "cat", "examples": "examples"}, "--names uses no examples"),
        ({"names": "cat", "target_recall": 0.9}, "--names uses no examples"),
        ({}, "no examples were given"),
    ],
)
def test_invalid_names_are_refused(options, expected_message):
    with pytest.raises(devit.UserError, match=expected_message):
        devit.build_bank(**options)


def test_a_name_is_its_own_description_by_default():
    expected_descriptions = {"storage_tank": "storage tank", "RBC": "red blood cell"}
    assert parse_descriptions("storage_tank, RBC = red blood cell,") == expected_descriptions
