"""Read a single member of a zip file with one request. `zipfile.ZipFile` would first read the central directory."""

import io
import struct
import zipfile

from jobs.sources.members.locators import make_changed_error
from jobs.sources.members.stream import extend_timeout
from prototypes.images.limits import ImageError
from prototypes.storage import StoragePath

# The signature, the flags, the compression method, and the lengths of the name and of the extra field.
_LOCAL_HEADER = struct.Struct("<4s2xHH16xHH")
_SIGNATURE = b"PK\x03\x04"
_ENCRYPTED_FLAG = 0x1
_USUAL_HEADER_BYTES = 512  # A longer header costs a second request.


def make_zip_locator(member: zipfile.ZipInfo) -> str:
    """Return the values of `member` that its local header may lack."""
    return f"{member.CRC:08x}-{member.compress_size}"


def read_zip_member(archive: StoragePath, offset: int, size: int, locator: str) -> bytes:
    """Read and decompress a member, and verify its CRC.

    Args:
        archive: The zip file.
        offset: The position of the member's local header in `archive`, in bytes.
        size: The uncompressed size in bytes. No more is returned.
        locator: From `make_zip_locator`.

    Returns:
        The member's content.

    Raises:
        ImageError: The member is damaged or encrypted, or has an unsupported compression method.
        UserError: `archive` has no member at `offset`, because it changed after it was indexed.
    """
    crc, _, compressed_size = locator.partition("-")
    member = zipfile.ZipInfo()
    member.CRC = int(crc, 16)
    member.compress_size = int(compressed_size)
    member.file_size = size
    archive = extend_timeout(archive, member.compress_size)
    data = archive.read(offset, offset + _USUAL_HEADER_BYTES + member.compress_size)
    if len(data) < _LOCAL_HEADER.size or not data.startswith(_SIGNATURE):
        raise make_changed_error(archive)
    _, flags, member.compress_type, name_length, extra_length = _LOCAL_HEADER.unpack_from(data)
    if flags & _ENCRYPTED_FLAG:
        raise ImageError(f"{archive}: the zip member is encrypted; unpack the archive with its password")
    header_size = _LOCAL_HEADER.size + name_length + extra_length
    if header_size > _USUAL_HEADER_BYTES:
        data = archive.read(offset, offset + header_size + member.compress_size)
    stream = io.BytesIO(data)
    stream.seek(header_size)
    try:
        return zipfile.ZipExtFile(stream, "r", member).read(size)
    except NotImplementedError as error:
        method = zipfile.compressor_names.get(member.compress_type, member.compress_type)  # type: ignore[attr-defined]
        raise ImageError(f"{archive}: the compression method {method} is not supported; unpack the archive") from error
    except Exception as error:  # Each decompressor has its own exception type.
        raise ImageError(f"{archive}: damaged zip member: its content does not match its CRC") from error
