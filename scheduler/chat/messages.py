"""From a Chat of the API to the list of messages that a chat template reads."""

from typing import Any

from lorakeet.common.errors import InvalidArgumentError
from lorakeet.protos import inference_pb2 as pb

TemplateMessage = dict[str, Any]


def chat_size(chat: pb.Chat) -> int:
    """Counts the characters of the roles and the texts, and one more for each part, so that no part is free."""
    size = 0
    for message in chat.messages:
        size += len(message.role)
        for part in message.parts:
            size += 1 + len(part.text)
    return size


def template_messages(chat: pb.Chat, in_parts: bool) -> list[TemplateMessage]:
    """Gives each message's content as one string, or, `in_parts`, as a list of texts and images."""
    messages = []
    for message in chat.messages:
        if not message.role:
            raise InvalidArgumentError('each message needs a role, such as "user"')
        messages.append({"role": message.role, "content": _content(message, in_parts)})
    return messages


def _content(message: pb.Message, in_parts: bool) -> str | list[dict[str, str]]:
    if in_parts:
        return [_template_part(part) for part in message.parts]
    return "".join(part.text for part in message.parts)


def _template_part(part: pb.Part) -> dict[str, str]:
    if part.HasField("image"):
        return {"type": "image"}
    return {"type": "text", "text": part.text}
