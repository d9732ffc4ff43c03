"""Which images a review selects."""

import json

import numpy as np
import pytest

from devit_model.errors import UserError
from jobs.review import review
from tests.jobs.corrected_runs import correct_images, invoke_cli, make_cell
from tests.jobs.written_runs import make_error_row, make_random_rows, make_row, write_run

THRESHOLDS = {"cat": 0.5, "dog": 0.4}
IMAGE_SIZE = (200, 100)
BOX_A = [10.4, 10.6, 40.2, 40.7]
BOX_B = [60.5, 10.5, 80.5, 50.5]
BOX_C = [120.2, 50.3, 190.4, 90.1]


def select_paths(directory, rows, count, **options):
    return review(write_run(directory, THRESHOLDS, rows, **options), directory / "review", count=count)


def test_uncertain_and_confused_images_rank_before_confident_ones(tmp_path):
    rows = [
        make_row("confident.png", ("cat", 0.97, make_cell(0)), ("dog", 0.05, make_cell(0))),
        make_row("low-score.png", ("cat", 0.05, make_cell(1))),
        make_error_row("broken.png"),
        make_row("no-candidates.png"),
        make_row("just-below.png", ("cat", 0.48, make_cell(2))),
        make_row("two-objects.png", ("cat", 0.95, make_cell(3)), ("dog", 0.94, make_cell(4))),
        make_row("confused.png", ("cat", 0.95, make_cell(5)), ("dog", 0.94, make_cell(5))),
        make_row("just-above.png", ("dog", 0.43, make_cell(6))),
    ]
    assert set(select_paths(tmp_path, rows, 3)) == {"just-below.png", "confused.png", "just-above.png"}


def test_rare_class_is_represented(tmp_path):
    rows = [
        make_row(f"cat{index}.png", ("cat", 0.5, make_cell(index)), ("cat", 0.5, make_cell(index + 20)))
        for index in range(10)
    ]
    assert "dog.png" in select_paths(tmp_path, [*rows, make_row("dog.png", ("dog", 0.45, make_cell(40)))], 3)


@pytest.mark.parametrize("shard_size", [3, 100])
def test_only_one_frame_of_a_video_is_selected(tmp_path, shard_size):
    rng = np.random.default_rng(0)

    def make_frame(index):
        detections = [("cat", 0.5, BOX_A), ("cat", 0.8, BOX_B), ("dog", 0.4, BOX_C)]
        jittered_detections = [
            (label, score + rng.normal(0, 0.03), list(rng.normal(box, 0.6))) for label, score, box in detections
        ]
        return make_row(f"frame{index}.png", *jittered_detections, size=IMAGE_SIZE)

    rows = [
        *map(make_frame, range(40)),
        make_row("a.png", ("cat", 0.7, make_cell(0))),
        make_row("b.png", ("cat", 0.75, make_cell(9))),
    ]
    assert [path[:5] for path in select_paths(tmp_path, rows, 5, shard_size=shard_size)] == ["frame", "a.png", "b.png"]


def test_images_with_one_centered_object_are_not_duplicates(tmp_path):
    boxes = [[50, 20, 150, 80], [60, 20, 160, 80], [50, 28, 150, 88]]
    rows = [
        make_row(f"{index}.png", ("cat", 0.5, box), ("dog", 0.3, box), size=IMAGE_SIZE)
        for index, box in enumerate(boxes)
    ]
    assert len(select_paths(tmp_path, rows, 3)) == 3


def test_selection_is_independent_of_the_shard_size(tmp_path):
    rows = make_random_rows(0, list(THRESHOLDS), [f"{index}.png" for index in range(60)])
    assert select_paths(tmp_path / "a", rows, 8, shard_size=7) == select_paths(tmp_path / "b", rows, 8, shard_size=60)


def test_run_without_candidates_is_refused(tmp_path):
    with pytest.raises(UserError, match="nothing to review"):
        select_paths(tmp_path, [make_row("a.png"), make_error_row("b.png")], 2)


@pytest.mark.parametrize("strategy", ["uncertain", "random", "confident"])
def test_corrected_images_and_large_rasters_are_skipped(tmp_path, strategy, caplog):
    rows = [make_row(f"{index}.png", ("cat", 0.5, make_cell(index))) for index in range(3)]
    raster = make_row("raster.tif", ("cat", 0.5, BOX_C), size=(70_000, 70_000), uri="/absent")
    output_directory = write_run(tmp_path, THRESHOLDS, [*rows, raster])
    correct_images(output_directory, {"0.png": [("cat", make_cell(0))], "1.png": []})
    result = invoke_cli("review", output_directory, "--to", tmp_path / "review", "--strategy", strategy, "--json")
    assert json.loads(result.stdout) == {"to": str(tmp_path / "review"), "strategy": strategy, "images": ["2.png"]}
    assert "megapixels are not reviewed: 1." in caplog.text


@pytest.mark.parametrize("options", [(), ("--serve", "--to", "review")])
def test_cli_needs_exactly_one_destination(tmp_path, options):
    with pytest.raises(UserError, match="either --serve"):
        invoke_cli("review", tmp_path, *options)


def test_confident_strategy_selects_the_best_uncontested_detection_of_each_class(tmp_path):
    rows = [
        make_row("contested.png", ("cat", 0.99, make_cell(0)), ("dog", 0.98, make_cell(0))),
        make_row("borderline.png", ("cat", 0.51, make_cell(1))),
        make_row("second-cat.png", ("cat", 0.9, make_cell(2))),
        make_row("dog.png", ("dog", 0.6, make_cell(3))),
        make_row("best-cat.png", ("cat", 0.95, make_cell(4))),
    ]
    paths = review(write_run(tmp_path, THRESHOLDS, rows), tmp_path / "review", count=3, strategy="confident")
    assert paths == ["best-cat.png", "dog.png", "second-cat.png"]


@pytest.mark.parametrize(("options", "message"), [({"strategy": "hard"}, "strategy = 'hard'"), ({"seed": 1}, "--seed")])
def test_invalid_strategy_options_are_refused(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        review(write_run(tmp_path, THRESHOLDS, [make_row("a.png")]), tmp_path / "review", **options)
