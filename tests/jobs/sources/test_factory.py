"""Detection of the source type, on the reference inputs."""

import json

import pytest

from prototypes.storage import StoragePath
from tests.jobs.label.collection import read_verified_rows
from tests.tools import get_reference_directory


@pytest.mark.parametrize("case", ["manifest-backslashes", "nas-and-bin-folders", "tar-hard-link"])
def test_reference_collections_give_the_expected_rows(label, tmp_path, case):
    directory = get_reference_directory("input_cases") / case
    specification = json.loads((directory / "expected.json").read_text())
    label(directory / specification["input"], tmp_path / "out")
    rows = read_verified_rows(tmp_path / "out")
    assert rows[["status", "width", "height"]].to_dict("index") == specification["expected"]["rows"]
    assert all(StoragePath(uri).read().startswith((b"\x89PNG", b"\xff\xd8")) for uri in rows.uri)
