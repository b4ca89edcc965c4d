"""Reads the text between a call's tags, with transformers' response parser."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from lorakeet.scheduler.chat.calls.dialects import gemma_as_json, python_as_json
from lorakeet.scheduler.chat.calls.formats import GEMMA_QUOTE, Call, Syntax
from lorakeet.scheduler.chat.calls.xml_values import typed_arguments
from lorakeet.scheduler.schemas.subschemas import Schema

DOUBLE_QUOTED = ('"', r'(?:[^"\\]|\\.)*+"')
SINGLE_QUOTED = ("'", r"(?:[^'\\]|\\.)*+'")
GEMMA_QUOTED = (GEMMA_QUOTE, f".*?{re.escape(GEMMA_QUOTE)}")
XML_PARAMETER = ("<parameter=", ".*?</parameter>")

CALL_KEYS = {"name", "arguments", "parameters", "id", "type"}


@dataclass(frozen=True)
class Reader:
    region: Mapping[str, Any]  # a field of a response template
    strings: tuple[tuple[str, str], ...] = (DOUBLE_QUOTED,)  # for each kind, its start and a regex for the rest
    respell: Callable[[str], str] = str


JSON_REGION = {"open_pattern": r"\A\s*(?=[\[{])", "content": "json"}
NAMED = {"transform": {"name": "{name}", "arguments": "{content}"}}
MISTRAL_REGION = NAMED | {"open_pattern": r"\A\s*(?P<name>[^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]", "content": "json"}
GEMMA_REGION = NAMED | {"open_pattern": r"\A\s*call:(?P<name>[^\s{]+)(?=\{)", "content": "json"}
HARMONY_REGION = NAMED | {"open_pattern": r"\A(?P<name>[^\s<]+)<\|message\|>", "content": "json"}
XML_REGION = NAMED | {
    "open_pattern": r"\A\s*<function=(?P<name>[^\s>]+)>(?=.*</function>\s*\Z)",
    "close_pattern": r"</function>\s*\Z",
    "content": "xml-inline",
    # Anything else matches the last alternative, which has no key, and so is refused and not skipped.
    "content_args": {
        "tag_pattern": r"<parameter=(?P<key>[^\n>]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))|\S"
    },
}

READERS = {
    Syntax.HERMES: Reader(JSON_REGION),
    Syntax.LLAMA: Reader(JSON_REGION),
    Syntax.ARRAY: Reader(JSON_REGION),
    Syntax.MISTRAL: Reader(MISTRAL_REGION),
    Syntax.XML: Reader(XML_REGION, strings=(XML_PARAMETER,)),
    Syntax.GEMMA: Reader(GEMMA_REGION, strings=(GEMMA_QUOTED, DOUBLE_QUOTED), respell=gemma_as_json),
    Syntax.PYTHON: Reader(JSON_REGION, strings=(SINGLE_QUOTED, DOUBLE_QUOTED), respell=python_as_json),
    Syntax.HARMONY: Reader(HARMONY_REGION),
}


def read_calls(text: str, syntax: Syntax, parameters: Mapping[str, Schema]) -> list[Call]:
    """Returns no calls unless all of the text is calls of the tools, whose `parameters` are given by name."""
    from transformers.utils.chat_parsing import parse_response  # It is slow to import.

    try:
        found = parse_response(READERS[syntax].respell(text), _response_template(syntax), prefix="")["calls"]
        entries = found if isinstance(found, list) else [found]
        return [_as_call(entry, syntax, parameters) for entry in entries]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return []


def prepare_readers() -> None:
    """Blocks while transformers' parser is imported, which would otherwise hold up the first reply and all others."""
    for syntax in Syntax:
        _response_template(syntax)


def ends_in_a_string(text: str, syntax: Syntax) -> bool:
    """Whether the start of a call ends inside one of its strings, where a tag is only text."""
    return not _outside_strings(syntax).fullmatch(text)


def _as_call(entry: Any, syntax: Syntax, parameters: Mapping[str, Schema]) -> Call:
    name = entry["name"]
    arguments = entry.get("arguments", entry.get("parameters", {}))
    if isinstance(arguments, str):  # A template that was given strings in training has taught the model this.
        arguments = json.loads(arguments)
    if name not in parameters or not isinstance(arguments, dict) or not entry.keys() <= CALL_KEYS:
        raise ValueError("it is no call of these tools")
    if syntax is Syntax.XML:
        arguments = typed_arguments(arguments, parameters[name])
    return Call(name, arguments)


@cache
def _response_template(syntax: Syntax) -> Any:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    # The parser is never shown a prompt, so the anchor that it asks for is not used.
    return load_response_template({"start_anchor_pattern": r"\A", "fields": {"calls": dict(READERS[syntax].region)}})


@cache
def _outside_strings(syntax: Syntax) -> re.Pattern[str]:
    strings = READERS[syntax].strings
    whole_string = "|".join(re.escape(start) + rest for start, rest in strings)
    any_start = "|".join(re.escape(start) for start, _ in strings)
    return re.compile(f"(?:{whole_string}|(?!{any_start}).)*+", re.DOTALL)
