"""The service's domain exceptions. `api/errors.py` maps them to HTTP status codes."""

import logging
import re

logger = logging.getLogger("devit")

RETRY_SECONDS = 1
_PATH_SEPARATOR = re.compile(r"[/\\]")


class ServiceError(Exception):
    """A request cannot be served. The message is sent to the client, so it must not contain a server path."""


class AuthenticationError(ServiceError):
    """The request lacks a valid token."""


class ForbiddenError(ServiceError):
    """The request's origin, or the URL that it names, is not allowed."""


class NotFoundError(ServiceError):
    """The requested bank, project or image does not exist."""


class ConflictError(ServiceError):
    """A name is taken or reserved, a bank is being built, or an edit is based on an outdated revision."""


class ReadTimeoutError(ServiceError):
    """The request body stalled."""


class PayloadTooLargeError(ServiceError):
    """A request body or a fetched image exceeds the size limit."""


class RetryableError(ServiceError):
    """The same request may succeed after `retry_seconds`."""

    def __init__(self, message: str, retry_seconds: int = RETRY_SECONDS) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class OverloadedError(RetryableError):
    """A queue or the memory budget is full."""


class UnavailableError(RetryableError):
    """No replica responds, or the bank directory is unreachable."""


def redact_server_error(subject: str, error: Exception) -> str:
    """Log an error about the server's own files, and describe it without any path or URL.

    Args:
        subject: What failed, in the client's terms, such as "bank birds".
        error: An error whose message has the usual form "PATH: cause".

    Returns:
        `subject`, followed by those clauses of the message that contain no path separator.
    """
    logger.warning("%s: %s", subject, error)
    clauses = [clause for clause in str(error).split(": ") if not _PATH_SEPARATOR.search(clause)]
    return ": ".join([subject, *(clauses or ["see the service's log"])])
