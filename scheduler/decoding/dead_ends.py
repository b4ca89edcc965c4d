"""Refuses a schema whose grammar would let a reply begin something that has no valid end.

llguidance leaves out most parts that no value satisfies. It keeps a set of keys that has none left, and a reference
that never ends.
"""

from functools import cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from lorakeet.common.errors import InvalidArgumentError, quoted
from lorakeet.scheduler.decoding.grammars import grammar_of_schema, is_satisfiable
from lorakeet.scheduler.schemas.subschemas import Schema, Subschemas

# These hold one value to several schemas, whose keywords then act together.
COMBINATORS = ("allOf", "anyOf", "oneOf", "$ref", "enum", "const")
OBJECT_KEYWORDS = ("properties", "patternProperties", "additionalProperties", "required")


def refuse_dead_ends(root: Schema) -> None:
    subschemas = Subschemas(root)
    _refuse_endless_references(subschemas)
    for schema in subschemas.reachable:
        _refuse_inexact_integers(schema)
    with_patterns = [schema for schema in subschemas.reachable if _get(schema, "patternProperties", dict)]
    if not with_patterns:
        return
    if any(map(_combines_objects, subschemas.reachable)):
        # Any object's names may then use up a pattern, and any object may forbid other keys.
        names = set().union(*map(_names, subschemas.reachable))
        is_open = all(map(_is_open, subschemas.reachable))
        for schema in subschemas.reachable:
            _refuse_repeated_keys(schema)
        for schema in with_patterns:
            _refuse_spent_patterns(schema, names, is_open)
    else:
        for schema in with_patterns:
            _refuse_repeated_keys(schema)
            _refuse_spent_patterns(schema, _names(schema), _is_open(schema))


def _refuse_inexact_integers(schema: Schema) -> None:
    """llguidance holds every number as a float, so it would write a neighbour of the one that is asked for."""
    for value in (schema.get("const"), *_get(schema, "enum", list)):
        if isinstance(value, int) and float(value) != value:
            raise _dead_end(f"the integer {quoted(value)} in const or enum has too many digits; use a string")


def _refuse_repeated_keys(schema: Schema) -> None:
    """A grammar cannot remember keys, so it would count one twice, and a pattern may have no second one."""
    if _get(schema, "minProperties", int) - len(_get(schema, "required", list)) > 1:
        raise _dead_end("with patternProperties, minProperties may ask for only one key beyond the required ones")


def _combines_objects(schema: Schema) -> bool:
    demands = [keyword for keyword in COMBINATORS if keyword in schema]
    if any(keyword in schema for keyword in OBJECT_KEYWORDS):
        demands.append("its own keywords")
    return len(demands) > 1 or len(_get(schema, "allOf", list)) > 1


def _names(schema: Schema) -> set[str]:
    required = [name for name in _get(schema, "required", list) if isinstance(name, str)]
    return {*_get(schema, "properties", dict), *required}


def _is_open(schema: Schema) -> bool:
    return schema.get("additionalProperties", True) in (True, {})


def _refuse_spent_patterns(schema: Schema, names: set[str], is_open: bool) -> None:
    """After an object's named properties, the grammar offers a comma for further keys. There must be such a key."""
    patterns = schema["patternProperties"]
    if _has_key(names, dict.fromkeys(patterns, False), others=True):
        if is_open:
            return
    elif not any(map(_has_value, patterns.values())):
        raise _dead_end("its patternProperties forbid every key; use additionalProperties")
    for pattern, value in patterns.items():
        if value is not False and not _has_key(names, {pattern: True}, others=False):
            raise _dead_end(
                f"{quoted(pattern)} in patternProperties matches no key that is not named already; use properties"
            )


def _has_key(names: set[str], patterns: dict[str, bool], others: bool) -> bool:
    """Asks llguidance whether an object can have a key other than the names."""
    probe = {
        "type": "object",
        "properties": dict.fromkeys(names, False),
        "patternProperties": patterns,
        "additionalProperties": others,
    }
    return _compile(probe).validate_tokens(list(b'{"')) == len(b'{"')


def _has_value(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return bool(schema)
    return is_satisfiable(schema)


def _compile(schema: Schema) -> LLMatcher:
    return LLMatcher(_byte_tokenizer(), grammar_of_schema(schema), log_level=0)


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])


def _refuse_endless_references(subschemas: Subschemas) -> None:
    """Finds the parts that have a finite value, from the leaves up. Any others need themselves."""
    if not any("$ref" in schema for schema in subschemas.reachable):
        return
    endless = {id(schema): schema for schema in reversed(subschemas.reachable)}
    while True:
        count = len(endless)
        for key, schema in list(endless.items()):
            if _can_end(schema, subschemas, endless):
                del endless[key]
        if len(endless) == count:
            break
    for schema in endless.values():
        if id(subschemas.target(schema)) in endless:
            raise _dead_end(f"the $ref {quoted(schema['$ref'])} leads back to itself with no way to end")


def _can_end(schema: Schema, subschemas: Subschemas, endless: dict[int, Schema]) -> bool:
    needed = [subschemas.target(schema), *_get(schema, "allOf", list), *_needed_members(schema)]
    if any(id(part) in endless for part in needed):
        return False
    for keyword in ("anyOf", "oneOf"):
        options = [option for option in _get(schema, keyword, list) if option is not False]
        if options and all(id(option) in endless for option in options):
            return False
    return True


def _needed_members(schema: Schema) -> list[Any]:
    """Returns the schemas of the properties or the items that every value has."""
    if schema.get("type") in ("object", ["object"]):
        required = _get(schema, "required", list)
        return [value for name, value in _get(schema, "properties", dict).items() if name in required]
    if schema.get("type") in ("array", ["array"]):
        items = [*_get(schema, "prefixItems", list), schema.get("items")]
        return items[: _get(schema, "minItems", int)]
    return []


def _get(schema: Schema, keyword: str, kind: type) -> Any:
    """llguidance does not check a keyword that the schema's type makes irrelevant, so it may hold anything."""
    value = schema.get(keyword)
    return value if isinstance(value, kind) else kind()


def _dead_end(cause: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"the json_schema is unsupported: {cause}")
