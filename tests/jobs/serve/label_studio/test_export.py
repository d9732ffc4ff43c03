from xml.etree import ElementTree

from jobs.export import export
from jobs.serve.label_studio.config import find_rectangle_control
from tests.jobs.written_runs import make_row, write_run


def test_dollar_sign_in_a_class_is_no_variable_of_the_interface(tmp_path):
    thresholds = {"US$5": 0.5, "$image": 0.5, "coin": 0.5}
    export(write_run(tmp_path, thresholds, [make_row("a.png")]), tmp_path / "tasks.json", format="label-studio")
    config = (tmp_path / "tasks.label_config.xml").read_text(encoding="utf-8")
    assert not [label for label in ElementTree.fromstring(config).iter("Label") if "$" in label.get("value")]
    assert find_rectangle_control(config, list(thresholds)).labels == {name: name for name in thresholds}
