"""The random sample, the estimates from it, and the thresholds that it selects."""

import json
from collections import Counter

import pyarrow as pa
import pytest

from devit_model.errors import UserError
from jobs.audit import audit, select_thresholds
from jobs.evaluate.output import evaluate
from jobs.evaluate.random_sample import DRAW_COLUMNS, draw_sample
from jobs.output.directory import OutputDirectory
from jobs.output.tables import BANK_COLUMN, read_parquet, to_parquet
from tests.jobs.corrected_runs import correct_images, invoke_cli, make_cell, select_paths
from tests.jobs.written_runs import make_error_row, make_row, write_run
from tests.tools import make_coco_annotations, write_coco

THRESHOLDS = {"cat": 0.5, "dog": 0.5, "owl": 0.5}
IMAGE_COUNT = 120
PATHS = [f"{index}.png" for index in range(IMAGE_COUNT)]
# Every image has a detected cat. Every fourth is hard: it has a false cat, and a dog that scores below its threshold.
HARD_PATHS = PATHS[::4]
OBJECTS = {path: [("cat", make_cell(0))] + [("dog", make_cell(2))] * (path in HARD_PATHS) for path in PATHS}


@pytest.fixture
def output_directory(tmp_path):
    hard_candidates = [("cat", 0.6, make_cell(1)), ("dog", 0.4, make_cell(2))]
    rows = [
        make_row(
            path,
            ("cat", 0.9, make_cell(0)),
            ("dog", 0.1, make_cell(3)),
            *hard_candidates * (path in HARD_PATHS),
            uri="/absent",
        )
        for path in PATHS
    ]
    return write_run(tmp_path, THRESHOLDS, [*rows, make_error_row("broken.png")], shard_size=60)


def correct_sample(output_directory, count, **settings):
    paths = select_paths(output_directory, count, **settings)
    correct_images(output_directory, OBJECTS, paths)
    return paths


def add_bank(output_directory, relabel):
    """Make a second bank the current one. With `relabel`, all rows become that bank's."""
    output = OutputDirectory.open(output_directory)
    (bank,) = output.run.list_banks()
    output.update_run(
        lambda run: run.with_changes(bank="new", banks=[bank, bank.model_copy(update={"fingerprint": "new"})])
    )
    for shard_index in output.list_file_indices("images") if relabel else ():
        file = output.get_file("images", shard_index)
        table = read_parquet(file)
        file.write(to_parquet(table.append_column(BANK_COLUMN, pa.repeat("new", len(table)))))


def test_every_labeled_image_is_equally_likely_to_be_drawn(output_directory):
    output = OutputDirectory.open(output_directory)
    shards = list(output.read_shards(DRAW_COLUMNS))
    counts = Counter(image_id for seed in range(100) for image_id in draw_sample(output, shards, 30, seed))
    assert sorted(counts) == list(range(1, IMAGE_COUNT + 1))
    assert sum((count - 25) ** 2 / 18.75 for count in counts.values()) < 170  # Chi-squared, 119 degrees of freedom.


def test_later_draw_resumes_and_extends_the_sample(output_directory):
    first_paths = select_paths(output_directory, 10, seed=3)
    correct_images(output_directory, OBJECTS, first_paths[:6])
    assert [audit(output_directory)[key] for key in ("corrected", "skipped", "pending")] == [6, 0, 4]
    second_paths = correct_sample(output_directory, 10)
    assert second_paths[:4] == first_paths[6:] and not set(second_paths[4:]) & set(first_paths)
    assert [audit(output_directory)[key] for key in ("corrected", "skipped", "pending")] == [16, 0, 0]
    select_paths(output_directory, 5)
    assert [audit(output_directory)[key] for key in ("corrected", "skipped", "pending")] == [16, 0, 5]


def test_estimates_come_from_the_model_labels_and_cover_the_true_values(output_directory):
    hard_count = len(set(correct_sample(output_directory, 40)) & set(HARD_PATHS))
    result = audit(output_directory)
    cat, dog, owl = result["per_class"].values()

    assert (result["images"], cat["accepted"]) == (IMAGE_COUNT, 150)
    assert cat["sample"] == {"true_positives": 40, "accepted": 40 + hard_count, "objects": 40}
    assert (cat["precision"], cat["recall"], dog["recall"]) == (40 / (40 + hard_count), 1, 0)
    for interval, expected in (
        (cat["precision_interval"], 0.8),
        (cat["count_interval"], 120),
        (dog["count_interval"], 30),
    ):
        assert interval[0] < expected < interval[1]
    assert [owl[key] for key in ("precision", "precision_interval", "recall", "more_images")] == [None] * 4
    assert result["overall"]["recall"] == 40 / (40 + hard_count)


