"""Turns exceptions into HTTP errors."""

from typing import Literal

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

from skillyard import errors
from skillyard.protocols.http.bodies import describe
from skillyard.sdk.jsonvalues import storable

ErrorCode = Literal[
    "invalid", "unauthenticated", "forbidden", "not_found", "timeout", "conflict", "too_large", "unavailable"
]

_FAILURES: dict[type[Exception], tuple[int, ErrorCode]] = {
    errors.TooLarge: (413, "too_large"),
    errors.Unauthenticated: (401, "unauthenticated"),
    errors.Forbidden: (403, "forbidden"),
    errors.NotFound: (404, "not_found"),
    errors.Conflict: (409, "conflict"),
    errors.Unavailable: (503, "unavailable"),
    errors.SkillyardError: (422, "invalid"),
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class ErrorDetail(TypedDict):
    code: ErrorCode
    message: str


class ErrorReply(TypedDict):
    error: ErrorDetail


def error_response(status: int, code: ErrorCode, message: str) -> Response:
    reply: ErrorReply = {"error": {"code": code, "message": storable(message)}}
    return JSONResponse(reply, status, _HEADERS.get(status))


def status_of(error: Exception) -> tuple[int, ErrorCode]:
    return next((how for kind, how in _FAILURES.items() if isinstance(error, kind)), (400, "invalid"))


async def handle_error(_http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}. The routes are described at /openapi.json."
        response = error_response(
            error.status_code, "not_found" if error.status_code == 404 else "invalid", message
        )
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError):
        error = errors.Invalid(describe(error.errors(), []))
    return error_response(*status_of(error), str(error))
