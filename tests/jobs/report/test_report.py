"""The report, rendered in Chromium."""

import io
import json
import shlex

import numpy as np
import pytest
from axe_playwright_python.sync_playwright import Axe
from PIL import ExifTags, Image

from devit_model.errors import UserError
from jobs.evaluate.output import evaluate
from jobs.output.directory import OutputDirectory
from jobs.output.tables import make_images_schema, to_parquet
from jobs.report import report
from jobs.report.advice import judge_class
from prototypes.bank.schema import ClassRecord
from tests.jobs.corrected_runs import correct_images, invoke_cli, make_cell, select_paths
from tests.jobs.export.inputs import BOX, update_settings
from tests.jobs.written_runs import SPECIAL_CHARACTER_CLASSES, make_error_row, make_random_rows, make_row, write_run
from tests.tools import encode_test_image, make_coco_annotations, write_coco, write_files

MARKUP = ['"><img src=x onerror=alert(1)>', "</style></title><h1>x", "{{ 7 * 7 }} &amp;", "' onload='x", "w" * 150]


@pytest.fixture
def open_report(browser, tmp_path):
    """Return a function that opens a run's report. The page must cause no request, dialog, console message or error."""
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    events = []
    file = tmp_path / "report.html"
    page.on("request", lambda request: request.url.startswith(("data:", file.as_uri())) or events.append(request.url))
    for event in ("dialog", "console", "pageerror"):
        page.on(event, lambda payload: events.append(payload))

    def write_and_open(output_directory, **options):
        report(output_directory, file, **options)
        page.goto(file.as_uri(), timeout=180_000)
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        return page

    yield write_and_open
    page.close()
    assert not events


def get_texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_text_contents()]


def get_cells(page, selector):
    return page.eval_on_selector_all(selector, "rows => rows.map(r => [...r.cells].map(c => c.textContent.trim()))")


def test_html_in_names_is_escaped_and_does_not_overflow_the_page(open_report, tmp_path):
    classes = [*SPECIAL_CHARACTER_CLASSES, *MARKUP]
    paths = [f"{name}.png" for name in MARKUP]
    rows = make_random_rows(0, classes, paths)
    rows[0] = make_row(paths[0], *[(name, 0.9, BOX) for name in classes[5:]])
    output_directory = write_run(
        tmp_path, dict.fromkeys(classes, 0.3), [*rows, make_error_row("<script>x</script>.jpg", MARKUP[0])]
    )
    ground_truth = write_coco(
        tmp_path, make_coco_annotations({paths[0]: [(name, [8, 8, 16, 32]) for name in [*classes, "<i>other"]]})
    )
    page = open_report(output_directory, truth=ground_truth, title=MARKUP[1])

    assert page.locator("script, img:not([src^='data:']), [onerror], [onload]").count() == 0
    assert get_texts(page, "h1") == [MARKUP[1]] and page.title().startswith(MARKUP[1])
    for selector in ("#classes tbody th", "article h3", ".confusions thead bdi"):
        assert sorted(get_texts(page, selector)) == sorted(classes)
    assert paths[0] in get_texts(page, "#samples .path") and set(get_texts(page, ".path")) <= set(paths)
    assert get_cells(page, "#errors tbody tr") == [["<script>x</script>.jpg", MARKUP[0]]]
    assert "not scored: <i>other." in get_texts(page, "#accuracy > p")[0]
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_counts_histograms_and_galleries_cover_all_shards(open_report, tmp_path):
    scores = np.random.default_rng(0).permutation(np.arange(1, 100)) / 100
    rows = [
        make_row(f"{index}.png", *[("cat", score, BOX) for score in image_scores])
        for index, image_scores in enumerate(scores.reshape(9, 11))
    ]
    rows += [
        make_row("dog.png", ("dog", 0.9, BOX), ("dog", 0.8, BOX), ("dog", 0.7, BOX)),
        make_row("none.png"),
        make_error_row("x.jpg"),
    ]
    output = OutputDirectory.open(write_run(tmp_path, {"owl": 0.5, "dog": 0.5, "cat": 0.605}, rows))
    pruned_shard = make_images_schema(False).empty_table()
    output.get_file("images", 6).write(to_parquet(pruned_shard))
    page = open_report(output.root.url)

    assert get_texts(page, "#totals dd") == ["11", "42", "10", "3", "1"]
    assert [[row[column] for column in (0, 1, 3, 4)] for row in get_cells(page, "#classes tbody tr")] == [
        ["cat", "39", "9", "0.605"],
        ["dog", "3", "1", "0.500"],
        ["owl", "0", "0", "0.500"],
    ]
    for kind, expected_count in (("accepted", 39), ("rejected", 60)):
        assert sum(int(text.split()[0]) for text in get_texts(page, f"#class-2 rect.{kind} title")) == expected_count
    for gallery, top_score in (("confident", 99), ("borderline", 68), ("rejected", 60)):
        assert get_texts(page, f"#class-2 .{gallery} b") == [f"0.{top_score - index}" for index in range(8)]
    assert [get_texts(page, f"#class-1 .{name} b") for name in ("confident", "borderline")] == [
        ["0.90", "0.80"],
        ["0.70"],
    ]
    assert page.locator("#samples img").count() == 8 and page.locator("#accuracy, .notice").count() == 0


