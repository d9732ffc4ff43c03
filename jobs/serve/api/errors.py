"""Map exceptions to status codes. Every error response has the body `{"detail": "the cause"}`."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from devit_model.errors import UserError
from jobs.serve import errors


class ErrorResponse(BaseModel):
    """The cause of an error."""

    detail: str


HANDLED_EXCEPTIONS = (UserError, errors.ServiceError, HTTPException, RequestValidationError)
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorResponse, "description": "Rejected. After 429, retry as `Retry-After` specifies."},
    "503": {"model": ErrorResponse, "description": "No replica responds, or the bank directory is unreachable."},
}
_STATUS_BY_EXCEPTION: dict[type[Exception], int] = {
    errors.AuthenticationError: HTTPStatus.UNAUTHORIZED,
    errors.ForbiddenError: HTTPStatus.FORBIDDEN,
    errors.NotFoundError: HTTPStatus.NOT_FOUND,
    errors.ReadTimeoutError: HTTPStatus.REQUEST_TIMEOUT,
    errors.ConflictError: HTTPStatus.CONFLICT,
    errors.PayloadTooLargeError: HTTPStatus.CONTENT_TOO_LARGE,
    errors.OverloadedError: HTTPStatus.TOO_MANY_REQUESTS,
    errors.UnavailableError: HTTPStatus.SERVICE_UNAVAILABLE,
}


def add_error_handlers(app: FastAPI) -> None:
    """Make `app` respond to each of the expected exceptions with `handle_error`."""
    for exception_type in HANDLED_EXCEPTIONS:
        app.add_exception_handler(exception_type, handle_error)


def handle_error(request: Request, error: Exception) -> Response:
    """Create the response for an exception.

    Args:
        request: Unused; Starlette passes it to every exception handler.
        error: An instance of one of `HANDLED_EXCEPTIONS`.

    Returns:
        The JSON response. Its status is 422 unless the exception's type has another.
    """
    status = _STATUS_BY_EXCEPTION.get(type(error), HTTPStatus.UNPROCESSABLE_CONTENT)
    detail = str(error)
    headers: Mapping[str, str] | None = None
    match error:
        case errors.AuthenticationError():
            headers = {"WWW-Authenticate": "Bearer"}
        case errors.ReadTimeoutError():
            headers = {"Connection": "close"}
        case errors.RetryableError():
            headers = {"Retry-After": str(error.retry_seconds)}
        case HTTPException():  # From Starlette's router and form parser.
            status = error.status_code
            detail = error.detail
            headers = error.headers
        case RequestValidationError():
            first_error = error.errors()[0]
            detail = f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg'].removeprefix('Value error, ')}"
    # Escaped to ASCII, because a message may quote text that is not valid Unicode.
    return Response(json.dumps({"detail": detail}), int(status), headers, "application/json")
