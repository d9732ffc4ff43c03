"""Classify storage errors as transient or permanent, retry the transient ones, and translate both to `UserError`."""

import errno
import re
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus

from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_random_exponential

from devit_model.errors import UserError
from prototypes.storage.timeouts import OperationTimeoutError

# The `user:password@` part of a URL, and query parameters such as those of a presigned URL.
_URL_CREDENTIALS = re.compile(
    r"(?<=://)[^/@\s]+@|(?<=[?&])[\w-]*(?:sig|signature|token|credential|key|keyid)=[^&\s]*", re.IGNORECASE
)
_NO_CREDENTIALS_MESSAGE = (
    "no AWS credentials; set AWS_PROFILE or AWS_ACCESS_KEY_ID, or AWS_EC2_METADATA_DISABLED=false for an instance role"
)
_INITIAL_BACKOFF_SECONDS = 0.2
_MAX_BACKOFF_SECONDS = 15

# Exceptions of botocore, aiohttp and Azure are matched by name, since importing those would slow every local command.
_CONNECTION_ERROR_NAMES = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "HTTPClientError",
    "IncompleteRead",
    "IncompleteReadError",
    "ResponseParserError",
    "ServiceRequestError",
    "TimeoutError",
}
_REQUEST_ERROR_NAMES = {"AzureError", "BotoCoreError", "ClientResponseError", "HttpError"}

_TRANSIENT_CLIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)
_NETWORK_DISK_ERRNOS = (errno.EIO, errno.ESTALE)
_EXPIRED_CREDENTIALS_CODES = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"}
_INVALID_TOKEN_CODES = {"InvalidToken", "InvalidTokenId"}


class PathNotFoundError(UserError):
    """The file, directory or bucket does not exist."""


class StorageUnavailableError(UserError):
    """Transient errors continued until the retry timeout. The file itself may be intact."""


def redact_credentials(text: str) -> str:
    """Remove the credentials from every URL in `text`."""
    return _URL_CREDENTIALS.sub("", text) if "://" in text else text


def is_disk_full(error: BaseException) -> bool:
    """Return whether `error` reports a full disk or an exceeded quota, which is not a mistake in the input."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_condition_failed(error: BaseException) -> bool:
    """Return whether a conditional rewrite raised `error` because the file had been replaced or deleted."""
    if any("GenerationMismatchError" in _get_class_names(cause) for cause in _iterate_causes(error)):  # gcsfs
        return True
    return get_http_status(error) in (HTTPStatus.NOT_FOUND, HTTPStatus.PRECONDITION_FAILED)


def call_with_retries[T](function: Callable[[], T], url: str, retry_timeout_seconds: float) -> T:
    """Call a storage operation, and retry transient errors with randomized exponential backoff.

    Args:
        function: The operation.
        url: The file or directory that it accesses, for error messages.
        retry_timeout_seconds: No retry is scheduled after this time. With 0, there is a single attempt.

    Returns:
        The result of `function`.

    Raises:
        StorageUnavailableError: The last attempt failed with a transient error.
        PathNotFoundError: `url` does not exist.
        UserError: The operation failed with another permanent storage error.
        OSError: The disk is full.
    """
    start_time = time.monotonic()
    try:
        try:
            return function()  # Setting up retries costs more than reading a small file.
        except Exception as error:
            remaining_seconds = retry_timeout_seconds - (time.monotonic() - start_time)
            if remaining_seconds <= 0 or not is_transient_error(error):
                raise
        retrying = Retrying(
            retry=retry_if_exception(is_transient_error),
            wait=wait_random_exponential(_INITIAL_BACKOFF_SECONDS, max=_MAX_BACKOFF_SECONDS),
            stop=stop_after_delay(remaining_seconds),
            reraise=True,
        )
        return retrying(function)
    except Exception as error:
        if isinstance(error, OSError) and is_disk_full(error):
            # Report `url`, not the name of a temporary file.
            raise OSError(error.errno, error.strerror, redact_credentials(url)) from error
        if user_error := _translate_error(error, url):
            raise user_error from error
        raise


def is_transient_error(error: BaseException) -> bool:
    """Return whether a retry may succeed after `error`: a lost connection, throttling or a server error."""
    if any(_get_class_names(cause) & _CONNECTION_ERROR_NAMES for cause in _iterate_causes(error)):
        return True
    if status := get_http_status(error):
        is_server_error = status >= HTTPStatus.INTERNAL_SERVER_ERROR and status != HTTPStatus.NOT_IMPLEMENTED
        return is_server_error or status in _TRANSIENT_CLIENT_STATUSES or _get_s3_error_code(error) == "RequestTimeout"
    return getattr(error, "errno", None) in _NETWORK_DISK_ERRNOS


def get_http_status(error: BaseException) -> int | None:
    """Return the HTTP status (300 or above) that botocore, aiohttp, Azure or gcsfs attached to `error` or a cause."""
    for cause in _iterate_causes(error):
        statuses = [getattr(cause, name, None) for name in ("status", "status_code", "code")]
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            statuses.insert(0, response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
        for status in statuses:
            if isinstance(status, int) and status >= HTTPStatus.MULTIPLE_CHOICES:
                return status
    return None


def _translate_error(error: Exception, url: str) -> UserError | None:
    """Return the error to show for `error` on `url`, or None if it is not a storage error."""
    public_url = redact_credentials(url)
    reason = redact_credentials(getattr(error, "strerror", None) or str(error) or type(error).__name__)
    if is_transient_error(error):
        return StorageUnavailableError(f"{public_url}: the store keeps failing: {reason}")
    code = _get_s3_error_code(error)
    if code in _EXPIRED_CREDENTIALS_CODES:
        return UserError(f"{public_url}: the AWS session token has expired ({code}); renew the credentials")
    if code in _INVALID_TOKEN_CODES:
        return UserError(
            f"{public_url}: the AWS session token is invalid or has expired ({code}); renew the credentials"
        )
    match error:
        case OperationTimeoutError():
            return OperationTimeoutError(f"{public_url}: {error}")
        case FileNotFoundError() | NotADirectoryError():
            is_bucket = code == "NoSuchBucket" or re.fullmatch("s3://[^/]+", url)
            return PathNotFoundError(f"{public_url}: {'no such bucket' if is_bucket else 'no such file or directory'}")
        case IsADirectoryError():
            return UserError(f"{public_url}: is a directory, not a file")
        case FileExistsError():
            return UserError(f"{public_url}: its parent directory cannot be created, because a file has that name")
        case PermissionError():
            return UserError(f"{public_url}: permission denied" + (f" ({code})" if code and not code.isdigit() else ""))
    class_names = _get_class_names(error)
    if "NoCredentialsError" in class_names:
        return UserError(f"{public_url}: {_NO_CREDENTIALS_MESSAGE}")
    if isinstance(error, OSError) or class_names & _REQUEST_ERROR_NAMES:
        return UserError(f"{public_url}: {reason}")
    return None


def _get_s3_error_code(error: BaseException) -> str | None:
    """Return the error code in the S3 response behind `error`, such as `NoSuchBucket`."""
    for cause in _iterate_causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            return response.get("Error", {}).get("Code")
    return None


def _get_class_names(error: BaseException) -> set[str]:
    """Return the names of the class of `error` and of its base classes."""
    return {error_class.__name__ for error_class in type(error).__mro__}


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and the chain of its explicit causes."""
    while error is not None:
        yield error
        error = error.__cause__