def test_metrics_match_eval_and_the_confusion_matrix_counts_every_box(open_report, tmp_path):
    candidates = [
        ("cat", 0.9, 0),
        ("dog", 0.95, 0),
        ("cat", 0.8, 20),
        ("dog", 0.7, 40),
        ("cat", 0.1, 60),
        ("owl", 0.9, 80),
    ]
    rows = [make_row("a.png", *[(label, score, [x, 0, x + 10, 10]) for label, score, x in candidates], size=(100, 20))]
    objects = [(label, [x, 0, 10, 10]) for label, x in [("cat", 0), ("dog", 20), ("dog", 40), ("cat", 60), ("cat", 80)]]
    output_directory = update_settings(
        write_run(tmp_path, dict.fromkeys(["cat", "dog", "owl"], 0.5), rows), multi_label=True
    )
    ground_truth = write_coco(tmp_path, make_coco_annotations({"a.png": objects}))
    page = open_report(output_directory, truth=ground_truth, classes=["cat", "dog"])
    metrics = evaluate(output_directory, ground_truth)

    assert get_texts(page, "#accuracy dd") == [
        f"{metrics[key]:.1%}" for key in ("ap", "ap50", "precision", "recall", "f1")
    ]
    assert get_cells(page, ".confusions tr")[1:] == [  # The columns: cat, dog, other classes, missed.
        ["cat", "1", "", "1", "1"],
        ["dog", "1", "1", "", ""],
        ["Other classes", "", "", "", ""],
        ["No object", "", "1", "", ""],
    ]
    points = page.locator("#class-0 polyline").get_attribute("points").split()
    assert (points[0], points[-1]) == ("0.0,0.0", "198.0,43.3")  # Two thirds precision, to two thirds recall.


def test_object_is_counted_under_one_class_and_false_classes_are_scored(open_report, tmp_path):
    candidates = [("cat", 0.9, BOX), ("dog", 0.8, BOX), ("owl", 0.7, [40, 8, 60, 40])]
    output_directory = write_run(tmp_path, dict.fromkeys(["cat", "dog", "owl"], 0.5), [make_row("a.png", *candidates)])
    page = open_report(
        output_directory, truth=write_coco(tmp_path, make_coco_annotations({"a.png": [("cat", [8, 8, 16, 32])]}))
    )
    assert [[row[0], row[1], *row[-4:]] for row in get_cells(page, "#classes tbody tr")] == [
        ["cat", "1", "100.0%", "100.0%", "100.0%", "100.0%"],
        ["owl", "1", "–", "0.0%", "–", "0.0%"],
        ["dog", "0", "–", "–", "–", "–"],
    ]
    assert page.locator("#samples .box").count() == 2
    assert page.locator("#class-1 .gallery figure").count() == 0


