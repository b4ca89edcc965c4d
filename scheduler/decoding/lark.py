"""Builds a grammar in llguidance's Lark. Each method returns an expression for use in other rules."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import regex_to_lark

from lorakeet.scheduler.decoding.grammars import grammar_of_schema
from lorakeet.scheduler.schemas.subschemas import Schema

NOTHING = '""'
ANY_TEXT = "/(?s:.*)/"


class Lark:
    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self._marker_ids = marker_ids
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}  # by kind and definition
        self._subgrammars: dict[str, dict[str, Any]] = {}  # by definition
        self._count = 0

    def finish(self, start: str) -> str:
        main = {"lark_grammar": "\n".join([f"start: {start}", *self._lines])}
        return json.dumps({"grammars": [main, *self._subgrammars.values()]})

    def text(self, text: str) -> str:
        """Exactly this text, with each marker as its token."""
        for marker, token in self._marker_ids.items():
            if marker in text:
                return f" <[{token}]> ".join(self.text(piece) if piece else "" for piece in text.split(marker))
        return literal(text)

    def is_token(self, marker: str) -> bool:
        return marker in self._marker_ids

    def until(self, marker: str, before: str = ANY_TEXT) -> str:
        """Text that fits `before`, and then the marker's first occurrence."""
        if self.is_token(marker):
            return f"{self.terminal(before)} {self.text(marker)}"
        return self._define("lazy", f"{before} {literal(marker)}", option="[lazy]")

    def rule(self, expression: str) -> str:
        return self._define("rule", expression)

    def terminal(self, expression: str) -> str:
        return self._define("TERMINAL", expression)

    def new_name(self, kind: str = "rule") -> str:
        self._count += 1
        return f"{kind}_{self._count}"

    def define_as(self, name: str, expression: str) -> None:
        self._lines.append(f"{name}: {expression}")

    def json(self, schema: Schema) -> str:
        return self._subgrammar(json.loads(grammar_of_schema(schema))["grammars"][0])

    def foreign(self, lark_grammar: str) -> str:
        return self._subgrammar({"lark_grammar": lark_grammar})

    def _subgrammar(self, grammar: dict[str, Any]) -> str:
        named = self._subgrammars.setdefault(json.dumps(grammar), grammar | {"name": self.new_name("grammar")})
        return f"@{named['name']}"

    def _define(self, kind: str, expression: str, option: str = "") -> str:
        if (kind, expression) not in self._names:
            name = self.new_name(kind)
            self._names[kind, expression] = name
            self.define_as(name + option, expression)
        return self._names[kind, expression]


def literal(text: str) -> str:
    return json.dumps(text)


def regex(pattern: str) -> str:
    if not pattern:
        return NOTHING  # Two slashes would start a comment.
    return f"/{regex_to_lark(pattern, '')}/"


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(expressions))})"


def times(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else most}}}"


def text_without(marker: str, least: int, most: int | None) -> str:
    """A terminal's expression for that many characters, among which the marker is not."""
    return f"({regex(f'(?s:.{times(least, most)})')} & ~{regex(f'(?s:.*{re.escape(marker)}.*)')})"
