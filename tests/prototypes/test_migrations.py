"""Upgrades of stored formats. tests/compatibility reads files that a release wrote."""

import pytest

from devit_model.errors import UserError
from prototypes.migrations import upgrade_run_record


@pytest.mark.parametrize("version", [3, 4, 5])
def test_run_record_is_upgraded_with_its_fields_unchanged(version):
    assert upgrade_run_record({"format_version": version, "bank": "a"}, "run.json") == {
        "format_version": 5,
        "bank": "a",
    }


@pytest.mark.parametrize(("version", "cause"), [(2, "oldest supported version is 3"), (6, "upgrade devit")])
def test_run_record_of_an_unsupported_version_is_refused(version, cause):
    with pytest.raises(UserError, match=rf"run\.json: its format version is {version}.*{cause}"):
        upgrade_run_record({"format_version": version}, "run.json")