def test_boxes_align_with_objects_in_a_large_rotated_image(open_report, tmp_path):
    upright = Image.new("RGB", (3200, 4000), "blue")
    exif = Image.Exif()
    box = [2600, 100, 3180, 1100]
    upright.paste("red", box)
    exif[ExifTags.Base.Orientation] = 6
    write_files(tmp_path, {"a.jpg": encode_test_image(upright.rotate(90, expand=True), "JPEG", exif=exif)})
    rows = [make_row("a.jpg", ("cat", 0.9, box), size=upright.size, uri=str(tmp_path / "a.jpg"))]
    page = open_report(write_run(tmp_path, {"cat": 0.5}, rows))
    page.add_style_tag(content=".box { opacity: 0 }")
    for thumbnail in (page.locator("#samples .thumbnail"), page.locator(".confident .thumbnail")):
        red, _, blue = np.asarray(Image.open(io.BytesIO(thumbnail.screenshot())).convert("RGB"), int).T
        xs, ys = np.nonzero(red - blue > 100)
        thumbnail_bounds = thumbnail.bounding_box()
        box_bounds = thumbnail.locator(".box").bounding_box()
        assert [
            box_bounds["x"] - thumbnail_bounds["x"],
            box_bounds["y"] - thumbnail_bounds["y"],
            box_bounds["width"],
            box_bounds["height"],
        ] == pytest.approx([xs.min(), ys.min(), np.ptp(xs), np.ptp(ys)], abs=3)


def test_missing_images_and_an_unfinished_run_are_noted(open_report, tmp_path):
    output_directory = write_run(tmp_path, {"cat": 0.5}, [make_row("a.png", ("cat", 0.9, BOX))])
    (output_directory / "_SUCCESS").unlink()
    (tmp_path / "photos").rename(tmp_path / "moved")
    unfinished, missing = get_texts(open_report(output_directory), ".notice")
    assert "unfinished" in unfinished and "1 of the images" in missing
    assert open_report(output_directory, images=tmp_path / "moved").locator("img").count() == 4


def test_class_details_and_error_rows_are_truncated(open_report, tmp_path):
    rows = [make_row("a.png", ("c1202", 0.9, BOX)), *(make_error_row(f"{index}.jpg") for index in range(250))]
    page = open_report(write_run(tmp_path, {f"c{index}": 0.5 for index in range(1203)}, rows, shard_size=90))
    assert [page.locator(selector).count() for selector in ("#classes tbody tr", "article", "#errors tbody tr")] == [
        1203,
        24,
        200,
    ]
    assert get_texts(page, "article h3")[0] == "c1202" and "first 200 of 250" in get_texts(page, "#errors p")[0]


def test_cli_reports_an_empty_run_and_overwrites_only_a_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output_directory = write_run(tmp_path, {"cat": 0.5}, [])
    result = invoke_cli("report", output_directory, "--to", "r.html", "--title", "Cats", "--class", "CAT")
    assert (result.exit_code, result.stdout) == (0, "Wrote r.html\n"), result.stderr
    assert "<title>Cats" in (tmp_path / "r.html").read_text()
    (tmp_path / "r.html").write_text("<p>mine")
    for target, message in (
        (tmp_path / "r.html", "has been modified"),
        (output_directory / "manifest/r.html", "the run's own"),
    ):
        with pytest.raises(UserError, match=message):
            report(output_directory, target)


