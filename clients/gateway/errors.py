"""Failures in OpenAI's shape, with its statuses."""

from dataclasses import dataclass
from typing import Any

import grpc
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from lorakeet.common.errors import LONGEST_QUOTE, REASON_KEY

HTTP_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNIMPLEMENTED: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.PERMISSION_DENIED: 403,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 503,
    grpc.StatusCode.CANCELLED: 503,
}
# OpenAI's values for an error's `type` and `code`.
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
ERROR_CODES = {grpc.StatusCode.NOT_FOUND: "model_not_found", grpc.StatusCode.UNAUTHENTICATED: "invalid_api_key"}


class BadRequestError(Exception):
    """The gateway itself refuses a request. `param` names the field at fault, if one is."""

    def __init__(self, param: str | None, message: str) -> None:
        super().__init__(message)
        self.param = param


EXPECTED_ERRORS = (BadRequestError, ValidationError, HTTPException, grpc.RpcError)


@dataclass(frozen=True)
class Failure:
    """What a caller is told of an error."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None

    def as_json(self) -> dict[str, Any]:
        return {"error": {"message": self.message, "type": self._type(), "param": self.param, "code": self.code}}

    def _type(self) -> str:
        if self.status >= 500:
            return "server_error"
        return ERROR_TYPES.get(self.status, "invalid_request_error")


async def error_response(_request: Request, error: Exception) -> Response:
    """Starlette's handler for EXPECTED_ERRORS. It is a coroutine so that Starlette needs no thread to call it."""
    failure = describe(error)
    return JSONResponse(failure.as_json(), failure.status)


def describe(error: Exception) -> Failure:
    if isinstance(error, ValidationError):
        return _describe_invalid_body(error)
    if isinstance(error, HTTPException):
        return Failure(error.status_code, error.detail)
    if isinstance(error, grpc.RpcError):
        status = HTTP_STATUSES.get(error.code(), 500)
        return Failure(status, _message_of(error), code=_error_code(error))
    assert isinstance(error, BadRequestError)
    return Failure(400, str(error), param=error.param)


def shortened(text: str) -> str:
    """Cuts a caller's text to the length that an error may quote."""
    if len(text) > LONGEST_QUOTE:
        return f"{text[:LONGEST_QUOTE]}..."
    return text


def _message_of(error: grpc.RpcError) -> str:
    """gRPC's own words for a server that is not there would give a caller nothing but its private address."""
    details = error.details() or ""
    if error.code() == grpc.StatusCode.UNAVAILABLE and details.startswith("failed to connect"):
        return "the server is starting, has stopped or cannot be reached; retry once /health answers 200"
    return details


def _error_code(error: grpc.RpcError) -> str | None:
    """Returns the reason that the server gave, which is spelt as OpenAI's code is, or else the status's code."""
    trailers: Any = error.trailing_metadata() or ()
    for name, value in trailers:
        if name == REASON_KEY:
            return str(value)
    return ERROR_CODES.get(error.code())


def _describe_invalid_body(error: ValidationError) -> Failure:
    # Each alternative of a union reports a problem. The deepest is from the alternative that came closest.
    problem = max(error.errors(include_input=False), key=lambda problem: len(problem["loc"]))
    path = [shortened(str(step)) for step in problem["loc"] if not _names_an_alternative(step)]
    if not path:
        return Failure(400, f"the body: {problem['msg']}")
    return Failure(400, f"{'.'.join(path)}: {problem['msg']}", param=path[0])


def _names_an_alternative(step: int | str) -> bool:
    """Says whether a step of an error's path is pydantic's name for a member of a union, such as `list[str]`."""
    return isinstance(step, str) and (step == "str" or "[" in step)
