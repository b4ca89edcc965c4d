"""Reads the fields of a chat that hold a JSON object."""

import json
from typing import Any

from lorakeet.common.errors import InvalidArgumentError, first_line, quoted

MAX_SIZE = 256 << 10  # characters
MAX_DEPTH = 64


def parse_object(text: str, field: str, max_size: float = MAX_SIZE) -> dict[str, Any]:
    if len(text) > max_size:
        raise InvalidArgumentError(f"{field} has {len(text)} characters, past the limit of {max_size}")
    try:
        value = json.loads(text)
        # Python also parses NaN and halves of surrogate pairs. Writing the value back refuses both.
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
        _check_depth(value, depth=1)
    except RecursionError:
        raise InvalidArgumentError(f"{field} is nested past the limit of {MAX_DEPTH} levels") from None
    except ValueError as error:
        raise InvalidArgumentError(f"{field} is not valid JSON: {first_line(error)}") from error
    if not isinstance(value, dict):
        raise InvalidArgumentError(f"{field} must be a JSON object, not {quoted(value)}")
    return value


def _check_depth(value: Any, depth: int) -> None:
    if not isinstance(value, dict | list):
        return
    if depth > MAX_DEPTH:
        raise RecursionError
    children = value.values() if isinstance(value, dict) else value
    for child in children:
        _check_depth(child, depth + 1)
