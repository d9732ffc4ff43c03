"""Open a TIFF with rasterio, through devit's own storage layer.

GDAL sees a virtual directory with only that file. It therefore reads no sidecar, and opens no connection of its own.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any, BinaryIO, override
from warnings import filterwarnings

from prototypes.images.limits import ImageError
from prototypes.storage import StoragePath

if TYPE_CHECKING:
    from rasterio.io import DatasetReader

_VIRTUAL_NAME = "raster.tif"
_GDAL_OPTIONS = {
    "GDAL_CACHEMAX": 256 * 2**20,  # In bytes. The default is 5% of the machine's memory.
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
    "GDAL_PAM_ENABLED": "NO",
}

filterwarnings("ignore", message="Dataset has no geotransform")


def import_rasterio(purpose: str) -> ModuleType:
    """Import rasterio, or raise an `ImageError` that says that `purpose` needs the extra `geo`."""
    try:
        import rasterio
    except ImportError as error:
        raise ImageError(f"{purpose} needs rasterio; install it with `pip install 'devit[geo]'`") from error
    return rasterio


@contextmanager
def open_dataset(source: StoragePath | bytes) -> Iterator[DatasetReader]:
    """Open a TIFF for reading. The dataset must stay in the calling thread.

    Args:
        source: The file, or its content.

    Yields:
        The dataset.

    Raises:
        UserError: The store fails; `ImageError` if the file is damaged, or rasterio is not installed.
    """
    rasterio = import_rasterio("reading a GeoTIFF")
    storage_errors: list[BaseException] = []

    def open_stream(path: str, mode: str = "rb") -> _ErrorRecordingStream:
        if path != _VIRTUAL_NAME:
            raise FileNotFoundError(path)
        try:
            stream = io.BytesIO(source) if isinstance(source, bytes) else source.open()
        except BaseException as error:
            storage_errors.append(error)
            raise FileNotFoundError(path) from error
        return _ErrorRecordingStream(stream, storage_errors)

    try:
        with rasterio.Env(**_GDAL_OPTIONS), rasterio.open(_VIRTUAL_NAME, driver="GTiff", opener=open_stream) as dataset:
            yield dataset
    except rasterio.errors.RasterioError as error:
        if not storage_errors:
            raise ImageError(f"damaged image: {_describe_gdal_error(error)}") from error
    if storage_errors:
        raise storage_errors[0]


def _describe_gdal_error(error: BaseException) -> str:
    """Return the message of the innermost cause of `error`, without the virtual file's name."""
    while error.__cause__:
        error = error.__cause__
    return str(error).rpartition(_VIRTUAL_NAME)[2].lstrip(":,' ")


class _ErrorRecordingStream(io.RawIOBase):
    """Appends the exception of a failed read to `errors`, since it cannot propagate through GDAL's C code."""

    def __init__(self, stream: BinaryIO, errors: list[BaseException]) -> None:
        self._stream = stream
        self._errors = errors

    @override
    def read(self, size: int = -1, /) -> bytes:
        try:
            return b"" if self._errors else self._stream.read(size)
        except BaseException as error:
            self._errors.append(error)
            return b""

    @override
    def seek(self, *arguments: Any) -> int:
        return self._stream.seek(*arguments)

    @override
    def close(self) -> None:
        self._stream.close()
        super().close()
