"""--json, for the commands that list things."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Prints JSON, for a program to read.")


def print_json(value: object) -> None:
    click.echo(json.dumps(_plain(value), indent=2, ensure_ascii=False))


def _plain(value: Any) -> Any:
    """Protobuf's own JSON would put 64-bit counts in quotes."""
    from google.protobuf.message import Message

    if isinstance(value, Message):
        return {field.name: _field(value, field) for field in value.DESCRIPTOR.fields}
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [_plain(item) for item in value]
    return value


def _field(message: Any, field: Any) -> Any:
    value = getattr(message, field.name)
    if field.enum_type is None:
        return _plain(value)
    # Each value's name starts as the first one's does, which is KIND_UNSPECIFIED.
    prefix = field.enum_type.values[0].name.removesuffix("UNSPECIFIED")
    known = field.enum_type.values_by_number.get(value)
    return known.name.removeprefix(prefix).lower() if known else value
