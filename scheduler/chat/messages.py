"""From a Chat of the API to the messages and the variables that a chat template reads."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lorakeet.common.errors import InvalidArgumentError, quoted
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.chat.arguments import parse_arguments
from lorakeet.scheduler.chat.calls.formats import Call
from lorakeet.scheduler.chat.json_fields import parse_object
from lorakeet.scheduler.chat.tools import Toolset, parse_tools, toolset_of

TemplateMessage = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # Templates differ in which they read.


@dataclass(frozen=True)
class Message:
    role: str
    parts: list[str | bytes]  # texts and image files
    name: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: str = ""  # of the call whose result this is

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    def for_template(self, in_parts: bool) -> TemplateMessage:
        """Gives the content as one string, or, `in_parts`, as a list of texts and images."""
        message: TemplateMessage = {"role": self.role}
        has_only_calls = self.calls and not self.parts
        if in_parts and not has_only_calls:
            message["content"] = [_template_part(part) for part in self.parts]
        else:
            message["content"] = self.text
        if self.name:
            message["name"] = self.name
        if self.reasoning:
            message |= dict.fromkeys(REASONING_KEYS, self.reasoning)
        if self.calls:
            message["tool_calls"] = [_template_call(call) for call in self.calls]
        if self.call_id:
            message["tool_call_id"] = self.call_id
        return message


@dataclass(frozen=True)
class Conversation:
    """A chat that has been read and checked."""

    messages: list[Message]
    size: int  # in characters
    images: list[bytes] = field(default_factory=list)  # those of all the messages, in order
    arguments: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[dict[str, Any]] = field(default_factory=list)  # as the template gets them
    toolset: Toolset = field(default_factory=Toolset)
    separate_reasoning: bool | None = None  # as the caller set it

    @property
    def separates_reasoning(self) -> bool:
        return bool(self.tools) if self.separate_reasoning is None else self.separate_reasoning

    @property
    def involves_tools(self) -> bool:
        return bool(self.tools) or any(message.calls or message.call_id for message in self.messages)

    @property
    def variables(self) -> dict[str, Any]:
        tools = {"tools": self.tools} if self.tools else {}
        return {
            **self.arguments,
            **tools,
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
        }


def read_chat(chat: pb.Chat, check_size: Callable[[int], None]) -> Conversation:
    """Walks the whole chat, so it blocks if that is long. `check_size` may refuse the size that it has reached."""
    if not chat.messages:
        raise InvalidArgumentError("the prompt is empty: its chat has no messages")
    arguments = parse_arguments(chat.template_arguments)

    size = len(chat.template_arguments) + sum(map(len, chat.tools))
    check_size(size)
    tools = parse_tools(chat.tools)
    if tools and "tools" in arguments:
        raise InvalidArgumentError("a chat that has tools may not set them in its template_arguments too")

    messages = []
    images = []
    for given in chat.messages:
        size += _message_size(given)
        check_size(size)
        message = _read_message(given)
        messages.append(message)
        images += [part for part in message.parts if isinstance(part, bytes)]
    return Conversation(
        messages,
        size,
        images,
        arguments,
        add_generation_prompt=_adds_generation_prompt(chat),
        continue_final_message=chat.continue_final_message,
        tools=tools,
        toolset=toolset_of(chat, tools),
        separate_reasoning=chat.separate_reasoning if chat.HasField("separate_reasoning") else None,
    )


def _read_message(message: pb.Message) -> Message:
    if not message.role:
        raise InvalidArgumentError('each message needs a role, such as "user"')
    if message.tool_calls and message.role != "assistant":
        raise InvalidArgumentError(f"only an assistant's message has tool_calls, and this is {quoted(message.role)}")
    parts = [part.image if part.HasField("image") else part.text for part in message.parts]
    calls = [_read_call(call) for call in message.tool_calls]
    return Message(message.role, parts, message.name, message.reasoning, calls, message.tool_call_id)


def _read_call(call: pb.ToolCall) -> Call:
    if not call.name:
        raise InvalidArgumentError("each of a message's tool_calls needs a name")
    # A template would write a string as one more string, so it must get the object.
    where = f"the `arguments` of a call of {quoted(call.name)}"
    return Call(call.name, parse_object(call.arguments.strip() or "{}", where, max_size=math.inf), call.id)


def _message_size(message: pb.Message) -> int:
    """Counts the characters of every text, and one more for each part, so that no part is free."""
    texts = [part.text for part in message.parts]
    texts += [message.role, message.name, message.reasoning, message.tool_call_id]
    for call in message.tool_calls:
        texts += [call.id, call.name, call.arguments]
    return len(message.parts) + sum(map(len, texts))


def _adds_generation_prompt(chat: pb.Chat) -> bool:
    if not chat.HasField("add_generation_prompt"):
        return not chat.continue_final_message
    if chat.add_generation_prompt and chat.continue_final_message:
        raise InvalidArgumentError("a chat takes continue_final_message or add_generation_prompt, not both")
    return chat.add_generation_prompt


def _template_part(part: str | bytes) -> dict[str, str]:
    if isinstance(part, bytes):
        return {"type": "image"}
    return {"type": "text", "text": part}


def _template_call(call: Call) -> dict[str, Any]:
    written = {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    if call.id:
        return {"id": call.id, **written}
    return written


def opens_reply(prompt: pb.Prompt) -> bool:
    """Whether the output starts a text of its own, and so continues nothing in the prompt."""
    return prompt.HasField("chat") and not prompt.chat.continue_final_message
