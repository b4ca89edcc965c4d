"""From a Chat of the API to the messages and the variables that a chat template reads."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lorakeet.common.errors import InvalidArgumentError
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.chat.arguments import parse_arguments

TemplateMessage = dict[str, Any]


@dataclass(frozen=True)
class Message:
    role: str
    parts: list[str | bytes]  # texts and image files
    name: str = ""
    reasoning: str = ""

    def for_template(self, in_parts: bool) -> TemplateMessage:
        """Gives the content as one string, or, `in_parts`, as a list of texts and images."""
        message: TemplateMessage = {"role": self.role}
        if in_parts:
            message["content"] = [_template_part(part) for part in self.parts]
        else:
            message["content"] = "\n".join(part for part in self.parts if isinstance(part, str))
        if self.name:
            message["name"] = self.name
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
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

    @property
    def variables(self) -> dict[str, Any]:
        return {
            **self.arguments,
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
        }


def read_chat(chat: pb.Chat, check_size: Callable[[int], None]) -> Conversation:
    """Walks the whole chat, so it blocks if that is long. `check_size` may refuse the size that it has reached."""
    if not chat.messages:
        raise InvalidArgumentError("the prompt is empty: its chat has no messages")
    arguments = parse_arguments(chat.template_arguments)

    size = len(chat.template_arguments)
    messages = []
    images = []
    for given in chat.messages:
        message = _read_message(given)
        size += _message_size(message)
        check_size(size)
        messages.append(message)
        images += [part for part in message.parts if isinstance(part, bytes)]
    return Conversation(messages, size, images, arguments, _adds_generation_prompt(chat), chat.continue_final_message)


def _read_message(message: pb.Message) -> Message:
    if not message.role:
        raise InvalidArgumentError('each message needs a role, such as "user"')
    parts = [part.image if part.HasField("image") else part.text for part in message.parts]
    return Message(message.role, parts, message.name, message.reasoning)


def _message_size(message: Message) -> int:
    """Counts the characters of every text, and one more for each part, so that no part is free."""
    texts = [part for part in message.parts if isinstance(part, str)]
    texts += [message.role, message.name, message.reasoning]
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


def opens_reply(prompt: pb.Prompt) -> bool:
    """Whether the output starts a text of its own, and so continues nothing in the prompt."""
    return prompt.HasField("chat") and not prompt.chat.continue_final_message
