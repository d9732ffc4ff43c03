"""Saving corrections, and the effective labels that readers get."""

import pandas as pd
import pytest

from devit_model.errors import UserError
from jobs.output.corrections import Correction, CorrectionConflictError, read_effective_corrections, save_corrections
from jobs.output.directory import OutputDirectory
from jobs.output.finalize import finalize_output
from jobs.output.tables import make_detections_table
from prototypes.annotations.structures import Instance
from prototypes.progress import ignore_progress
from tests.jobs.written_runs import make_error_row, make_row, write_run

LEFT = (1, 2, 20, 22)
RIGHT = (30, 2, 50, 22)


@pytest.fixture
def output(tmp_path):
    rows = [
        make_row("a.png", ("cat", 0.9, LEFT), ("dog", 0.6, LEFT), ("dog", 0.7, RIGHT), sha256="a"),
        make_row("b.png", ("cat", 0.8, LEFT), ("cat", 0.2, RIGHT), sha256="b"),
        make_row("c.png", ("dog", 0.8, LEFT), sha256="c"),
        make_error_row("d.png"),
    ]
    output = OutputDirectory.open(write_run(tmp_path, {"cat": 0.5, "dog": 0.5}, rows))
    finalize_output(output, ignore_progress)
    return output


def read_detections(output, path):
    detections = pd.read_parquet((output.root / "detections").url).query("path == @path")
    return list(zip(detections["label"], detections["x0"], detections["source"], strict=True))


def test_human_boxes_replace_the_detections_of_their_image_only(output):
    instances = [Instance("1", "DOG", LEFT), Instance("2", "cat", LEFT)]
    assert save_corrections(output, 0, [Correction(1, "a", instances, [RIGHT], revision=0)]) == {1: 1}

    assert read_detections(output, "a.png") == [("dog", 1, "human"), ("cat", 1, "human")]
    assert read_detections(output, "b.png") == [("cat", 1, "model")]
    model_rows = output.read_shard(0, model_only=True)
    assert model_rows["label_source"].to_pylist() == ["human", "model"]
    assert make_detections_table(model_rows)["label"].to_pylist() == ["cat", "dog", "cat"]
    ((image, correction),) = read_effective_corrections(output)
    assert (image["path"], correction.rejected_boxes, correction.revision) == ("a.png", [RIGHT], 1)


def test_a_stale_revision_or_content_hash_is_a_conflict_and_a_repeated_save_is_not(output):
    first = Correction(1, "a", [Instance("1", "dog", LEFT)], revision=0)
    save_corrections(output, 0, [first])
    assert save_corrections(output, 0, [first]) == {1: 1}
    for stale in (Correction(1, "a", [], revision=0), Correction(1, "other", [], revision=1)):
        with pytest.raises(CorrectionConflictError):
            save_corrections(output, 0, [Correction(2, "b", []), stale])
    assert len(output.read_corrections(0)) == 1


def test_missing_or_damaged_corrections_are_refused(output, tmp_path):
    save_corrections(output, 0, [Correction(2, "b", [])])
    finalize_output(output, ignore_progress)
    file = tmp_path / "out/corrections/000000.parquet"
    file.write_bytes(b"")
    with pytest.raises(UserError, match="damaged; restore it"):
        output.read_shard(0)
    file.unlink()
    for open_output in (OutputDirectory.open, lambda root: OutputDirectory.claim(root, output.run)):
        with pytest.raises(UserError, match=r"000000\.parquet: is missing, and corrections cannot be rebuilt"):
            open_output(output.root)
    file.with_suffix(".parquet.lost").touch()
    finalize_output(OutputDirectory.open(output.root), ignore_progress)
    assert read_detections(output, "b.png") == [("cat", 1, "model")]


def test_reverting_restores_the_detections_and_keeps_the_history(output):
    save_corrections(output, 0, [Correction(2, "b", [])])
    assert read_detections(output, "b.png") == []
    assert save_corrections(output, 0, [Correction(2, "b", None)]) == {2: 2}
    assert read_detections(output, "b.png") == [("cat", 1, "model")]
    assert output.read_corrections(0)["boxes"].to_pylist() == [[], None]


def test_rejected_boxes_accumulate_until_an_instance_covers_them(output):
    save_corrections(output, 0, [Correction(1, "a", [], [LEFT])])
    save_corrections(output, 0, [Correction(1, "a", [], [RIGHT])])
    save_corrections(output, 0, [Correction(1, "a", [Instance("1", "cat", LEFT)])])
    assert output.read_corrections(0)["rejected_boxes"].to_pylist() == [
        [list(LEFT)],
        [list(LEFT), list(RIGHT)],
        [list(RIGHT)],
    ]
    save_corrections(output, 0, [Correction(1, "a", [], [LEFT], replaces_rejected_boxes=True)])
    assert output.read_corrections(0)["rejected_boxes"][-1].as_py() == [list(LEFT)]


@pytest.mark.parametrize(
    ("shard_index", "correction", "message"),
    [
        (0, Correction(1, "a", [Instance("7", "cat", (70, 0, 90, 9))]), "box 7.*no area inside the image"),
        (0, Correction(1, "a", [Instance("7", "cat", (0, 0, float("nan"), 9))]), "box 7"),
        (0, Correction(1, "a", [Instance("7", " ", LEFT)]), "not a valid class name"),
        (0, Correction(3, "c", []), "not in shard 0"),
        (1, Correction(4, None, []), "has an `error` row"),
    ],
)
def test_an_invalid_correction_is_refused(output, shard_index, correction, message):
    with pytest.raises(UserError, match=message):
        save_corrections(output, shard_index, [correction])
    assert not output.list_file_indices("corrections")
