"""Turns a request's JSON Schema, regex or list of choices into a grammar for llguidance."""

import json
from collections.abc import Sequence

from llguidance import LLMatcher

from lorakeet.common.errors import InvalidArgumentError, first_line
from lorakeet.protos import inference_pb2 as pb

MAX_CHARACTERS = 256 << 10


def grammar_of(message: pb.GenerateRequest) -> str:
    _check_size(message)
    if message.HasField("regex"):
        return LLMatcher.grammar_from_regex(message.regex)
    if message.HasField("choices"):
        return _grammar_of_choices(message.choices.options)
    try:
        return _grammar_of_schema(message.json_schema)
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"json_schema is not a JSON Schema: {first_line(error)}") from error


def _check_size(message: pb.GenerateRequest) -> None:
    choices_size = sum(len(option) + 1 for option in message.choices.options)  # An empty option counts too.
    size = len(message.json_schema) + len(message.regex) + choices_size
    if size > MAX_CHARACTERS:
        raise InvalidArgumentError(f"the constraint has {size} characters, past the limit of {MAX_CHARACTERS}")


def _grammar_of_choices(options: Sequence[str]) -> str:
    if not options or not all(options):
        raise InvalidArgumentError("choices needs at least one option, and none may be empty")
    alternatives = " | ".join(json.dumps(option) for option in options)
    return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {alternatives}")


def _grammar_of_schema(text: str) -> str:
    schema = json.loads(text)
    if schema is True:  # JSON Schema's way to allow any value
        text = "{}"
    elif not isinstance(schema, dict):
        raise ValueError("it is not an object")
    return LLMatcher.grammar_from_json_schema(
        text,
        # Fixed spacing keeps a small model from writing blanks for ever.
        defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
        # A keyword is never ignored, whatever options the schema itself sets.
        overrides={"lenient": False, "coerce_one_of": False},
    )