def test_correcting_the_hard_images_first_or_afterwards_does_not_bias_the_estimate(output_directory):
    sample_paths = select_paths(output_directory, 20)
    correct_images(output_directory, OBJECTS, HARD_PATHS)
    easy_paths = [path for path in sample_paths if path not in HARD_PATHS]
    assert correct_sample(output_directory, len(easy_paths)) == easy_paths

    result = audit(output_directory)
    hard_count = len(set(sample_paths) & set(HARD_PATHS))
    assert 0 < hard_count < 10 and result["corrected"] == 20
    assert result["per_class"]["cat"]["precision"] == 20 / (20 + hard_count)


def test_skipping_the_images_that_need_no_change_withholds_the_estimates(output_directory):
    paths = select_paths(output_directory, 60)
    correct_images(output_directory, OBJECTS, set(paths) & set(HARD_PATHS))
    result = audit(output_directory, min_precision=0.1)
    cat = result["per_class"]["cat"]
    assert result["skipped"] > result["corrected"] and cat["precision"] is None
    assert cat["precision_interval"][0] < 0.5 and cat["precision_interval"][1] > 0.8
    assert result["failures"] == [{"class": "cat", "metric": "precision", "value": None, "minimum": 0.1}]
    assert "--confirm-unchanged" in invoke_cli("audit", output_directory).stdout
    with pytest.raises(UserError, match="--confirm-unchanged"):
        select_thresholds(output_directory)


def test_suggested_images_reach_the_width_and_a_census_equals_eval(output_directory, tmp_path):
    correct_sample(output_directory, 20)
    added_count = audit(output_directory, width=0.15)["per_class"]["cat"]["more_images"]
    correct_sample(output_directory, added_count)
    lower, upper = audit(output_directory)["per_class"]["cat"]["precision_interval"]
    assert upper - lower == pytest.approx(0.15, abs=0.03)

    correct_sample(output_directory, IMAGE_COUNT)
    objects = {path: [(label, [*box[:2], 7, 7]) for label, box in items] for path, items in OBJECTS.items()}
    metrics = evaluate(output_directory, write_coco(tmp_path, make_coco_annotations(objects)))
    result = audit(output_directory)
    assert (
        result["per_class"]["cat"]["precision_interval"] == [metrics["per_class"]["cat"]["precision"]] * 2 == [0.8] * 2
    )
    assert (result["per_class"]["dog"]["count_interval"], result["more_images"]) == ([30, 30], 0)
    with pytest.raises(UserError, match="nothing to review"):
        select_paths(output_directory, 1)


def test_images_labeled_after_the_draw_are_excluded_until_the_sample_is_extended(output_directory):
    files = [output_directory / "images" / f"00000{index}.parquet" for index in (1, 2)]
    contents = [file.read_bytes() for file in files]
    for file in files:
        file.unlink()
    correct_sample(output_directory, 10)
    for file, content in zip(files, contents, strict=True):
        file.write_bytes(content)
    paths = select_paths(output_directory, 30)
    assert [audit(output_directory)[key] for key in ("images", "images_after_draw", "corrected")] == [60, 60, 10]
    correct_images(output_directory, OBJECTS, paths)
    assert [audit(output_directory)[key] for key in ("images", "images_after_draw", "corrected")] == [120, 0, 40]


def test_sample_outlives_a_bank_that_is_only_used_for_new_images(output_directory):
    correct_sample(output_directory, 10)
    expected = audit(output_directory)
    add_bank(output_directory, relabel=False)
    assert audit(output_directory) == expected


def test_bank_that_may_have_learned_from_the_sample_needs_an_independent_one(output_directory):
    correct_sample(output_directory, 20)
    add_bank(output_directory, relabel=True)
    with pytest.raises(UserError, match="may have learned from the random sample"):
        audit(output_directory)
    correct_sample(output_directory, 20)
    assert 20 <= audit(output_directory)["corrected"] < 32


