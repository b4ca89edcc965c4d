"""Turns a JSON Schema into a grammar for llguidance."""

import json
from typing import Any

from llguidance import LLMatcher

from lorakeet.common.errors import InvalidArgumentError, first_line, one_line

# Fixed spacing keeps a small model from writing blanks for ever.
JSON_DEFAULTS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# A keyword is never ignored, whatever options the schema itself sets.
JSON_OVERRIDES = {"lenient": False, "coerce_one_of": False}
SHORT_ESCAPES = 'nrbtf\\"'  # all of JSON's but \u
MAX_CAUSE_LENGTH = 400  # characters of llguidance's error that are passed on


def parse_schema(text: str) -> dict[str, Any]:
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _not_a_schema(first_line(error)) from error
    if schema is True:  # JSON Schema's way to allow any value
        return {}
    if not isinstance(schema, dict):
        raise _not_a_schema("it is not an object")
    return schema


def grammar_of_schema(schema: dict[str, Any]) -> str:
    text = json.dumps(schema)
    defaults: Any = JSON_DEFAULTS
    overrides: Any = JSON_OVERRIDES
    if '"patternProperties"' in text and not _has_control_characters(text):
        # llguidance matches a key as it is spelled, so "\u0061" would escape the pattern for "a".
        defaults = JSON_DEFAULTS | {"json_allowed_escapes": SHORT_ESCAPES}
    try:
        return LLMatcher.grammar_from_json_schema(text, defaults=defaults, overrides=overrides)
    except ValueError as error:
        raise _not_a_schema(first_line(error)) from error


def schema_error(schema: dict[str, Any]) -> str:
    """Returns why llguidance cannot enforce a schema, or nothing if it can."""
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar_of_schema(schema))
    return one_line(messages[0])[:MAX_CAUSE_LENGTH] if is_error else ""


def is_satisfiable(schema: dict[str, Any]) -> bool:
    return "Unsatisfiable" not in schema_error(schema)


def _has_control_characters(schema_text: str) -> bool:
    """Says whether a schema may ask for a character that JSON can only spell by its number."""
    return any(escape in schema_text for escape in (r"\u000", r"\u001", r"\u007f", r"\\x"))


def _not_a_schema(cause: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"json_schema is not a JSON Schema: {cause}")
