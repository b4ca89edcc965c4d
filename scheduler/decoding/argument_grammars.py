"""Holds a call's arguments to their schema, in the syntaxes that are not JSON.

The plain shapes are written as the model is used to. Any other value is written as JSON, which each syntax's reader
takes too.
"""

import json
import re
from abc import ABC, abstractmethod
from typing import Any

from lorakeet.common.errors import InvalidArgumentError, quoted
from lorakeet.scheduler.chat.calls.formats import GEMMA_QUOTE
from lorakeet.scheduler.chat.calls.writing import gemma_value, json_value, python_value, xml_value
from lorakeet.scheduler.chat.calls.xml_values import needs_quotes
from lorakeet.scheduler.decoding.grammars import is_satisfiable
from lorakeet.scheduler.decoding.lark import NOTHING, Lark, either, literal, regex, text_without, times
from lorakeet.scheduler.schemas.shapes import PLAIN_KEYWORDS, Array, Constant, Json, Record, Shape, Shapes, Text
from lorakeet.scheduler.schemas.subschemas import Schema

NEW_KEY = "[A-Za-z_][A-Za-z0-9_-]*"  # of a member that the schema does not list


class ArgumentGrammar(ABC):
    """Writes the rules for one tool."""

    separator = ""  # between members, and between items
    writable_key = re.compile(".*", re.DOTALL)

    def __init__(self, lark: Lark, parameters: Schema) -> None:
        self._lark = lark
        self._shapes = Shapes(parameters)
        self._rules: dict[str, str] = {}  # by schema, so that one that holds itself ends

    def arguments(self) -> str:
        shapes = [shape for shape in self._shapes.of(self._shapes.root) if shape.may_be({})]
        if len(shapes) == 1 and isinstance(shapes[0], Record):
            return self._members(shapes[0])
        keywords = set().union(*(shape.keywords for shape in shapes if isinstance(shape, Json)))
        obstacle = min(keywords - PLAIN_KEYWORDS["object"], default="a choice of objects")
        raise InvalidArgumentError(f"this format of calls cannot enforce {obstacle} on the arguments as a whole")

    @abstractmethod
    def _around_key(self) -> tuple[str, str]: ...

    @abstractmethod
    def _any_of(self, schema: Any) -> str:
        """Any value of the schema."""

    def _value(self, schema: Any) -> str:
        definition = json.dumps(schema)
        if definition not in self._rules:
            self._rules[definition] = self._lark.new_name()
            self._lark.define_as(self._rules[definition], self._any_of(schema))
        return self._rules[definition]

    def _array(self, shape: Array) -> str:
        least, most = shape.lengths
        if most == 0 or not self._has_value(shape.items):
            return '"[" "]"'
        items = self._value(shape.items)
        if most != 1:
            later_count = times(max(least - 1, 0), most and most - 1)
            items = f"{items} ({literal(self.separator)} {items}){later_count}"
        if least == 0:
            items = f"({items})?"
        return f'"[" {items} "]"'

    def _members(self, record: Record) -> str:
        """The listed members in their order, each required one among them, and then any others."""
        separator = literal(self.separator)
        # `first` matches the members from some place on, and `later` does so if one has come before.
        first = NOTHING
        later = NOTHING
        if self._has_value(record.others):
            other = self._other_member(record)
            later = self._lark.rule(f"({separator} {other})*")
            first = self._lark.rule(f"({other} {later})?")

        required = set(record.required)
        for key, schema in reversed(self._in_order(record.properties)):
            if not self._has_value(schema):
                continue
            member = self._lark.rule(f"{self._key(key)} {self._value(schema)}")
            if key in required:
                first = self._lark.rule(f"{member} {later}")
                later = self._lark.rule(f"{separator} {first}")
            else:
                first = self._lark.rule(f"{member} {later} | {first}")
                later = self._lark.rule(f"({separator} {member})? {later}")
        return first

    def _in_order(self, properties: dict[str, Any]) -> list[tuple[str, Any]]:
        return list(properties.items())

    def _key(self, key: str) -> str:
        if not self.writable_key.fullmatch(key):
            raise InvalidArgumentError(f"this format of calls cannot write the name {quoted(key)}")
        before, after = self._around_key()
        return literal(before + key + after)

    def _other_member(self, record: Record) -> str:
        key = regex(NEW_KEY)
        if record.properties:
            key = f"({key} & ~{either(map(literal, record.properties))})"
        before, after = map(literal, self._around_key())
        return self._lark.rule(f"{self._lark.terminal(f'{before} {key} {after}')} {self._value(record.others)}")

    def _possible_shapes(self, schema: Any) -> list[Shape]:
        return [shape for shape in self._shapes.of(schema) if self._is_possible(shape)]

    def _is_possible(self, shape: Shape) -> bool:
        return isinstance(shape, Constant) or not shape.keywords or is_satisfiable(self._shapes.standalone(shape))

    def _has_value(self, schema: Any) -> bool:
        return bool(self._possible_shapes(schema))

    def _json(self, shape: Json) -> str:
        return self._lark.json(self._shapes.standalone(shape))