def test_crop_opens_its_image_with_the_detection_highlighted(open_report, tmp_path):
    rows = [
        make_row(f"{index}.png", ("cat", 0.9 - index / 10, BOX), ("cat", 0.1, [32, 0, 64, 24])) for index in range(2)
    ]
    page = open_report(write_run(tmp_path, {"cat": 0.5}, rows))
    assert page.locator(".viewer:visible").count() == 0
    crop = page.locator("#class-0 .rejected figure", has_text="1.png").locator("a")
    crop.scroll_into_view_if_needed()
    scroll_position = page.evaluate("scrollY")
    crop.click()

    assert get_texts(page, ".viewer:visible figcaption") == ["1.png"]
    assert get_texts(page, ".marker:visible") == ["cat 0.10"]
    image_bounds = page.locator(".viewer:visible img").bounding_box()
    marker_bounds = page.locator(".marker:visible").bounding_box()
    assert marker_bounds["x"] == pytest.approx(image_bounds["x"] + image_bounds["width"] / 2, abs=1)
    page.mouse.click(640, 450)
    assert page.locator(".viewer:visible").count() == 0 and page.evaluate("scrollY") == scroll_position
    assert not [
        item["id"] for item in Axe().run(page).response["violations"] if item["impact"] in ("serious", "critical")
    ]


def test_audit_decides_the_verdicts_and_human_boxes_are_counted(open_report, tmp_path):
    rows = [make_row(f"{index}.png", ("cat", 0.9, make_cell(0)), ("dog", 0.8, make_cell(1))) for index in range(40)]
    output_directory = write_run(tmp_path, dict.fromkeys(["cat", "dog", "owl"], 0.5), rows, shard_size=40)
    page = open_report(output_directory)
    assert get_texts(page, ".verdict") == ["Unknown"] * 3
    assert "--strategy random" in get_texts(page, "#next code")[0]

    correct_images(output_directory, {path: [("cat", make_cell(0))] for path in select_paths(output_directory, 20)})
    page = open_report(output_directory)
    assert [[" ".join(cell.split()) for cell in row[:4]] for row in get_cells(page, "#trust tbody tr")] == [
        ["cat", "Reliable Precision and recall are high", "100% (91–100)", "100% (91–100)"],
        ["dog", "Unreliable Many false detections", "0% (0–9)", "–"],
        ["owl", "Unknown Nothing found", "–", "–"],
    ]
    assert [row[1] for row in get_cells(page, "#classes tbody tr")] == ["40", "20", "0"]
    assert set(get_texts(page, "#class-0 .gallery b")) == {"0.90"}
    assert get_texts(page, "#next code")[0] == f"devit rethreshold {output_directory} --from-audit"


def test_json_names_the_images_to_check_and_quotes_the_next_command(tmp_path):
    rows = [
        make_row("sure.png", ("cat", 0.99, make_cell(0))),
        make_row("blank.png"),
        make_row("near-miss.png", ("cat", 0.49, make_cell(1))),
        make_row("checked.png", ("cat", 0.495, make_cell(2))),
    ]
    output_directory = write_run(tmp_path / "my $HOME", {"cat": 0.5}, rows)
    correct_images(output_directory, {"checked.png": []})
    summary = json.loads(invoke_cli("report", output_directory, "--to", tmp_path / "report.html", "--json").stdout)
    assert summary["uncertain_images"] == ["near-miss.png", "sure.png"]
    assert (summary["empty"], summary["empty_images"]) == (2, ["near-miss.png", "blank.png"])
    assert shlex.split(summary["next_commands"][0])[:3] == ["devit", "review", str(output_directory)]


@pytest.mark.parametrize(
    ("precision", "held_out_recall", "expected_level"),
    [
        ((0.9, 0.8, 0.95), 0.1, "reliable"),
        ((0.9, 0.6, 0.99), 0.1, "promising"),
        ((0.6, 0.4, 0.8), 1, "doubtful"),
        ((None, 0.2, 0.6), 1, "unreliable"),
        ((None, 0.2, 0.9), 1, "unknown"),
        (None, 0.4, "doubtful"),
        (None, 1, "unknown"),
    ],
)
def test_verdict_follows_the_intervals_and_else_the_held_out_recall(precision, held_out_recall, expected_level):
    measurement = precision and {
        "precision": precision[0],
        "precision_interval": precision[1:],
        "recall": precision[0] and 0.9,
        "recall_interval": (0.8, 1),
    }
    record = ClassRecord(name="cat", examples=10, threshold=0.5, precision=1, recall=held_out_recall)
    assert judge_class(record, 5, measurement).level == expected_level
