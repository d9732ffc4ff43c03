"""Stage the files of an export, a review or a report, and publish them only when all are complete."""

import errno
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from devit_model.errors import UserError
from jobs.export.checksums import check_replaceable, get_sidecar_name, make_sidecar
from jobs.output.directory import FILE_SUFFIXES, OutputDirectory
from prototypes.storage import StoragePath, is_disk_full

_RUN_ENTRIES = {*FILE_SUFFIXES, "archives", "backlog.json", "corrections", "samples", "run.json", "_success"}
_THREAD_COUNT = 16
_UPLOAD_BATCH_SIZE = 64
_INVALID_PATH_ERRNOS = {
    *(errno.EACCES, errno.EPERM, errno.EROFS),
    *(errno.EEXIST, errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP),
}


def check_outside(output: OutputDirectory, target: StoragePath) -> None:
    """Raise `UserError` if `target` is one of the files of the run `output`, or lies in one of its directories."""
    root, path = (os.path.realpath(file.url) if file.is_local else file.url for file in (output.root, target))
    if path.startswith(f"{root}/") and path.removeprefix(f"{root}/").partition("/")[0].lower() in _RUN_ENTRIES:
        raise UserError(f"{target}: is among the run's own files; choose another --to")


class StagedWriter:
    """Collects files in a local directory. Create it with `stage_files`."""

    def __init__(
        self, root: StoragePath, staging_directory: Path, replaced_format: str | None, defer_uploads: bool
    ) -> None:
        self.staging_directory = staging_directory
        self._root = root
        self._replaced_format = replaced_format
        self._defer_uploads = defer_uploads
        self._main_names: list[str] = []
        self._pending_names: list[str] = []
        self._created_names: list[str] = []  # What a rollback removes from `root`.

    def reserve_path(self, name: str) -> Path:
        """Return the local path at which to write the file `name`. It is published last, in the order of the calls.

        Raises:
            UserError: The file exists, and may not be replaced.
        """
        if self._replaced_format:
            check_replaceable(self._root / name, self._replaced_format)
        self._main_names.append(name)
        return self._make_path(name)

    def write_file(self, name: str, data: bytes) -> None:
        """Write `data` as the file `name`. A store receives such files in batches, so TMPDIR need not hold all."""
        self._make_path(name).write_bytes(data)
        if not self._root.is_local:
            self._pending_names.append(name)
            if len(self._pending_names) == _UPLOAD_BATCH_SIZE and not self._defer_uploads:
                self._upload_pending()

    def write_link(self, name: str, source: StoragePath) -> None:
        """Create `name` as a symbolic link to `source`. Both must be local."""
        self._make_path(name).symlink_to(source.url)

    def discard_file(self, name: str) -> None:
        """Do not publish the reserved file `name`, if there is one."""
        if name in self._main_names:
            self._main_names.remove(name)
            (self.staging_directory / name).unlink()

    def publish(self) -> None:
        """Move all files to their destination.

        Raises:
            UserError: A file that may not be replaced has appeared there.
        """
        if self._replaced_format:
            self._replace_files(self._replaced_format)
        elif self._root.is_local:
            for name in sorted(os.listdir(self.staging_directory)):
                if os.path.lexists((self._root / name).url):
                    raise UserError(f"{self._root / name}: was created by another process; choose another --to")
                self._created_names.append(name)
                self._move_file(name)
        else:
            self._upload_pending()
            for name in self._main_names:
                self._created_names.append(name)
                self._move_file(name)

    def roll_back(self) -> None:
        """Remove what was published so far. A store that fails is left as it is."""
        with suppress(UserError, OSError):
            _run_concurrently(self._remove_entry, reversed(self._created_names))

    def _replace_files(self, format: str) -> None:
        for name in self._main_names:
            sidecar = make_sidecar(self.staging_directory / name, self._root / name, format)
            self._make_path(get_sidecar_name(name)).write_bytes(sidecar)
        for name in [*map(get_sidecar_name, self._main_names), *self._main_names]:
            if not (self._root / name).exists():
                self._created_names.append(name)
            self._move_file(name)

    def _make_path(self, name: str) -> Path:
        path = self.staging_directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _upload_pending(self) -> None:
        self._created_names += self._pending_names
        _run_concurrently(self._move_file, self._pending_names)
        self._pending_names.clear()

    def _move_file(self, name: str) -> None:
        path = self.staging_directory / name
        if self._root.is_local:
            path.replace((self._root / name).url)
        else:
            (self._root / name).upload(path)
            path.unlink()

    def _remove_entry(self, name: str) -> None:
        entry = self._root / name
        if entry.is_local and os.path.isdir(entry.url):
            shutil.rmtree(entry.url)
        else:
            entry.remove()


@contextmanager
def stage_files(
    root: StoragePath, replaced_format: str | None = None, defer_uploads: bool = False
) -> Iterator[StagedWriter]:
    """Write files into a directory. After any exception, nothing that this call created remains.

    Args:
        root: The directory, which is created if it is missing.
        replaced_format: If given, each file gets a checksum, and may replace an unmodified one in this format.
        defer_uploads: Keep all files in the staging directory until the block ends.

    Yields:
        The writer. Its files are published when the block ends.

    Raises:
        UserError: `root` is not a valid, writable directory.
        OSError: The disk or TMPDIR is full, or failed.
    """
    staging_parent = root.url if root.is_local else gettempdir()
    try:
        with ExitStack() as rollback, ExitStack() as cleanup:
            try:
                _make_directories(Path(staging_parent), rollback)
                staging_directory = cleanup.enter_context(TemporaryDirectory(prefix=".devit-", dir=staging_parent))
            except OSError as error:
                if root.is_local and error.errno in _INVALID_PATH_ERRNOS:
                    raise UserError(f"{root}: cannot write there: {error.strerror}") from error
                raise
            writer = StagedWriter(root, Path(staging_directory), replaced_format, defer_uploads)
            rollback.callback(writer.roll_back)
            yield writer
            writer.publish()
            rollback.pop_all()
    except OSError as error:
        if is_disk_full(error):  # A failed write names no file, or a staged one that no longer exists.
            raise OSError(error.errno, error.strerror, staging_parent) from error
        raise


def _make_directories(directory: Path, rollback: ExitStack) -> None:
    for path in reversed([directory, *directory.parents]):
        if not os.path.isdir(path):
            rollback.callback(_remove_if_empty, path)
            path.mkdir(exist_ok=True)


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


def _run_concurrently(action: Callable[[str], None], names: Iterable[str]) -> None:
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        for batch in batched(names, _UPLOAD_BATCH_SIZE, strict=False):
            list(pool.map(action, batch))