class XmlArguments(ArgumentGrammar):
    writable_key = re.compile(r"[^\n>]+")
    closer = "</parameter>"
    ending = f"\n{closer}\n"

    def _around_key(self) -> tuple[str, str]:
        return "<parameter=", ">\n"

    def _any_of(self, schema: Any) -> str:
        is_quoted = needs_quotes(self._shapes.of(schema))
        return either(self._shape(shape, is_quoted) for shape in self._possible_shapes(schema))

    def _shape(self, shape: Shape, is_quoted: bool) -> str:
        # A bare text and its ending are one terminal, because llguidance's lexer never gives characters back.
        if isinstance(shape, Constant):
            write = json_value if is_quoted else xml_value
            return either(literal(text + self.ending) for text in _spellings(shape, write(shape.value)))
        if isinstance(shape, Text) and not is_quoted:
            return self._lark.terminal(f"{text_without(self.closer, *shape.lengths)} {literal(self.ending)}")
        return f"{self._json(shape)} {literal(self.ending)}"


class PythonArguments(ArgumentGrammar):
    separator = ", "
    writable_key = re.compile(r"[\w$@.-]+")
    quoted_character = r"""[^'\\\x00-\x1f]|\\['"\\nrt]"""

    def _around_key(self) -> tuple[str, str]:
        return "", "="

    def _any_of(self, schema: Any) -> str:
        return either(map(self._shape, self._possible_shapes(schema)))

    def _shape(self, shape: Shape) -> str:
        if isinstance(shape, Constant):
            spellings = _spellings(shape, json_value(shape.value))
            if isinstance(shape.value, str) and shape.value.isprintable():
                spellings.append(repr(shape.value))
            return either(map(literal, spellings))
        if isinstance(shape, Text):
            in_single_quotes = regex(f"'(?:{self.quoted_character}){times(*shape.lengths)}'")
            return either([in_single_quotes, self._json(shape)])
        if isinstance(shape, Array):
            return self._array(shape)
        return self._json(shape)


class GemmaArguments(ArgumentGrammar):
    separator = ","
    bare_key = re.compile(r"[\w$@.-]+")

    def arguments(self) -> str:
        return either(self._shape(shape) for shape in self._possible_shapes(self._shapes.root) if shape.may_be({}))

    def _around_key(self) -> tuple[str, str]:
        return "", ":"

    def _key(self, key: str) -> str:
        return super()._key(key if self.bare_key.fullmatch(key) else json_value(key))

    def _in_order(self, properties: dict[str, Any]) -> list[tuple[str, Any]]:
        return sorted(properties.items(), key=lambda member: member[0].lower())  # as its chat template does

    def _any_of(self, schema: Any) -> str:
        return either(map(self._shape, self._possible_shapes(schema)))

    def _shape(self, shape: Shape) -> str:
        if isinstance(shape, Constant):
            write = json_value if isinstance(shape.value, dict | list) else gemma_value
            return self._lark.text(write(shape.value))
        if isinstance(shape, Text):
            return self._text(shape)
        if isinstance(shape, Array):
            return self._array(shape)
        if isinstance(shape, Record):
            return f'"{{" {self._members(shape)} "}}"'
        return self._json(shape)

    def _text(self, shape: Text) -> str:
        quote = self._lark.text(GEMMA_QUOTE)
        characters = text_without(GEMMA_QUOTE, *shape.lengths)
        if self._lark.is_token(GEMMA_QUOTE):
            return f"{quote} {self._lark.terminal(characters)} {quote}"
        return self._lark.terminal(f"{quote} {characters} {quote}")


def _spellings(constant: Constant, usual: str) -> list[str]:
    """Templates differ in whether they write true, false and null as JSON or as Python does."""
    if constant.value is None or isinstance(constant.value, bool):
        return [usual, python_value(constant.value)]
    return [usual]
