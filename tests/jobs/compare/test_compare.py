"""`devit compare`."""

import json

import numpy as np
import pytest

from devit_model.errors import UserError
from jobs.compare import compare
from jobs.compare.matching import DetectionArrays, match_runs
from prototypes.structures.boxes import compute_box_iou
from tests.jobs.corrected_runs import correct_images, invoke_cli, make_cell
from tests.jobs.written_runs import SPECIAL_CHARACTER_CLASSES, make_error_row, make_random_rows, make_row, write_run


@pytest.fixture
def output_directories(tmp_path):
    """Two runs with one kept, one lost, one gained and one renamed detection in a.png."""
    first_rows = [
        make_row("same.png", ("cat", 0.9, make_cell(0))),
        make_row("a.png", ("cat", 0.9, make_cell(0)), ("cat", 0.9, make_cell(1)), ("dog", 0.9, make_cell(2))),
        make_row("failed.png", ("cat", 0.9, make_cell(0))),
    ]
    second_candidates = [("Cat", 0.6, [1, 0, 8, 7]), ("Cat", 0.2, make_cell(1)), ("owl", 0.9, make_cell(2))]
    second_rows = [
        make_error_row("failed.png"),
        make_row("new.png"),
        make_row("a.png", *second_candidates, ("owl", 0.9, make_cell(3))),
        make_row("same.png", ("Cat", 0.9, make_cell(0))),
    ]
    return (
        write_run(tmp_path / "first", {"cat": 0.5, "dog": 0.5}, first_rows),
        write_run(tmp_path / "second", {"owl": 0.5, "Cat": 0.5}, second_rows),
    )


def test_detections_are_counted_as_kept_gained_lost_or_renamed(output_directories):
    result = compare(*output_directories)
    assert {name: list(row.values()) for name, row in result["per_class"].items()} == {
        "Cat": [3, 2, 2, 0, 1, 0, 0],  # first, second, kept, gained, lost, renamed_out, renamed_in
        "dog": [1, 0, 0, 0, 0, 1, 0],
        "owl": [0, 2, 0, 1, 0, 0, 1],
    }
    assert result["renames"] == [{"from": "dog", "to": "owl", "detections": 1}]
    assert result["most_changed"] == [{"path": "a.png", "gained": 1, "lost": 1, "renamed": 1}]
    assert [result[key] for key in ("images", "changed_images", "only_in_first", "only_in_second")] == [2, 1, 1, 1]
    assert json.loads(invoke_cli("compare", *output_directories, "--json").stdout) == result
    assert "Images compared: 2; changed: 1." in invoke_cli("compare", *output_directories).stdout


def test_corrected_image_is_compared_by_its_human_boxes(output_directories):
    correct_images(output_directories[1], {"same.png": []})
    assert compare(*output_directories)["per_class"]["Cat"]["lost"] == 2


def test_images_are_paired_by_content_if_their_paths_differ(tmp_path):
    def write_images(name, hashes):
        rows = [make_row(path, ("cat", 0.9, make_cell(int(value))), sha256=value) for path, value in hashes.items()]
        return write_run(tmp_path / name, {"cat": 0.5}, rows)

    first = write_images("first", {"a.png": "1", "copy.png": "1", "edited.png": "2", "b.png": "3"})
    result = compare(
        first, write_images("second", {"b.png": "3", "x/a.png": "1", "x/copy.png": "1", "edited.png": "4"})
    )
    assert [result[key] for key in ("images", "changed_images", "only_in_first", "only_in_second")] == [3, 0, 1, 1]
    for other in (write_images("third", {"a.png": "5"}), write_images("empty", {})):
        with pytest.raises(UserError, match="no labeled image in common"):
            compare(first, other, tmp_path / "page.html")
    assert not (tmp_path / "page.html").exists()


@pytest.mark.parametrize("seed", range(5))
def test_matching_equals_a_greedy_pass_over_all_pairs(seed, monkeypatch):
    monkeypatch.setattr("jobs.compare.matching._MAX_BATCH_PAIRS", 100)
    rng = np.random.default_rng(seed)

    def make_detections(count):
        corners = rng.uniform(0, 20, (count, 2))
        boxes = np.hstack([corners, corners + rng.uniform(10, 30, (count, 2))]).astype(np.float32)
        return DetectionArrays(rng.integers(3, size=count), rng.integers(2, size=count), boxes, np.ones(count))

    first = make_detections(60)
    second = make_detections(20 * seed)
    ious = compute_box_iou(first.boxes[:, None], second.boxes) * (first.image_indices[:, None] == second.image_indices)
    priorities = ious + (first.class_indices[:, None] == second.class_indices)
    expected = {}
    for row, column in sorted(np.argwhere(ious >= 0.5).tolist(), key=lambda pair: -priorities[*pair]):
        if row not in expected and column not in expected.values():
            expected[row] = column
    first_matches, second_matches = match_runs(first, second)
    assert {row: column for row, column in enumerate(first_matches) if column >= 0} == expected
    assert {row: column for column, row in enumerate(second_matches) if row >= 0} == expected


def test_page_shows_both_runs_with_names_as_text(browser, output_directories, tmp_path):
    file = tmp_path / "page.html"
    page = browser.new_page(viewport={"width": 390, "height": 900})
    compare(*output_directories, file)
    page.goto(file.as_uri())
    changes = page.eval_on_selector_all(
        "article figure",
        "figures => figures.map(f => [...f.querySelectorAll('.box')].map(box => box.classList[1]).sort())",
    )
    assert changes == [["kept", "lost", "renamed"], ["gained", "kept", "renamed"]]

    paths = [f'"><img src=x onerror=alert({index})>.png' for index in range(30)]
    thresholds = dict.fromkeys(SPECIAL_CHARACTER_CLASSES, 0.1)
    runs = [
        write_run(tmp_path / str(seed), thresholds, make_random_rows(seed, SPECIAL_CHARACTER_CLASSES, paths), 30)
        for seed in range(2)
    ]
    result = compare(*runs, file)
    page.reload()
    assert page.locator("article h3").all_text_contents() == [image["path"] for image in result["most_changed"]]
    assert page.locator("#classes tbody th").all_text_contents() == SPECIAL_CHARACTER_CLASSES
    assert page.locator("script, [onerror]").count() == 0 and page.locator("img").count() == 48
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.close()

    file.write_text("mine")
    with pytest.raises(UserError, match="has been modified"):
        compare(*runs, file)
