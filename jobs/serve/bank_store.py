"""The directory of named banks. It holds all of the service's state, shared by all replicas and across restarts."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal

from pydantic import ValidationError

from devit_model.errors import UserError
from jobs.serve.errors import ConflictError, NotFoundError, UnavailableError, redact_server_error
from jobs.serve.messages import BankSource, BuildProgress
from jobs.serve.settings import ServiceSettings
from prototypes.bank.header import check_replaceable, read_header, read_shareable_bank
from prototypes.bank.schema import Header
from prototypes.storage import PathNotFoundError, StoragePath, StorageUnavailableError, get_file_version
from prototypes.storage.schema import Record

DEFAULT_BANK = "default"
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"
NAME_RULE = "use 1 to 64 letters, digits, dots, dashes or underscores, without spaces, and start with a letter or digit"
HEARTBEAT_SECONDS = 1
_HEARTBEAT_TIMEOUT_SECONDS = 60
_BANK_SUFFIX = ".safetensors"
_BUILD_SUFFIX = ".build.json"
_SOURCE_CACHE_SIZE = 256


def is_valid_name(name: str) -> bool:
    """Check that `name` follows `NAME_RULE`, as the names of banks and projects must."""
    return re.fullmatch(NAME_PATTERN, name) is not None


class BuildRecord(Record):
    """The file that exists beside a bank during its build, and after a failed build."""

    format_version: Literal[1, 2] = 2  # Version 1 has only `updated` and `error`.
    updated: float
    error: str | None = None
    progress: BuildProgress | None = None
    is_cancelled: bool = False


class BankStore:
    """Reads and writes banks by name. Every method may raise `UnavailableError`, and no message contains a path."""

    def __init__(self, settings: ServiceSettings) -> None:
        self.directory = StoragePath.from_url(settings.banks)
        self.has_default = bool(settings.bank or settings.model)
        self._default_source = BankSource(DEFAULT_BANK, tuple(settings.bank), settings.model, settings.classes)
        self._get_cached_source = lru_cache(_SOURCE_CACHE_SIZE)(self._read_source)

    def list_names(self) -> list[str]:
        """List the default bank, if any, and then the stored banks and builds in sorted order."""
        with convert_storage_errors():
            files = self.directory.list_files()
        suffixes = (_BANK_SUFFIX, _BUILD_SUFFIX)
        stems = {file.removesuffix(suffix) for file in files for suffix in suffixes if file.endswith(suffix)}
        names = sorted(filter(is_valid_name, stems - {DEFAULT_BANK}))
        return [DEFAULT_BANK, *names] if self.has_default else names

    def get_source(self, name: str) -> BankSource:
        """Get the current version of the bank `name`.

        The result is cached for up to a second, because a storage request can take longer than a detection.

        Raises:
            NotFoundError: The bank does not exist.
        """
        return self._get_cached_source(name, int(time.monotonic()))

    def get_bank_file(self, name: str) -> StoragePath:
        """Get the location of the stored bank `name`, which need not exist."""
        return self.directory / f"{name}{_BANK_SUFFIX}"

    def read_bank_header(self, name: str) -> Header:
        """Read the metadata of the stored bank `name`.

        Raises:
            NotFoundError: The bank does not exist.
            UserError: The file is not a valid bank.
        """
        with _convert_bank_errors(name):
            return read_header(self.get_bank_file(name), "bank")

    def read_bank(self, name: str, thresholds: Mapping[str, float] | None = None) -> bytes:
        """Read the bank `name` for download, without the file names and paths that older banks contain.

        `thresholds` replace those of the classes that they name.

        Raises:
            NotFoundError: The bank does not exist, or is not a single file.
            UserError: The file is not a valid bank, or lacks a class of `thresholds`.
        """
        source = self.get_source(name)
        if source.model:
            raise NotFoundError(f"the bank {name} needs a separate model file, so it cannot be downloaded")
        with _convert_bank_errors(name):
            return read_shareable_bank(StoragePath.from_url(source.files[0]), thresholds)

    def read_build_record(self, name: str) -> BuildRecord | None:
        """Read the record of a running or failed build of `name`. A build without a recent heartbeat has failed."""
        with convert_storage_errors():
            try:
                record = BuildRecord.model_validate_json(self._get_build_file(name).read())
            except PathNotFoundError:
                return None
            except ValidationError:
                return BuildRecord(updated=0, error=f"{name}{_BUILD_SUFFIX} is damaged, or from a newer devit")
        if record.error is None and time.time() - record.updated > _HEARTBEAT_TIMEOUT_SECONDS:
            error = "the service stopped during the build; start it again"
            return BuildRecord(updated=record.updated, error=error)
        return record

    def claim_name(self, name: str, replace: bool) -> None:
        """Reserve a name for a build. Of concurrent gateways, only one succeeds.

        Args:
            name: The bank's name.
            replace: Whether a bank of that name may exist.

        Raises:
            ConflictError: The name is taken, reserved or being built.
        """
        self._check_modifiable(name)
        build_file = self._get_build_file(name)
        with convert_storage_errors():
            if not replace and self.get_bank_file(name).exists():
                raise ConflictError(f"the bank {name} exists; choose another name, or add replace=true")
            previous_record = self.read_build_record(name)
            if previous_record and previous_record.error:
                build_file.remove()
            if not build_file.create(_serialize_build_record()):
                raise _make_building_error(name)

    def write_heartbeat(self, name: str, progress: BuildProgress | None) -> bool:
        """Record that the build of `name` is running with `progress`, and return whether it has been cancelled."""
        is_cancelled = False

        def update_record(content: bytes | None) -> bytes:
            nonlocal is_cancelled
            is_cancelled = bool(content and BuildRecord.model_validate_json(content).is_cancelled)
            return _serialize_build_record(progress=progress, is_cancelled=is_cancelled)

        with convert_storage_errors():
            self._get_build_file(name).update(update_record)
        return is_cancelled

    def cancel_build(self, name: str) -> None:
        """Ask the gateway that runs the build of `name` to stop it, or raise `NotFoundError` if none runs."""

        def update_record(content: bytes | None) -> bytes | None:
            if content is None or BuildRecord.model_validate_json(content).error:  # It has just ended.
                return None
            return _serialize_build_record(is_cancelled=True)

        record = self.read_build_record(name)
        if record is None or record.error:
            raise NotFoundError(f"the bank {name} is not being built")
        with convert_storage_errors():
            self._get_build_file(name).update(update_record)

    def write_failure(self, name: str, error: str) -> None:
        """Record that the build of `name` failed with the message `error`."""
        with convert_storage_errors():
            self._get_build_file(name).write(_serialize_build_record(error=error))

    def write_bank(self, name: str, content: bytes) -> None:
        """Store `content` as the bank `name`."""
        with convert_storage_errors():
            self.get_bank_file(name).write(content)
        self._get_cached_source.cache_clear()

    def release_name(self, name: str) -> None:
        """Remove the build record of `name`."""
        self._get_cached_source.cache_clear()
        with convert_storage_errors():
            self._get_build_file(name).remove()

    def set_thresholds(self, name: str, thresholds: Mapping[str, float]) -> None:
        """Replace the thresholds of the classes in `thresholds`, in the stored bank `name`.

        Raises:
            ConflictError: The name is reserved or being built.
            UserError: The bank lacks one of the classes.
        """
        self._check_modifiable(name)
        self._read_idle_record(name)
        self.write_bank(name, self.read_bank(name, thresholds))

    def delete_bank(self, name: str) -> None:
        """Delete the bank `name` and the record of its failed build.

        Raises:
            NotFoundError: Neither exists.
            ConflictError: The name is reserved or being built.
        """
        self._check_modifiable(name)
        record = self._read_idle_record(name)
        with convert_storage_errors():
            if record is None and not self.get_bank_file(name).exists():
                raise _make_not_found_error(name)
            self.get_bank_file(name).remove()
        self.release_name(name)

    def _read_source(self, name: str, cache_epoch: int) -> BankSource:
        if name != DEFAULT_BANK:
            source = BankSource(name, (self.get_bank_file(name).url,))
        elif self.has_default:
            source = self._default_source
        else:
            raise NotFoundError("the service has no default bank; name one with bank=, or start it with --bank")
        with convert_storage_errors():
            try:
                versions = [get_file_version(StoragePath.from_url(url).get_details()) for url in source.files]
            except PathNotFoundError as error:
                if name == DEFAULT_BANK:  # Its file was removed after startup, which is not the client's error.
                    raise
                raise _make_not_found_error(name) from error
        return replace(source, version=" ".join(versions))

    def _read_idle_record(self, name: str) -> BuildRecord | None:
        """Read the record of a failed build, or raise `ConflictError` if a build is running."""
        record = self.read_build_record(name)
        if record and record.error is None:
            raise _make_building_error(name)
        return record

    def _check_modifiable(self, name: str) -> None:
        """Clients cannot modify the default bank, or a file that is not a bank."""
        bank_file = self.get_bank_file(name)
        if name == DEFAULT_BANK or bank_file.url in self._default_source.files:
            raise ConflictError(f"the name {name} is reserved for the bank that the service starts with")
        with convert_storage_errors():
            if not bank_file.exists():
                return
        try:
            check_replaceable(bank_file, "bank")
        except UserError as error:
            raise ConflictError(f"{bank_file.name} is in the bank directory, but is not a bank") from error

    def _get_build_file(self, name: str) -> StoragePath:
        return self.directory / f"{name}{_BUILD_SUFFIX}"


def _serialize_build_record(**fields: Any) -> bytes:
    return BuildRecord(updated=time.time(), **fields).model_dump_json().encode()


def _make_not_found_error(name: str) -> NotFoundError:
    return NotFoundError(f"no bank is named {name}, or it is not built yet; GET /v1/banks lists them")


def _make_building_error(name: str) -> ConflictError:
    return ConflictError(f"the bank {name} is being built; wait until it is ready")


@contextmanager
def convert_storage_errors() -> Iterator[None]:
    """Raise a `UserError` of the bank directory as an `UnavailableError` that contains no path."""
    try:
        yield
    except UserError as error:
        raise UnavailableError(redact_server_error("the bank storage is unavailable", error)) from error


@contextmanager
def _convert_bank_errors(name: str) -> Iterator[None]:
    try:
        yield
    except PathNotFoundError as error:
        raise _make_not_found_error(name) from error
    except StorageUnavailableError as error:
        raise UnavailableError(redact_server_error(f"bank {name}", error)) from error
    except UserError as error:
        raise UserError(redact_server_error(f"bank {name}", error)) from error
