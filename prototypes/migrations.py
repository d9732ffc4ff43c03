"""Upgrades of stored formats to their current versions. Importable without torch."""

from typing import Any

from devit_model.errors import UserError

HEADER_VERSION = 6  # The format version of bank and model files.
MIN_HEADER_VERSION = 4
RUN_RECORD_VERSION = 5  # The format version of an output directory's `run.json`.
MIN_RUN_RECORD_VERSION = 3
CORRECTIONS_VERSION = 1  # The format version of the files in an output directory's `corrections/`.


def upgrade_header(fields: dict[str, Any], source: str) -> dict[str, Any]:
    """Upgrade the metadata of a bank or model file to `HEADER_VERSION`.

    Tensors need no upgrade: versions 5 and 6 only add optional ones.

    Args:
        fields: The stored metadata, with an integer `format_version`.
        source: The file's name, for error messages.

    Returns:
        The metadata in the current format.

    Raises:
        UserError: If `format_version` is outside the supported range.
    """
    version = fields["format_version"]
    remedy = "create it again with `devit bank build` or `devit train`"
    _check_version(version, MIN_HEADER_VERSION, HEADER_VERSION, source, remedy)
    if version == 4:
        fields = fields | {"bands": None}
    return fields | {"format_version": HEADER_VERSION}


def upgrade_run_record(fields: dict[str, Any], source: str) -> dict[str, Any]:
    """Upgrade the content of an output directory's `run.json` to `RUN_RECORD_VERSION`.

    Args:
        fields: The parsed JSON, with an integer `format_version`.
        source: The file's name, for error messages.

    Returns:
        The content in the current format.

    Raises:
        UserError: If `format_version` is outside the supported range.
    """
    version = fields["format_version"]
    remedy = "run `devit label` again with a new output directory"
    _check_version(version, MIN_RUN_RECORD_VERSION, RUN_RECORD_VERSION, source, remedy)
    # Version 4 adds `runtimes` and the settings `multi_label` and `bands`. Version 5 adds `validation`, `banks`,
    # `remaps` and `corrected_labels`. All take their defaults.
    return fields | {"format_version": RUN_RECORD_VERSION}


def check_corrections_version(version: int, source: str) -> None:
    """Raise a UserError if the format `version` of the corrections file `source` is unsupported."""
    _check_version(version, CORRECTIONS_VERSION, CORRECTIONS_VERSION, source, "restore it")


def _check_version(version: int, min_version: int, max_version: int, source: str, remedy: str) -> None:
    """Raise a UserError if `version` is unsupported. `remedy` says how to replace a file that is too old."""
    if version > max_version:
        raise UserError(f"{source}: its format version is {version}, newer than {max_version}; upgrade devit")
    if version < min_version:
        raise UserError(
            f"{source}: its format version is {version}, and the oldest supported version is {min_version}; {remedy}"
        )
