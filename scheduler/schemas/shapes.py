"""Takes a JSON Schema apart into the plain kinds of value that it allows.

Some models write a call's arguments in a syntax of their own. Only a plain kind can be read or enforced in that
syntax. Any other stays whole, for llguidance's grammar of JSON.
"""

from dataclasses import dataclass
from typing import Any

from lorakeet.scheduler.schemas.subschemas import Schema, Subschemas

PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "number": (int, float),
    "integer": (int,),
    "object": (dict,),
    "array": (list,),
    "boolean": (bool,),
    "null": (type(None),),
}
NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
# For each type, the keywords that its plain kind has, and those that it lacks.
PLAIN_KEYWORDS = {
    "string": {"minLength", "maxLength"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
OTHER_KEYWORDS = {
    "string": {"pattern", "format"},
    "number": NUMBER_KEYWORDS,
    "integer": NUMBER_KEYWORDS,
    "array": {"prefixItems", "additionalItems", "contains", "uniqueItems", "unevaluatedItems"},
    "object": {
        "patternProperties",
        "propertyNames",
        "minProperties",
        "maxProperties",
        "dependencies",
        "dependentRequired",
        "dependentSchemas",
        "unevaluatedProperties",
    },
}
KEYWORDS_OF_ANY_TYPE = {"enum", "const", "$ref", "$dynamicRef", "$recursiveRef", "anyOf", "oneOf", "allOf", "not", "if"}
KEYWORDS = KEYWORDS_OF_ANY_TYPE.union({"type"}, *PLAIN_KEYWORDS.values(), *OTHER_KEYWORDS.values())


@dataclass(frozen=True)
class Constant:
    value: Any

    def may_be(self, value: Any) -> bool:
        return isinstance(value, bool) == isinstance(self.value, bool) and bool(value == self.value)


@dataclass(frozen=True)
class Json:
    """The values of one schema. It is no plain kind, unless it is one of the subclasses."""

    schema: Schema
    types: tuple[str, ...]
    keywords: frozenset[str]  # those that rule out some values of its types

    def may_be(self, value: Any) -> bool:
        """Looks at the value's type alone."""
        if isinstance(value, float) and value.is_integer():
            value = 0
        return any(type(value) in PYTHON_TYPES[name] for name in self.types)


class Text(Json):
    @property
    def lengths(self) -> tuple[int, int | None]:
        return self.schema.get("minLength", 0), self.schema.get("maxLength")


class Array(Json):
    @property
    def items(self) -> Any:
        return self.schema.get("items", True)

    @property
    def lengths(self) -> tuple[int, int | None]:
        return self.schema.get("minItems", 0), self.schema.get("maxItems")


class Record(Json):
    """An object. It is taken to have no keys but its listed ones, unless it lists none or says that it may."""

    @property
    def required(self) -> list[str]:
        return list(self.schema.get("required", ()))

    @property
    def properties(self) -> dict[str, Any]:
        listed = self.schema.get("properties", {})
        unlisted = [key for key in self.required if key not in listed]
        return {**listed, **dict.fromkeys(unlisted, self.schema.get("additionalProperties", True))}

    @property
    def others(self) -> Any:
        """The schema of any other key's value."""
        return self.schema.get("additionalProperties", "properties" not in self.schema)


Shape = Constant | Json
PLAIN_KINDS: dict[str, type[Json]] = {"string": Text, "array": Array, "object": Record}


class Shapes:
    """Finds the shapes of any part of one schema."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self._subschemas = Subschemas(root)

    def of(self, part: Any) -> list[Shape]:
        """A value fits the part if it has one of the shapes."""
        shapes: list[Shape] = []
        visited = set()
        unvisited = [part]
        while unvisited:
            schema = unvisited.pop(0)
            if schema is False or id(schema) in visited:
                continue
            visited.add(id(schema))
            if not isinstance(schema, dict):
                schema = {}
            alternatives = self._alternatives(schema)
            if alternatives:
                unvisited += alternatives
            else:
                shapes += _own_shapes(schema)
        return shapes

    def standalone(self, shape: Json) -> Schema:
        return self._subschemas.standalone(shape.schema)

    def _alternatives(self, schema: Schema) -> list[Any]:
        """Returns the schemas that this one only stands for."""
        keywords = schema.keys() & KEYWORDS
        if keywords == {"$ref"}:
            target = self._subschemas.target(schema)
            return [] if target is None else [target]
        if keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
            return schema["anyOf"]
        if keywords == {"allOf"} and isinstance(schema["allOf"], list) and len(schema["allOf"]) == 1:
            return schema["allOf"]
        return []


def _own_shapes(schema: Schema) -> list[Shape]:
    keywords = frozenset(schema.keys() & KEYWORDS - {"type"})
    whole = Json(schema, _types_of(schema), keywords)
    if keywords == {"const"}:
        return [Constant(schema["const"])]
    if keywords == {"enum"} and isinstance(schema["enum"], list):
        return [Constant(value) for value in schema["enum"] if whole.may_be(value)]
    if keywords & KEYWORDS_OF_ANY_TYPE:
        return [whole]

    shapes: list[Shape] = []
    for name in whole.types:
        shapes += _shapes_of_type(schema, name)
    return shapes


def _types_of(schema: Schema) -> tuple[str, ...]:
    declared = schema.get("type")
    names = declared if isinstance(declared, list) else [declared]
    return tuple(name for name in PYTHON_TYPES if name in names) or tuple(PYTHON_TYPES)


def _shapes_of_type(schema: Schema, name: str) -> list[Shape]:
    if name == "null":
        return [Constant(None)]
    if name == "boolean":
        return [Constant(True), Constant(False)]
    plain_keywords = schema.keys() & PLAIN_KEYWORDS.get(name, set())
    other_keywords = schema.keys() & OTHER_KEYWORDS.get(name, set())
    is_plain = not other_keywords and all(_is_well_formed(keyword, schema[keyword]) for keyword in plain_keywords)
    kind = PLAIN_KINDS.get(name, Json) if is_plain else Json
    return [kind({**schema, "type": name}, (name,), frozenset(plain_keywords | other_keywords))]


def _is_well_formed(keyword: str, value: Any) -> bool:
    if keyword == "properties":
        return isinstance(value, dict)
    if keyword == "required":
        return isinstance(value, list) and all(isinstance(key, str) for key in value)
    if keyword in ("items", "additionalProperties"):
        return isinstance(value, dict | bool)
    return type(value) is int and value >= 0
