"""`devit eval` on an output directory."""

from collections import Counter

import pytest

from devit_model.errors import UserError
from jobs.cli.quality_printing import print_metrics
from jobs.evaluate.output import evaluate
from jobs.output.class_mapping import RemapStep
from jobs.output.directory import OutputDirectory
from prototypes.storage import StoragePath
from tests.jobs.corrected_runs import correct_images, invoke_cli
from tests.jobs.written_runs import make_error_row, make_row, write_run
from tests.tools import make_coco_annotations, write_coco


@pytest.fixture
def camera_output(tmp_path):
    """An output of six directories with the same file name, and a cat at other coordinates in each."""
    rows = [
        make_row(f"camera{index}/1.png", ("cat", 0.9, [10 * index, 0, 10 * index + 9, 9]), uri="/absent")
        for index in range(6)
    ]
    return write_run(tmp_path, {"cat": 0.5}, [*rows, make_error_row("broken.png")])


@pytest.mark.parametrize("max_buffered_bytes", [0, 2**27])
def test_each_shard_is_read_once_and_names_match_their_rows_at_any_buffer_size(
    camera_output, tmp_path, monkeypatch, max_buffered_bytes
):
    monkeypatch.setattr("jobs.evaluate.output._MAX_BUFFERED_BYTES", max_buffered_bytes)
    read_counts = Counter()
    original_read = StoragePath.read

    def count_read(file, *byte_range):
        read_counts[file.name] += 1
        return original_read(file, *byte_range)

    monkeypatch.setattr(StoragePath, "read", count_read)
    objects = {f"data/camera{index}/1.png": [("cat", [10 * index, 0, 9, 9])] for index in (5, 0)}
    metrics = evaluate(
        camera_output, write_coco(tmp_path, make_coco_annotations(objects | {"broken.png": [("cat", [0, 0, 9, 9])]}))
    )
    assert [metrics[name] for name in ("images", "precision", "recall")] == pytest.approx([3, 1, 2 / 3])
    assert [count for name, count in read_counts.items() if name.endswith(".parquet")] == [1] * 4
    with pytest.raises(UserError, match=r"could be camera0/1\.png or camera1/1\.png"):
        evaluate(camera_output, write_coco(tmp_path, make_coco_annotations({"1.png": [("cat", [0, 0, 9, 9])]})))


def test_recall_counts_every_accepted_detection_although_ap_counts_only_100(tmp_path):
    rows = [make_row("a.png", *[("cell", 0.9, [index, 0, index + 1, 1]) for index in range(200)], size=(200, 1))]
    ground_truth = write_coco(
        tmp_path, make_coco_annotations({"a.png": [("cell", [index, 0, 1, 1]) for index in range(200)]})
    )
    metrics = evaluate(write_run(tmp_path, {"cell": 0.5}, rows), ground_truth)
    assert (metrics["recall"], metrics["ap"]) == (1, pytest.approx(51 / 101))


def test_false_positives_of_a_class_absent_from_the_ground_truth_are_shown_and_counted(tmp_path, capsys):
    candidates = [("cat", 0.9, [0, 0, 9, 9]), ("dog", 0.8, [20, 0, 29, 9]), ("dog", 0.7, [40, 0, 49, 9])]
    rejected = ("owl", 0.1, [0, 20, 9, 29])
    output_directory = write_run(
        tmp_path, dict.fromkeys(["cat", "dog", "owl"], 0.5), [make_row("a.png", *candidates, rejected)]
    )
    metrics = evaluate(
        output_directory, write_coco(tmp_path, make_coco_annotations({"a.png": [("cat", [0, 0, 9, 9])]}))
    )

    assert [metrics[name] for name in ("ap", "precision", "recall", "f1")] == [1, 0.5, 1, 0.5]
    assert metrics["not_in_truth"] == {"dog": 2}
    assert list(metrics["per_class"]) == ["cat", "dog"]
    assert metrics["per_class"]["dog"] == {
        **dict.fromkeys(["ap", "ap50", "ap75", "recall", "recall_interval"]),
        **{"precision": 0, "f1": 0, "objects": 0, "accepted": 2, "true_positives": 0},
        "precision_interval": pytest.approx([0, 0.975]),
    }
    print_metrics(metrics)
    assert "false positives: dog (2)" in capsys.readouterr().out


def test_ground_truth_with_another_aspect_ratio_is_refused(tmp_path):
    output_directory = write_run(tmp_path, {"cat": 0.5}, [make_row("a.png", ("cat", 0.9, [0, 0, 9, 9]), size=(64, 48))])
    ground_truth = write_coco(tmp_path, make_coco_annotations({"a.png": [("cat", [0, 0, 9, 9])]}, size=(200, 50)))
    with pytest.raises(UserError, match="another aspect ratio"):
        evaluate(output_directory, ground_truth)


def test_counts_and_intervals_are_the_models_and_requirements_set_the_exit_status(camera_output, tmp_path):
    objects = {f"camera{index}/1.png": [("cat", [10 * min(index, 3), 0, 9, 9])] for index in range(6)}
    ground_truth = write_coco(tmp_path, make_coco_annotations(objects))
    correct_images(camera_output, {"camera5/1.png": [("cat", [30, 0, 39, 9])]})
    cat = evaluate(camera_output, ground_truth)["per_class"]["cat"]
    assert [cat[name] for name in ("objects", "accepted", "true_positives")] == [6, 6, 4]
    assert cat["precision_interval"] == cat["recall_interval"] == pytest.approx([0.2228, 0.9567], abs=1e-4)

    assert invoke_cli("eval", camera_output, "--truth", ground_truth, "--min-recall", 0.6).exit_code == 0
    result = invoke_cli("eval", camera_output, "--truth", ground_truth, "--min-precision", 0.7)
    assert result.exit_code == 1 and "0.667 (0.22-0.96)" in result.stdout
    assert result.stderr == "devit: cat: precision is 0.667, below 0.7\n"


def test_ground_truth_may_use_a_class_name_from_before_a_remap(camera_output, tmp_path):
    step = RemapStep(mapping={"cat": "feline"})
    OutputDirectory.open(camera_output).update_run(lambda run: run.with_changes(remaps=[step]))
    objects = {"camera0/1.png": [("cat", [0, 0, 9, 9])], "camera1/1.png": [("feline", [10, 0, 9, 9])]}
    metrics = evaluate(camera_output, write_coco(tmp_path, make_coco_annotations(objects)))
    assert (metrics["per_class"]["feline"]["true_positives"], metrics["not_in_bank"]) == (2, [])
