"""A request's `tools` and `tool_choice`. They are flat here, where a chat nests them under `function`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from lorakeet.clients.gateway.choices import Json
from lorakeet.clients.gateway.fields import Body, Items, Name, NeutralValues
from lorakeet.clients.gateway.responses.typed import one_of


class Function(Body):
    neutral_values: ClassVar[NeutralValues] = {
        "allowed_callers": (["direct"],),
        "async": (False,),
        "defer_loading": (False,),
    }

    # A chat template prints a tool's keys in order, and this is the order in which chat clients send them.
    type: Literal["function"]
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def as_chat(self) -> Json:
        function = self.given_fields()
        del function["type"]
        return {"type": "function", "function": function}

    def given_fields(self) -> Json:
        return {name: getattr(self, name) for name in Function.model_fields if name in self.model_fields_set}


class NamedFunction(Body):
    type: Literal["function"]
    name: Name

    def as_chat(self) -> Json:
        return {"type": "function", "function": {"name": self.name}}

    def given_fields(self) -> Json:
        return {"type": self.type, "name": self.name}


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[Annotated[NamedFunction, one_of("tool_choice", "a tool", ("function",))]]

    def as_chat(self) -> Json:
        allowed = {"mode": self.mode, "tools": [tool.as_chat() for tool in self.tools]}
        return {"type": self.type, "allowed_tools": allowed}

    def given_fields(self) -> Json:
        return {"type": self.type, "mode": self.mode, "tools": [tool.given_fields() for tool in self.tools]}


Tool = Annotated[Function, one_of("tools", "a tool", ("function",))]
ToolChoice = Annotated[
    Literal["auto", "none", "required"] | Annotated[NamedFunction | AllowedTools, Field(discriminator="type")],
    one_of("tool_choice", "a choice", ("function", "allowed_tools")),
]
