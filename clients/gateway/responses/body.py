"""The body of /v1/responses, and the chat that it stands for."""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, PlainValidator, model_validator

from lorakeet.clients.gateway import bodies
from lorakeet.clients.gateway.batch import Batch
from lorakeet.clients.gateway.choices import Json
from lorakeet.clients.gateway.errors import BadRequestError, shortened
from lorakeet.clients.gateway.fields import Body, Count, Items, Name, NeutralValues, as_json
from lorakeet.clients.gateway.responses.items import Item, Message, chat_messages
from lorakeet.clients.gateway.responses.tools import Tool, ToolChoice

MAX_METADATA_PAIRS = 16

# These mean what they do in a chat, which also checks them.
CHAT_FIELDS = (
    "model",
    "blend",
    "request_id",
    "cache_salt",
    "user",
    "safety_identifier",
    "stream",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
    "min_tokens",
    "stop",
    "stop_token_ids",
    "include_stop_str_in_output",
    "ignore_eos",
    "skip_special_tokens",
    "structured_outputs",
    "chat_template_kwargs",
)
STATEFUL_FIELDS = ("previous_response_id", "conversation", "prompt", "store", "background", "context_management")
# An error names the field that the caller sent, and not the chat's field that it became.
OWN_FIELD_NAMES = {"messages": "input", "response_format": "text.format", "reasoning_effort": "reasoning.effort"}


def _validate_metadata(given: object) -> dict[str, str]:
    if isinstance(given, dict) and len(given) <= MAX_METADATA_PAIRS:
        has_only_strings = all(isinstance(value, str) for value in given.values())
        if has_only_strings:
            return given
    raise ValueError(f"it should be an object of at most {MAX_METADATA_PAIRS} strings")


def _validate_inclusion(name: str) -> str:
    # Stateless clients ask for this so that they can send the reasoning back, which they can do with its plain text.
    if name != "reasoning.encrypted_content":
        raise ValueError(f"{shortened(name)} is not supported")
    return name


class Format(Body):
    ignored_fields: ClassVar[tuple[str, ...]] = ("description", "strict")  # A schema is always enforced.

    type: Literal["text", "json_object", "json_schema"]
    name: Name = "response"
    schema_: dict[str, Any] | None = Field(None, alias="schema")  # pydantic's models have a method of that name.

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise ValueError("the type json_schema needs a schema, and no other type takes one")
        return self

    def as_chat(self) -> Json:
        if self.schema_ is None:
            return {"type": self.type}
        return {"type": self.type, "json_schema": {"name": self.name, "schema": self.schema_}}

    def as_shown(self) -> Json:
        if self.schema_ is None:
            return {"type": self.type}
        return {"type": self.type, "name": self.name, "schema": self.schema_, "strict": True}


class TextOptions(Body):
    neutral_values: ClassVar[NeutralValues] = {"verbosity": ("medium",)}

    format: Format = Format(type="text")  # type: ignore[call-arg]


class ReasoningOptions(Body):
    neutral_values: ClassVar[NeutralValues] = {
        "context": ("auto",),
        "generate_summary": ("auto",),
        "mode": ("standard",),
        "summary": ("auto",),
    }

    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class StreamOptions(Body):
    ignored_fields: ClassVar[tuple[str, ...]] = ("include_obfuscation", "include_usage")  # Usage always comes.


class Translation(NamedTuple):
    """All that is kept of a body while it is answered."""

    batch: Batch
    settings: Json  # the request's fields that a response repeats


class CreateResponse(Body):
    ignored_fields: ClassVar[tuple[str, ...]] = (
        *Body.ignored_fields,
        *CHAT_FIELDS,
        "max_tool_calls",  # It counts only the calls of hosted tools.
    )
    neutral_values: ClassVar[NeutralValues] = {
        "background": (False,),
        "priority": (0,),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    input: str | Items[Item]
    instructions: str | None = None
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    max_output_tokens: Annotated[Count, Field(ge=1)] | None = None
    metadata: Annotated[dict[str, str], PlainValidator(_validate_metadata)] = Field(default_factory=dict)
    include: Items[Annotated[str, AfterValidator(_validate_inclusion)]] = Field(default_factory=list)
    stream_options: StreamOptions | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_stored_state(cls, given: Json) -> Json:
        for name in STATEFUL_FIELDS:
            if given.get(name):
                raise BadRequestError(
                    name, f"{name} is not supported, since nothing is stored; send the whole conversation as input"
                )
        return given

    def translate(self, context: int) -> Translation:
        try:
            chat = bodies.Chat.model_validate(self._as_chat())
            batch = chat.batch(context)
        except BadRequestError as error:
            if error.param not in OWN_FIELD_NAMES:
                raise
            param = OWN_FIELD_NAMES[error.param]
            raise BadRequestError(param, str(error).replace(error.param, param, 1)) from error
        as_json("tools", [tool.parameters for tool in self.tools])  # The reply repeats even those not allowed.
        return Translation(batch, self._settings(chat))

    def _as_chat(self) -> Json:
        chat = {name: value for name, value in (self.model_extra or {}).items() if name in CHAT_FIELDS}
        chat["messages"] = chat_messages(self.instructions, self._items())
        chat["max_completion_tokens"] = self.max_output_tokens
        chat["reasoning_effort"] = self.reasoning.effort
        chat["response_format"] = self.text.format.as_chat()
        chat["tools"] = [tool.as_chat() for tool in self.tools]
        if "tool_choice" in self.model_fields_set:
            chat["tool_choice"] = self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.as_chat()
        if "parallel_tool_calls" in self.model_fields_set:
            chat["parallel_tool_calls"] = self.parallel_tool_calls
        return chat

    def _items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [Message(type="message", role="user", content=self.input)]
        return self.input

    def _settings(self, chat: bodies.Chat) -> Json:
        return {
            "instructions": self.instructions,
            "tools": [tool.given_fields() for tool in self.tools],
            "tool_choice": self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.given_fields(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": self.text.format.as_shown()},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "max_output_tokens": self.max_output_tokens,
            "temperature": chat.temperature,
            "top_p": chat.top_p,
            "metadata": self.metadata,
            "background": False,
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
        }
