"""The kinds of files and directories that a listing skips. Each is a plural noun phrase, printed after a count."""

import posixpath

HIDDEN_FILES = "hidden files"
HIDDEN_DIRECTORIES = "hidden directories"
SYSTEM_DIRECTORIES = "system directories"
OUTPUT_DIRECTORIES = "devit output directories"
UNREADABLE_DIRECTORIES = "unreadable directories"
NON_UTF8_NAMES = "files whose name is not UTF-8"
UNRESOLVED_LINKS = "tar links to no file"
SPECIAL_MEMBERS = "sparse or special tar members"
ZIP_LINKS = "symbolic links in zip files"
TABLES_WITHOUT_IMAGES = "Parquet files without the image column"
_OTHER_FILES = "files with no extension"
_MAX_EXTENSION_LENGTH = 8


def get_file_kind(path: str) -> str:
    """Return the kind under which the file `path` is counted, such as ".json files"."""
    name = posixpath.basename(path)
    if name.startswith("."):
        return HIDDEN_FILES
    extension = posixpath.splitext(name)[1][1:].lower()
    # A sequence number or a hash is no extension, and each would add a kind.
    is_extension = extension.isalnum() and not extension.isdecimal() and len(extension) <= _MAX_EXTENSION_LENGTH
    return f".{extension} files" if is_extension else _OTHER_FILES
