"""Write a user's path into a command that devit suggests."""

import os
import shlex

from prototypes.storage import Url, redact_credentials


def quote_path(path: Url) -> str:
    """Quote `path` as one argument of a POSIX shell, without any credentials that it has."""
    text = redact_credentials(os.fspath(path))
    return shlex.quote(f"./{text}" if text.startswith("-") else text)
