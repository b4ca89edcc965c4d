"""A chat's own variables for its template, which transformers takes as keyword arguments."""

import json
from typing import Any

from lorakeet.common.errors import InvalidArgumentError, first_line, quoted

MAX_SIZE = 256 << 10  # characters
MAX_DEPTH = 64
TOO_DEEP = f"chat.template_arguments is nested past the limit of {MAX_DEPTH} levels"

# transformers reads these itself, so they would change the rendering or the encoding and never reach the template.
RESERVED_NAMES = frozenset(
    {
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversation",
        "conversations",
        "max_length",
        "messages",
        "padding",
        "return_assistant_tokens_mask",
        "return_dict",
        "return_tensors",
        "sanitize_control_tokens",
        "tokenize",
        "tokenizer_kwargs",
        "truncation",
    }
)


def parse_arguments(text: str) -> dict[str, Any]:
    if not text:
        return {}
    if len(text) > MAX_SIZE:
        raise InvalidArgumentError(f"chat.template_arguments has {len(text)} characters, past the limit of {MAX_SIZE}")
    arguments = _parse_json(text)
    if not isinstance(arguments, dict):
        raise InvalidArgumentError(f"chat.template_arguments must be a JSON object, not {quoted(arguments)}")
    _check_depth(arguments, depth=1)
    reserved = arguments.keys() & RESERVED_NAMES
    if reserved:
        raise InvalidArgumentError(f"chat.template_arguments may not set {min(reserved)}, which the server sets")
    return arguments


def _parse_json(text: str) -> Any:
    try:
        value = json.loads(text)
        # Python also parses NaN and halves of surrogate pairs. Writing the value back refuses both.
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except RecursionError:
        raise InvalidArgumentError(TOO_DEEP) from None
    except ValueError as error:
        raise InvalidArgumentError(f"chat.template_arguments is not valid JSON: {first_line(error)}") from error
    return value


def _check_depth(value: Any, depth: int) -> None:
    if not isinstance(value, dict | list):
        return
    if depth > MAX_DEPTH:
        raise InvalidArgumentError(TOO_DEEP)
    children = value.values() if isinstance(value, dict) else value
    for child in children:
        _check_depth(child, depth + 1)
