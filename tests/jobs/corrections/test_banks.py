"""`devit bank build OUT`."""

import json

import pytest
from typer.testing import CliRunner

from jobs.cli import app
from jobs.corrections.job import correct
from prototypes.storage import compute_sha256
from tests.jobs.written_runs import make_row, write_annotations, write_run
from tests.tools import make_coco_annotations, open_sample_image, write_coco

LEFT = (1, 2, 20, 22)
RIGHT = (30, 2, 50, 22)


@pytest.mark.slow
def test_a_correction_replaces_the_earlier_annotations_of_its_image(tmp_path, caplog):
    file = tmp_path / "photos/a.png"
    file.parent.mkdir()
    open_sample_image("coffee.png").resize((64, 48)).save(file)
    earlier_examples = write_coco(file.parent, make_coco_annotations({"a.png": [("fox", [30, 2, 20, 20])]}))
    candidates = ("cat", 0.9, LEFT), ("dog", 0.6, RIGHT)
    row = make_row("a.png", *candidates, uri=str(file), sha256=compute_sha256(file.read_bytes()))
    output_directory = write_run(tmp_path, {"cat": 0.5, "dog": 0.5}, [row])
    correct(output_directory, write_annotations(tmp_path / "corrections/boxes.json", {"a.png": [("cat", LEFT)]}))

    command = f"bank build {earlier_examples} {output_directory} --no-fit --json --out {tmp_path / 'bank'}"
    result = CliRunner().invoke(app, command, catch_exceptions=False)

    assert [(record["name"], record["examples"]) for record in json.loads(result.stdout)["classes"]] == [("cat", 1)]
    assert "lacks its classes dog" in caplog.text + result.stderr
