"""Renaming, merging and dropping classes."""

import pytest

from devit_model.errors import UserError
from jobs.cli.dataset import run_remap
from jobs.output.corrections import Correction, save_corrections
from jobs.output.directory import OutputDirectory
from jobs.output.remap import remap
from jobs.output.rethreshold import rethreshold
from prototypes.annotations.structures import Instance
from tests.jobs.written_runs import make_row, read_labels, write_run

LEFT = (1, 2, 20, 22)
RIGHT = (30, 2, 50, 22)


@pytest.fixture
def output_directory(tmp_path):
    rows = [
        make_row("a.png", ("cat", 0.9, LEFT), ("dog", 0.8, LEFT), ("dog", 0.75, RIGHT)),
        make_row("b.png", ("dog", 0.6, LEFT), ("cat", 0.4, LEFT), ("dog", 0.6, RIGHT)),
        make_row("c.png", ("a=b", 0.9, LEFT)),
    ]
    return write_run(tmp_path, {"cat": 0.3, "dog": 0.7, "a=b": 0.5}, rows)


def correct_last_image(output_directory, *boxes):
    instances = [Instance("1", label, box) for label, box in boxes]
    save_corrections(OutputDirectory.open(output_directory), 1, [Correction(3, None, instances)])


def test_names_are_swapped_in_detections_and_in_earlier_corrections_only(output_directory):
    correct_last_image(output_directory, ("cat", LEFT))
    assert remap(output_directory, {"CAT": "dog", "dog": "cat"}) == {"dog": 3, "cat": 1, "a=b": 0}
    assert read_labels(output_directory)["c.png"] == [("dog", 1, "human")]
    correct_last_image(output_directory, ("cat", LEFT))
    assert read_labels(output_directory)["c.png"] == [("cat", 1, "human")]
    remap(output_directory, undo=True)
    assert read_labels(output_directory)["c.png"] == [("dog", 1, "human")]


@pytest.mark.parametrize("multi_label", [False, True])
def test_merged_classes_keep_their_thresholds_and_give_one_box_per_object(output_directory, multi_label):
    rethreshold(output_directory, multi_label=multi_label)
    assert remap(output_directory, {"cat": "pet", "dog": "Pet"}) == {"pet": 3, "a=b": 1}
    assert read_labels(output_directory)["b.png"] == [("pet", 1, "model")]
    candidates = OutputDirectory.open(output_directory).read_shard(0)["candidates"][1].as_py()
    assert [(item["box"][0], item["accepted"]) for item in candidates] == [(30, False), (1, True)]
    assert rethreshold(output_directory, {"pet": 0.5}) == 5


def test_an_object_of_a_dropped_class_does_not_get_its_second_best_label(output_directory):
    assert remap(output_directory, drop="cat") == {"dog": 1, "a=b": 1}
    assert read_labels(output_directory)["a.png"] == [("dog", 30, "model")]


def test_undo_restores_dropped_human_boxes_even_after_the_image_was_corrected_again(output_directory):
    correct_last_image(output_directory, ("cat", LEFT))
    remap(output_directory, drop="cat")
    correct_last_image(output_directory, ("dog", RIGHT))
    remap(output_directory, {"dog": "cat"})
    assert read_labels(output_directory)["c.png"] == [("cat", 30, "human")]
    remap(output_directory, undo=True)
    assert remap(output_directory, undo=True) == {"cat": 3, "dog": 2, "a=b": 0}
    assert read_labels(output_directory)["c.png"] == [("dog", 30, "human"), ("cat", 1, "human")]


def test_a_repeated_command_changes_nothing_and_a_former_name_still_applies(output_directory, capsys):
    for _ in range(2):
        run_remap(str(output_directory), ["cat=kitten"], ["dog"])
    run_remap(str(output_directory), ["a=b=c=d"], as_json=True)
    assert '"c=d": 1' in capsys.readouterr().out
    assert len(OutputDirectory.open(output_directory).run.remaps) == 2
    correct_last_image(output_directory, ("cat", LEFT), ("dog", RIGHT))
    assert read_labels(output_directory)["c.png"] == [("kitten", 1, "human")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no change is requested"),
        ({"mapping": {"cow": "cat"}}, "has no class 'cow'; it has cat, dog"),
        ({"mapping": {"cat": " "}}, "not a valid class name"),
        ({"mapping": {"cat": "x"}, "drop": ["Cat"]}, "named twice"),
        ({"drop": ["cat", "dog", "a=b"]}, "no class left"),
        ({"undo": True}, "no remap to undo"),
        ({"undo": True, "drop": "cat"}, "cannot be combined"),
    ],
)
def test_an_invalid_request_is_refused_and_changes_nothing(output_directory, options, message):
    stored_run = (output_directory / "run.json").read_bytes()
    with pytest.raises(UserError, match=message):
        remap(output_directory, **options)
    assert (output_directory / "run.json").read_bytes() == stored_run
    assert (output_directory / "_SUCCESS").exists()