def test_missing_uncorrected_or_damaged_sample_is_refused(output_directory):
    correct_images(output_directory, OBJECTS, HARD_PATHS)
    with pytest.raises(UserError, match="has no random sample"):
        audit(output_directory)
    select_paths(output_directory, 20)
    with pytest.raises(UserError, match="no image of the random sample has a correction"):
        audit(output_directory)
    for content, message in (("{", "damaged"), ('{"format_version": 2}', "upgrade devit")):
        (output_directory / "samples/000001.json").write_text(content)
        with pytest.raises(UserError, match=message):
            audit(output_directory)


@pytest.mark.parametrize("options", [{"width": 0}, {"min_precision": 80}, {"min_recall": float("nan")}])
def test_invalid_option_is_refused(output_directory, options):
    with pytest.raises(UserError, match=next(iter(options))):
        audit(output_directory, **options)


def test_requirements_set_the_exit_status_after_the_result_is_printed(output_directory):
    correct_sample(output_directory, 40)
    assert invoke_cli("audit", output_directory, "--min-precision", 0.6).exit_code == 0
    result = invoke_cli("audit", output_directory, "--min-recall", 0.6, "--json")
    assert result.exit_code == 1 and "dog: recall is 0.000, below 0.6" in result.stderr
    assert json.loads(result.stdout) == audit(output_directory, min_recall=0.6)


def test_selected_thresholds_separate_true_from_false_candidates(output_directory, caplog):
    correct_sample(output_directory, 40)
    thresholds = select_thresholds(output_directory)
    assert list(thresholds) == ["cat", "dog"] and not audit(output_directory)["thresholds_changed"]
    assert "fewer than 5 objects of: owl" in caplog.text
    assert invoke_cli("rethreshold", output_directory, "--from-audit").exit_code == 0
    assert OutputDirectory.open(output_directory).run.thresholds == THRESHOLDS | thresholds
    assert "--seed 1 " in invoke_cli("audit", output_directory).stdout
    assert [audit(output_directory)["overall"][key] for key in ("precision", "recall")] == [1, 1]


@pytest.mark.parametrize(("image_count", "expected_range"), [(5, (0.47, 0.6)), (200, (0.7, 0.9))])
def test_weak_evidence_barely_moves_a_threshold(tmp_path, image_count, expected_range):
    rows = [
        make_row(
            f"{index}.png", ("cat", 0.9, make_cell(0)), *[("cat", 0.7, make_cell(1))] * (index % 5 == 0), uri="/absent"
        )
        for index in range(image_count)
    ]
    output_directory = write_run(tmp_path, {"cat": 0.5}, rows, shard_size=image_count)
    correct_images(
        output_directory, {path: [("cat", make_cell(0))] for path in select_paths(output_directory, image_count)}
    )
    assert expected_range[0] < select_thresholds(output_directory)["cat"] < expected_range[1]


def test_targets_select_the_threshold_that_just_reaches_them(tmp_path):
    is_true = [1, 1, 1, 1, 0, 1, 0, 0, 1, 0]  # For the scores 0.95, 0.85, ..., 0.05.
    rows = [make_row(f"{index}.png", ("cat", 0.95 - index / 10, make_cell(0)), uri="/absent") for index in range(10)]
    output_directory = write_run(tmp_path, {"cat": 0.5}, rows, shard_size=10)
    select_paths(output_directory, 10)
    objects = {f"{index}.png": [("cat", make_cell(0))] * flag for index, flag in enumerate(is_true)}
    correct_images(output_directory, objects | {"9.png": [("cat", make_cell(5))]})

    assert select_thresholds(output_directory, target_precision=0.9) == {"cat": 0.6}
    assert select_thresholds(output_directory, target_precision=0.8) == {"cat": 0.4}
    assert select_thresholds(output_directory, target_recall=0.8) == {"cat": 0.1}
    with pytest.raises(UserError, match="No threshold reaches the target for: cat"):
        select_thresholds(output_directory, target_recall=0.9)
    with pytest.raises(UserError, match="cannot be set for both"):
        select_thresholds(output_directory, target_precision=0.9, target_recall=0.9)
