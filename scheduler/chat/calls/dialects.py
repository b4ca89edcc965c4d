"""Respells Gemma's and Python's values as JSON, word by word.

transformers has readers for both, but they refuse some of what the chat templates write: a key with a hyphen, Gemma's
None, a line break in quotes, or an integer of 17 digits.
"""

import json
import re

from lorakeet.scheduler.chat.calls.formats import GEMMA_QUOTE

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}

GEMMA_KEY = r'[^\s{}\[\],:"<][^\n{}\[\],:"]*'
GEMMA_WORD = re.compile(
    rf"""
    {re.escape(GEMMA_QUOTE)} (?P<text> .*?) {re.escape(GEMMA_QUOTE)}
    | " (?:[^"\\]|\\.)*+ "?
    | (?<=[{{,]) \s*+ (?P<key> {GEMMA_KEY}) :
    | None
    """,
    re.DOTALL | re.VERBOSE,
)

PYTHON_NAME = r"""[^\s=,()\[\]{}'":][^\s=,()\[\]{}'"]*"""
PYTHON_WORD = re.compile(
    rf"""
    (?P<quote> ['"]) (?P<text> (?:(?!(?P=quote))[^\\]|\\.)*+) (?P<closed> (?P=quote))?
    | (?P<name> {PYTHON_NAME}) \s*+ (?P<sign> [(=])?
    | \)
    """,
    re.DOTALL | re.VERBOSE,
)
ESCAPE_OR_QUOTE = re.compile(r'\\u[0-9a-fA-F]{4}|\\.|"', re.DOTALL)
JSON_ESCAPES = '"\\/bfnrt'


def gemma_as_json(text: str) -> str:
    return GEMMA_WORD.sub(_respell_gemma, text)


def python_as_json(text: str) -> str:
    """A call with keyword arguments becomes an object with a name and arguments."""
    return PYTHON_WORD.sub(_respell_python, text)


def _respell_gemma(word: re.Match[str]) -> str:
    if word["text"] is not None:
        return json.dumps(word["text"])
    if word["key"] is not None:
        return f"{json.dumps(word['key'].rstrip())}:"
    return PYTHON_CONSTANTS.get(word[0], word[0])


def _respell_python(word: re.Match[str]) -> str:
    if word["quote"]:
        if not word["closed"]:
            raise ValueError("a string has no end")
        escaped = ESCAPE_OR_QUOTE.sub(_respell_escape, word["text"])
        return json.dumps(json.loads(f'"{escaped}"', strict=False))
    if word["sign"] == "(":
        return f'{{"name": {json.dumps(word["name"])}, "arguments": {{'
    if word["sign"] == "=":
        return f"{json.dumps(word['name'])}:"
    if word["name"]:
        return PYTHON_CONSTANTS.get(word["name"], word[0])
    return "}}"


def _respell_escape(match: re.Match[str]) -> str:
    escape = match[0]
    if escape == "\\'":
        return "'"
    is_unicode_escape = len(escape) > len("\\u")
    if escape != '"' and (is_unicode_escape or escape[1] in JSON_ESCAPES):
        return escape
    return f"\\{escape}"  # Python keeps the backslash of an escape that it does not know.
