"""Read a file for another node. Ray may start a worker for every chunk, so this module must be quick to import."""

from pathlib import Path

_CHUNK_BYTES = 64 * 2**20


def read_file_chunk(path: Path, offset: int) -> bytes:
    """Read the chunk of the file `path` that starts at the byte `offset`. It is empty at the end of the file."""
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(_CHUNK_BYTES)
