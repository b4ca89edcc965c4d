"""The values of the XML syntax. It writes a string bare, so only the tool's schema tells "5" from 5."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from lorakeet.scheduler.chat.calls.dialects import python_as_json
from lorakeet.scheduler.schemas.shapes import Constant, Json, Record, Shape, Shapes, Text
from lorakeet.scheduler.schemas.subschemas import Schema


def needs_quotes(shapes: Sequence[Shape]) -> bool:
    """Whether a grammar must have this value written as JSON, even if it is a string.

    It must if only JSON's grammar can hold the string to its schema, or if a bare string could be read as a value of
    another type that does not fit.
    """
    others = [shape for shape in shapes if isinstance(shape, Json) and not isinstance(shape, Text)]
    if any("string" in shape.types for shape in others):
        return True
    has_text = any(isinstance(shape, Text) for shape in shapes)
    return has_text and any(shape.keywords for shape in others)


def typed_arguments(texts: Mapping[str, str], parameters: Schema) -> dict[str, Any]:
    shapes = Shapes(parameters)
    records = [shape for shape in shapes.of(parameters) if isinstance(shape, Record)]
    properties = records[0].properties if records else parameters.get("properties", {})
    others = records[0].others if records else False
    return {key: _typed(text, shapes.of(properties.get(key, others))) for key, text in texts.items()}


def _typed(text: str, shapes: Sequence[Shape]) -> Any:
    is_quoted = needs_quotes(shapes)
    if not is_quoted and Constant(text) in shapes:
        return text
    try:
        # Some templates print values as Python does.
        value = json.loads(python_as_json(text), parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        return text
    if isinstance(value, str) and not is_quoted:
        return text
    if any(shape.may_be(value) for shape in shapes):
        return value
    return text


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")
