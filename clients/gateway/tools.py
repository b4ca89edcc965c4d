"""The fields that offer a chat its tools, and the calls in its history."""

from typing import Any, ClassVar, Literal

from lorakeet.clients.gateway.errors import BadRequestError
from lorakeet.clients.gateway.fields import Body, Items, Name, as_json
from lorakeet.common.errors import quoted
from lorakeet.protos import inference_pb2 as pb

Tool = dict[str, Any]
"""It stays as the client wrote it, since a template prints every key, in order. The server checks it."""

TOOL_CHOICES = {"auto": pb.TOOL_CHOICE_AUTO, "none": pb.TOOL_CHOICE_NONE, "required": pb.TOOL_CHOICE_REQUIRED}
TOOL_CHOICE_FORMS = 'tool_choice must be "auto", "none", "required", a named function or allowed_tools'


class FunctionName(Body):
    name: Name


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: Items[Tool]


class ToolChoice(Body):
    """`tool_choice` as an object."""

    type: Literal["function", "allowed_tools"] = "function"
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None


class WithTools(Body):
    """A body that may offer tools."""

    tools: Items[Tool] | None = None
    tool_choice: str | ToolChoice = "auto"
    parallel_tool_calls: bool | None = None

    def offer_tools(self, chat: pb.Chat) -> None:
        if not self.tools:
            if self.tool_choice not in ("auto", "none"):
                raise BadRequestError("tool_choice", 'without tools, tool_choice must be "auto" or "none"')
            return

        tools = self.tools
        choice = self.tool_choice
        if isinstance(choice, str):
            if choice not in TOOL_CHOICES:
                raise BadRequestError("tool_choice", TOOL_CHOICE_FORMS)
            chat.tool_choice = TOOL_CHOICES[choice]
        elif choice.type == "function" and choice.function and not choice.allowed_tools:
            _check_offered({choice.function.name}, tools)
            chat.required_tool = choice.function.name
        elif choice.type == "allowed_tools" and choice.allowed_tools and not choice.function:
            chat.tool_choice = TOOL_CHOICES[choice.allowed_tools.mode]
            tools = _only_allowed(choice.allowed_tools, tools)
        else:
            raise BadRequestError("tool_choice", TOOL_CHOICE_FORMS)

        chat.tools.extend(as_json("tools", tool) for tool in tools)
        if self.parallel_tool_calls is not None:
            chat.parallel_tool_calls = self.parallel_tool_calls


class CalledFunction(Body):
    ignored_fields: ClassVar[tuple[str, ...]] = ("parsed_arguments",)  # OpenAI's SDK adds it to a reply.

    name: Name
    arguments: str | dict[str, Any] = ""


class Call(Body):
    """A call that an assistant's message made."""

    # Clients keep these from a reply, and send them back as history.
    ignored_fields: ClassVar[tuple[str, ...]] = (*Body.ignored_fields, "index", "provider_specific_fields")

    id: Name = ""
    type: Literal["function"] = "function"
    function: CalledFunction

    def as_proto(self) -> pb.ToolCall:
        arguments = self.function.arguments or {}  # Some servers give "" for a call with no arguments.
        if not isinstance(arguments, str):
            arguments = as_json("messages", arguments)
        return pb.ToolCall(id=self.id, name=self.function.name, arguments=arguments)


def _only_allowed(allowed: AllowedTools, tools: list[Tool]) -> list[Tool]:
    """Leaves the other tools out of the prompt, which is how the model is kept from calling them."""
    names = {_name_of(tool) for tool in allowed.tools}
    if not names:
        raise BadRequestError("tool_choice", "tool_choice.allowed_tools needs at least one tool")
    _check_offered(names, tools)
    return [tool for tool in tools if _name_of(tool) in names]


def _check_offered(names: set[str], tools: list[Tool]) -> None:
    unknown = names - {_name_of(tool) for tool in tools}
    if unknown:
        raise BadRequestError("tool_choice", f"tool_choice names {quoted(min(unknown))}, which is not among the tools")


def _name_of(tool: Tool) -> str:
    function = tool.get("function")
    name = function.get("name") if isinstance(function, dict) else None
    if not name or not isinstance(name, str):
        raise BadRequestError("tools", "each tool must be a function that has a name")
    return name
