"""Finds the parts of a JSON Schema that its values can be held to."""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote, urljoin

Schema = dict[str, Any]

MAPS = ("properties", "patternProperties")
ONE_OR_MANY = ("additionalProperties", "items", "additionalItems", "prefixItems", "allOf", "anyOf", "oneOf")
DEFINITIONS = ("$defs", "definitions")
ROOT_URI = "schema://root/"


class Subschemas:
    """The parts that are objects. `true` and `false` have nothing to examine."""

    def __init__(self, root: Schema) -> None:
        self._base_uris: dict[int, str] = {}  # by each part's id()
        self._named: dict[str, Schema] = {}  # by the URI of its $id or $anchor
        self._index(root, ROOT_URI)
        self._named.setdefault(ROOT_URI, root)
        self.reachable = self._reachable_from(root)

    def target(self, schema: Schema) -> Any:
        """Returns what the schema's $ref names, or None."""
        reference = schema.get("$ref")
        if not isinstance(reference, str):
            return None
        uri = _resolve(self._base_uris.get(id(schema), ROOT_URI), reference)
        if uri in self._named:
            return self._named[uri]
        document, _, pointer = uri.partition("#")
        return _follow(self._named.get(document), unquote(pointer))

    def standalone(self, part: Schema) -> Schema:
        """Returns a copy of a part that holds all the schemas to which it refers."""
        names: dict[int, str] = {}  # by each target's id()
        uncopied = []

        def copy(schema: Any) -> Any:
            if not isinstance(schema, dict):
                return schema
            copied = _with_children_mapped(schema, copy)
            target = self.target(schema)
            if target is not None:
                if id(target) not in names:
                    names[id(target)] = str(len(names))
                    uncopied.append(target)
                copied["$ref"] = f"#/$defs/{names[id(target)]}"
            return copied

        whole: Schema = copy(part)
        while uncopied:
            target = uncopied.pop()
            whole.setdefault("$defs", {})[names[id(target)]] = copy(target)
        return whole

    def _index(self, root: Schema, root_uri: str) -> None:
        unvisited = [(root, root_uri)]
        while unvisited:
            schema, base_uri = unvisited.pop()
            if isinstance(schema.get("$id"), str):
                uri = _resolve(base_uri, schema["$id"])
                self._named[uri] = schema
                base_uri = uri.partition("#")[0]
            if "$anchor" in schema:
                self._named[f"{base_uri}#{schema['$anchor']}"] = schema
            self._base_uris[id(schema)] = base_uri
            unvisited += [(child, base_uri) for child in _children(schema, MAPS + DEFINITIONS)]

    def _reachable_from(self, root: Schema) -> list[Schema]:
        found: dict[int, Schema] = {}
        unvisited: list[Any] = [root]
        while unvisited:
            schema = unvisited.pop()
            if isinstance(schema, dict) and id(schema) not in found:
                found[id(schema)] = schema
                unvisited += [*_children(schema, MAPS), self.target(schema)]
        return list(found.values())


def _children(schema: Schema, map_keywords: tuple[str, ...]) -> Iterator[Schema]:
    children: list[Any] = []
    for keyword, value in schema.items():
        if keyword in map_keywords and isinstance(value, dict):
            children += value.values()
        elif keyword in ONE_OR_MANY:
            children += value if isinstance(value, list) else [value]
    return (child for child in children if isinstance(child, dict))


def _with_children_mapped(schema: Schema, change: Callable[[Any], Any]) -> Schema:
    """Leaves out the keywords that only serve references."""
    mapped: Schema = {}
    for keyword, value in schema.items():
        if keyword in MAPS and isinstance(value, dict):
            mapped[keyword] = {key: change(child) for key, child in value.items()}
        elif keyword in ONE_OR_MANY:
            mapped[keyword] = list(map(change, value)) if isinstance(value, list) else change(value)
        elif keyword not in (*DEFINITIONS, "$id", "$anchor"):
            mapped[keyword] = value
    return mapped


def _resolve(base_uri: str, reference: str) -> str:
    if reference.startswith("#"):  # urljoin would drop the base, unless it knows its scheme.
        return (base_uri + reference).removesuffix("#")
    try:
        return urljoin(base_uri, reference).removesuffix("#")
    except ValueError:
        return reference


def _follow(node: Any, pointer: str) -> Any:
    for segment in pointer.split("/")[1:]:
        key = segment.replace("~1", "/").replace("~0", "~")
        try:
            node = node[int(key)] if isinstance(node, list) else node[key]
        except (LookupError, TypeError, ValueError):
            return None
    return node
