"""Failures in OpenAI's shape, with its statuses."""

from typing import Any

import grpc
from pydantic import ValidationError
from starlette.exceptions import HTTPException

STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNIMPLEMENTED: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.PERMISSION_DENIED: 403,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNAVAILABLE: 503,
}
TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
CODES = {grpc.StatusCode.NOT_FOUND: "model_not_found", grpc.StatusCode.UNAUTHENTICATED: "invalid_api_key"}


class BadRequestError(Exception):
    def __init__(self, param: str | None, message: str) -> None:
        super().__init__(message)
        self.param = param


EXPECTED = (BadRequestError, ValidationError, HTTPException, grpc.RpcError)


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    status, message, param, code = 400, str(error), getattr(error, "param", None), None
    if isinstance(error, ValidationError):
        problem = max(error.errors(include_input=False), key=lambda problem: len(problem["loc"]))
        param = str(problem["loc"][0]) if problem["loc"] else None
        message = f"{'.'.join(map(str, problem['loc'])) or 'the body'}: {problem['msg']}"
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, grpc.RpcError):
        status, message, code = STATUSES.get(error.code(), 500), error.details() or "", CODES.get(error.code())
    kind = "server_error" if status >= 500 else TYPES.get(status, "invalid_request_error")
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}
