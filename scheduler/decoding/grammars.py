"""Turns a JSON Schema, a regex or a list of choices into a grammar for llguidance."""

import json
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from lorakeet.common.errors import InvalidArgumentError, first_line
from lorakeet.scheduler.decoding.messages import Rule

# Fixed spacing keeps a small model from writing blanks for ever.
JSON_DEFAULTS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# A keyword is never ignored, whatever options the schema itself sets.
JSON_OVERRIDES = {"lenient": False, "coerce_one_of": False}
SHORT_ESCAPES = 'nrbtf\\"'  # all of JSON's but \u

# Where the first space is dropped, a text may follow one, and a text that starts with a space must.
SPACED_TEXT = 'start: SPACED\nSPACED: " " TEXT | (TEXT & ~/ (?s:.*)/)'
SPACED_JSON = 'start: " "? @value'


def grammar_of(rule: Rule) -> str:
    if rule.field == "json_schema":
        return grammar_of_schema(parse_schema(rule.texts[0]), rule.drops_first_space)
    if rule.field == "regex":
        text = f"/{regex_to_lark(rule.texts[0], '')}/"
    else:
        text = " | ".join(json.dumps(option) for option in rule.texts)
    start = SPACED_TEXT if rule.drops_first_space else "start: TEXT"
    return LLMatcher.grammar_from_lark(f"{start}\nTEXT: {text}")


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


def grammar_of_schema(schema: dict[str, Any], drops_first_space: bool = False) -> str:
    text = json.dumps(schema)
    defaults: Any = JSON_DEFAULTS
    overrides: Any = JSON_OVERRIDES
    if '"patternProperties"' in text and not _has_control_characters(text):
        # llguidance matches a key as it is spelled, so "\u0061" would escape the pattern for "a".
        defaults = JSON_DEFAULTS | {"json_allowed_escapes": SHORT_ESCAPES}
    try:
        grammar = LLMatcher.grammar_from_json_schema(text, defaults=defaults, overrides=overrides)
    except ValueError as error:
        raise _not_a_schema(first_line(error)) from error
    if not drops_first_space:
        return grammar
    value = json.loads(grammar)["grammars"][0] | {"name": "value"}
    return json.dumps({"grammars": [{"lark_grammar": SPACED_JSON}, value]})


def _has_control_characters(schema_text: str) -> bool:
    """Says whether a schema may ask for a character that JSON can only spell by its number."""
    return any(escape in schema_text for escape in (r"\u000", r"\u001", r"\u007f", r"\\x"))


def _not_a_schema(cause: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"json_schema is not a JSON Schema: {cause}")
