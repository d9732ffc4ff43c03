"""Read the metadata of a bank or model file without loading its tensors. Importable without torch."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError

from devit_model.errors import UserError
from prototypes.bank.schema import FileKind, Header
from prototypes.migrations import HEADER_VERSION, upgrade_header
from prototypes.storage import StoragePath, Url

METADATA_KEY = "devit"
_MAX_HEADER_SIZE = 100_000_000  # The limit of the safetensors format, in bytes.
_LENGTH_FIELD_SIZE = 8  # A safetensors file starts with the size of its JSON header.
_TENSOR_ALIGNMENT = 8
_ZIP_SIGNATURE = b"PK\x03\x04"
_PICKLE_SIGNATURE = b"\x80"


def is_torch_file(file: StoragePath) -> bool:
    """Test whether `file` starts like the output of `torch.save`: a zip archive, or a pickle in the legacy format."""
    prefix = file.read(0, _LENGTH_FIELD_SIZE + 1)
    is_safetensors = prefix[_LENGTH_FIELD_SIZE:] == b"{"  # Its length field may equal either signature.
    return not is_safetensors and prefix.startswith((_ZIP_SIGNATURE, _PICKLE_SIGNATURE))


def read_header(file: StoragePath, kind: FileKind) -> Header:
    """Read the metadata of a bank or model file, upgraded to the current format version.

    Args:
        file: The bank or model file.
        kind: The expected kind of file.

    Returns:
        The validated metadata.

    Raises:
        UserError: If the file is missing, damaged, of another kind, or of an unsupported format version.
    """
    stored = _read_stored_header(file, kind)
    fields = upgrade_header(stored.fields, str(file))
    actual_size = file.get_details()["size"]
    if actual_size != stored.file_size:
        raise UserError(f"{file}: truncated or damaged: it has {actual_size} bytes, not {stored.file_size}")
    try:
        header = Header.model_validate(fields)
    except ValidationError as error:
        raise UserError(f"{file}: damaged metadata at {'.'.join(map(str, error.errors()[0]['loc']))}") from error
    if header.kind != kind:
        raise UserError(f"{file}: a {header.kind} file, not a {kind}; pass it as --{header.kind}")
    return header


def describe_bank(bank: Url) -> dict[str, Any]:
    """Read a bank's metadata without loading its tensors.

    Args:
        bank: The path or URL of the bank file.

    Returns:
        The classes, thresholds, model, bands and validation results, with the `format_version` of the file.

    Raises:
        UserError: If the file is not a readable bank.
    """
    file = StoragePath.from_url(bank)
    description = read_header(file, "bank").model_dump(mode="json")
    return description | {"format_version": _read_stored_header(file, "bank").fields["format_version"]}


def read_shareable_bank(file: StoragePath, thresholds: Mapping[str, float] | None = None) -> bytes:
    """Read a bank file for distribution: in the current format, without example file names or local paths.

    Args:
        file: The bank file, of any supported format version.
        thresholds: New thresholds for some classes, by name. A changed class loses its precision and recall.

    Returns:
        The content of a bank file with the same tensors and, unless a threshold changed, the same fingerprint.

    Raises:
        UserError: If the file is not a readable bank, or `thresholds` has an unknown class or a value outside [0, 1].
    """
    read_header(file, "bank")
    data = file.read()
    # The header is parsed from `data` again, because the file may have been replaced between the two reads.
    data_offset = _LENGTH_FIELD_SIZE + int.from_bytes(data[:_LENGTH_FIELD_SIZE], "little")
    entries = json.loads(data[_LENGTH_FIELD_SIZE:data_offset])
    header = Header.model_validate(upgrade_header(json.loads(entries["__metadata__"][METADATA_KEY]), str(file)))
    shareable_header = header.remove_private_fields().replace_thresholds(thresholds or {})
    if shareable_header == header:
        return data
    entries["__metadata__"] = {METADATA_KEY: shareable_header.model_dump_json()}
    encoded_entries = json.dumps(entries).encode()
    encoded_entries += b" " * (-len(encoded_entries) % _TENSOR_ALIGNMENT)
    return len(encoded_entries).to_bytes(_LENGTH_FIELD_SIZE, "little") + encoded_entries + data[data_offset:]


def check_replaceable(file: StoragePath, kind: FileKind) -> None:
    """Check that writing to `file` would overwrite nothing but an earlier file of the same kind.

    Args:
        file: The output file, which need not exist.
        kind: The kind of file that will be written.

    Raises:
        UserError: If `file` is a non-empty file of any other kind, or of a newer format version.
    """
    if not (file.exists() and file.read(0, 1)):
        return
    message = f"{file}: exists and is not a devit {kind}; choose another --out, or delete it"
    try:
        fields = _read_stored_header(file, kind).fields
    except UserError as error:
        raise UserError(message) from error
    if fields.get("kind") != kind or fields["format_version"] > HEADER_VERSION:
        raise UserError(message)


class _StoredHeader(NamedTuple):
    fields: dict[str, Any]  # As stored, before any migration.
    file_size: int  # The size in bytes that the tensor offsets imply.


def _read_stored_header(file: StoragePath, kind: FileKind) -> _StoredHeader:
    length = int.from_bytes(file.read(0, _LENGTH_FIELD_SIZE), "little")
    data_offset = _LENGTH_FIELD_SIZE + length
    try:
        if not 0 < length <= _MAX_HEADER_SIZE:
            raise ValueError("no safetensors header")
        entries = json.loads(file.read(_LENGTH_FIELD_SIZE, data_offset))
        fields = json.loads(entries.pop("__metadata__")[METADATA_KEY])
        fields["format_version"] = int(fields["format_version"])
        data_size = max((entry["data_offsets"][1] for entry in entries.values()), default=0)
        return _StoredHeader(fields, data_offset + data_size)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{file}: not a devit {kind} file, or a damaged one") from error
