"""Turns tools, the choice among them and their calls from OpenAI's forms into the fields of a Chat."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from lorakeet.protos import inference_pb2 as pb

Tool = Mapping[str, Any] | str
"""{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}, or that as JSON text."""
ToolCall = pb.ToolCall | Mapping[str, Any]
"""A call as a reply gave it, or {"id": "c1", "type": "function", "function": {"name": "f", "arguments": ...}}."""

CHOICES = {"auto": pb.TOOL_CHOICE_AUTO, "none": pb.TOOL_CHOICE_NONE, "required": pb.TOOL_CHOICE_REQUIRED}


def tool_texts(tools: Sequence[Tool]) -> list[str]:
    if isinstance(tools, str | Mapping):
        raise TypeError("tools takes a list, of mappings or of JSON texts")
    return [_as_json(tool, "a tool") for tool in tools]


def choice_fields(choice: str | Mapping[str, Any]) -> dict[str, Any]:
    """Reads a word of CHOICES, or else the name of the one tool to call, bare or in OpenAI's form."""
    match choice:
        case str() if choice in CHOICES:
            return {"tool_choice": CHOICES[choice], "required_tool": ""}
        case str(name) | {"type": "function", "function": {"name": str(name)}} if name:
            return {"tool_choice": pb.TOOL_CHOICE_REQUIRED, "required_tool": name}
    raise ValueError(f'tool_choice takes "auto", "none", "required" or the name of a tool, not {choice!r}')


def call_messages(calls: Sequence[ToolCall]) -> list[pb.ToolCall]:
    if isinstance(calls, str | Mapping | pb.ToolCall):
        raise TypeError("tool_calls takes a list")
    return [_call_message(call) for call in calls]


def _call_message(call: ToolCall) -> pb.ToolCall:
    match call:
        case pb.ToolCall():
            return call
        case {"function": {"name": str(name), "arguments": arguments}} if call.get("type", "function") == "function":
            return pb.ToolCall(id=call.get("id", ""), name=name, arguments=_as_json(arguments, "a call's arguments"))
    raise ValueError('a tool call is a ToolCall, or {"id": ..., "function": {"name": ..., "arguments": ...}}')


def _as_json(value: Mapping[str, Any] | str, what: str) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, Mapping):
        raise TypeError(f"{what} must be a mapping or JSON text, not {type(value).__name__}")
    return json.dumps(dict(value), ensure_ascii=False)
