"""The items of a request's `input`, and the chat messages that they stand for."""

from collections.abc import Iterable
from itertools import groupby
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from lorakeet.clients.gateway.choices import Json
from lorakeet.clients.gateway.fields import Body, Items, Name, NeutralValues
from lorakeet.clients.gateway.responses.typed import one_of

BLANK_LINE = "\n\n"


class Replayed(Body):
    """An object that a client may have copied from an earlier reply, with labels that no template reads."""

    ignored_fields: ClassVar[tuple[str, ...]] = (
        *Body.ignored_fields,
        "id",
        "status",
        "phase",
        "annotations",
        "logprobs",
        # OpenAI's SDK adds these two.
        "parsed",
        "parsed_arguments",
    )


class Text(Replayed):
    type: Literal["input_text", "output_text"]
    text: str

    def as_chat(self) -> Json:
        return {"type": "text", "text": self.text}


class Refusal(Body):
    type: Literal["refusal"]
    refusal: str

    def as_chat(self) -> Json:
        return {"type": "text", "text": self.refusal}


class Image(Body):
    neutral_values: ClassVar[NeutralValues] = {"detail": ("auto", "high", "original")}

    type: Literal["input_image"]
    image_url: str = ""  # Optional, so that a file_id in its place is refused by name.

    def as_chat(self) -> Json:
        return {"type": "image_url", "image_url": {"url": self.image_url}}


Part = Annotated[
    Text | Refusal | Image,
    Field(discriminator="type"),
    one_of("input", "a part", ("input_text", "output_text", "refusal", "input_image")),
]
Content = str | Items[Part]


class Message(Replayed):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def as_chat(self) -> Json:
        return {"role": self.role, "content": _chat_parts(self.content)}


class Thought(Body):
    type: Literal["reasoning_text", "summary_text"]
    text: str


class Reasoning(Replayed):
    type: Literal["reasoning"]
    content: Items[Thought] = Field(default_factory=list)
    summary: Items[Thought] = Field(default_factory=list)

    def texts(self) -> list[str]:
        return [thought.text for thought in self.content or self.summary]


class FunctionCall(Replayed):
    neutral_values: ClassVar[NeutralValues] = {"async": (False,), "caller": ({"type": "direct"},)}

    type: Literal["function_call"]
    call_id: Name
    name: Name
    arguments: str

    def as_chat(self) -> Json:
        return {"id": self.call_id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class FunctionCallOutput(Replayed):
    neutral_values: ClassVar[NeutralValues] = {"caller": ({"type": "direct"},)}

    type: Literal["function_call_output"]
    call_id: Name
    name: Name = ""
    output: Content

    def as_chat(self) -> Json:
        return {"role": "tool", "tool_call_id": self.call_id, "name": self.name, "content": _chat_parts(self.output)}


Item = Annotated[
    Message | Reasoning | FunctionCall | FunctionCallOutput,
    Field(discriminator="type"),
    one_of("input", "an item", ("message", "reasoning", "function_call", "function_call_output"), default="message"),
]


def chat_messages(instructions: str | None, items: list[Item]) -> list[Json]:
    """Returns the conversation as a chat's `messages`."""
    system_texts, other_items = _split_off_system_texts(items)
    if instructions:
        system_texts.insert(0, instructions)

    messages: list[Json] = []
    if system_texts:  # Many chat templates take only one system message.
        messages.append({"role": "system", "content": BLANK_LINE.join(system_texts)})
    for is_assistants, run in groupby(other_items, key=_is_assistants):
        if is_assistants:
            messages.append(_assistants_turn(run))
        else:
            messages.extend(item.as_chat() for item in run if isinstance(item, Message | FunctionCallOutput))
    return messages


def _split_off_system_texts(items: list[Item]) -> tuple[list[str], list[Item]]:
    """Returns the text of each system message that opens the input, and the items that follow them."""
    texts: list[str] = []
    for item in items:
        if not isinstance(item, Message) or item.role not in ("system", "developer"):
            break
        parts = _chat_parts(item.content)
        if any(part["type"] != "text" for part in parts):
            break
        texts.append("\n".join(part["text"] for part in parts))
    return texts, items[len(texts) :]


def _is_assistants(item: Item) -> bool:
    if isinstance(item, Message):
        return item.role == "assistant"
    return isinstance(item, Reasoning | FunctionCall)


def _assistants_turn(items: Iterable[Item]) -> Json:
    """Joins a turn's reasoning, text and calls, which a chat template reads from one message."""
    thoughts: list[str] = []
    parts: list[Json] = []
    calls: list[Json] = []
    for item in items:
        if isinstance(item, Reasoning):
            thoughts.extend(item.texts())
        elif isinstance(item, Message):
            parts.extend(_chat_parts(item.content))
        elif isinstance(item, FunctionCall):
            calls.append(item.as_chat())
    return {"role": "assistant", "reasoning": BLANK_LINE.join(thoughts), "content": parts or "", "tool_calls": calls}


def _chat_parts(content: Content) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [part.as_chat() for part in content]
