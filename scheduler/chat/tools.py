"""The tools that a chat offers, and what it asks the model to do with them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lorakeet.common.errors import InvalidArgumentError, quoted
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.chat.json_fields import parse_object
from lorakeet.scheduler.schemas.subschemas import Schema

MAX_NAME = 128
TOOL_NAME = re.compile(rf"\w[\w.:/-]{{0,{MAX_NAME - 1}}}")  # Every syntax can spell these.
NO_PARAMETERS = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class Toolset:
    """The tools that a reply may call."""

    parameters: dict[str, Schema] = field(default_factory=dict)  # by name
    enforced: frozenset[str] = frozenset()  # the names of those whose arguments must fit their schemas
    must_call: bool = False
    may_call_several: bool = True


def parse_tools(texts: Sequence[str]) -> list[dict[str, Any]]:
    return [parse_object(text, f"tools[{index}]") for index, text in enumerate(texts)]


def toolset_of(chat: pb.Chat, tools: Sequence[dict[str, Any]]) -> Toolset:
    parameters: dict[str, Schema] = {}
    strict = set()
    for index, tool in enumerate(tools):
        function = _function_of(tool, f"tools[{index}]")
        name = function["name"]
        if name in parameters:
            raise InvalidArgumentError(f"two tools are named {quoted(name)}")
        parameters[name] = function.get("parameters") or NO_PARAMETERS
        if function.get("strict"):
            strict.add(name)

    _check_choice(chat, parameters)
    if chat.required_tool:
        name = chat.required_tool
        return Toolset({name: parameters[name]}, frozenset([name]), must_call=True, may_call_several=False)
    if chat.tool_choice == pb.TOOL_CHOICE_NONE:
        return Toolset()
    must_call = chat.tool_choice == pb.TOOL_CHOICE_REQUIRED
    may_call_several = chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls")
    return Toolset(parameters, frozenset(parameters if must_call else strict), must_call, may_call_several)


def _function_of(tool: dict[str, Any], where: str) -> dict[str, Any]:
    """transformers also takes a function without the object around it."""
    kind = tool.get("type", "function")
    if kind != "function":
        raise InvalidArgumentError(f'{where} has the type {quoted(kind)}, but only "function" is served')
    function = tool.get("function", tool)
    if not isinstance(function, dict):
        raise InvalidArgumentError(f"{where}.function must be an object")
    name = function.get("name")
    if not isinstance(name, str) or not TOOL_NAME.fullmatch(name):
        raise InvalidArgumentError(
            f"{where} needs a name of up to {MAX_NAME} letters, digits, _, -, ., : and /, not {quoted(name)}"
        )
    if not isinstance(function.get("parameters"), dict | None):
        raise InvalidArgumentError(f"the parameters of the tool {quoted(name)} must be a JSON Schema, as an object")
    if not isinstance(function.get("strict"), bool | None):
        raise InvalidArgumentError(f"strict must be true or false in the tool {quoted(name)}")
    return function


def _check_choice(chat: pb.Chat, parameters: dict[str, Schema]) -> None:
    if chat.tool_choice not in pb.ToolChoice.values():
        raise InvalidArgumentError(f"tool_choice is {chat.tool_choice}, which is not a choice")
    if chat.tool_choice == pb.TOOL_CHOICE_REQUIRED and not parameters:
        raise InvalidArgumentError("tool_choice requires a call, but the chat has no tools")
    if not chat.required_tool:
        return
    if chat.tool_choice in (pb.TOOL_CHOICE_AUTO, pb.TOOL_CHOICE_NONE):
        raise InvalidArgumentError("required_tool goes with no tool_choice but TOOL_CHOICE_REQUIRED")
    if chat.required_tool not in parameters:
        raise InvalidArgumentError(f"tool_choice names {quoted(chat.required_tool)}, which is not among the tools")
