"""Turns the forms in which a caller may write a prompt into the Prompt message."""

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lorakeet.protos import inference_pb2 as pb

Image = bytes | str | os.PathLike[str]
"""An image file's contents, or its path on this machine."""
Messages = Sequence[Mapping[str, Any]]
"""A chat, whose messages look like {"role": "user", "content": "Hello"}."""
Prompt = str | Sequence[int] | Messages | pb.Prompt
"""Raw text, token ids, a chat, or a ready Prompt message."""


def as_chat(chat: str | Messages) -> Messages:
    """Makes a string the one message of a user, and leaves a list of messages as it is."""
    if isinstance(chat, str):
        return [{"role": "user", "content": chat}]
    return chat


def prompt_message(prompt: Prompt, images: Sequence[Image] | None = None) -> pb.Prompt:
    """Builds the message for a prompt. In a chat, `images` go before the text of the user's last message."""
    message = _without_images(prompt)
    if isinstance(images, str | bytes):
        raise TypeError("images takes a list, of paths or of bytes")
    if not images:
        return message

    files = [_read_image(image) for image in images]
    user_turns = [turn for turn in message.chat.messages if turn.role == "user"]
    if user_turns:
        for index, file in enumerate(files):
            user_turns[-1].parts.insert(index, pb.Part(image=file))
    else:
        message.images.extend(files)
    return message


def _without_images(prompt: Prompt) -> pb.Prompt:
    if isinstance(prompt, pb.Prompt):
        return copy.copy(prompt)  # Adding images must not change the caller's message.
    if isinstance(prompt, str):
        return pb.Prompt(text=prompt)

    items: Sequence[Any] = prompt
    is_chat = len(items) > 0 and isinstance(items[0], Mapping)  # It may be an array, which has no truth value.
    if is_chat:
        turns = [_turn(message) for message in items]
        return pb.Prompt(chat=pb.Chat(messages=turns))
    return pb.Prompt(tokens=pb.TokenIds(ids=items))


def _turn(message: Mapping[str, Any]) -> pb.Message:
    if set(message) != {"role", "content"}:
        raise ValueError(f"a chat message needs role and content and nothing else, not {sorted(message)}")
    content = message["content"]
    if isinstance(content, str):
        content = [content]
    return pb.Message(role=message["role"], parts=[_part(part) for part in content])


def _part(part: str | Mapping[str, Any]) -> pb.Part:
    if isinstance(part, str):
        return pb.Part(text=part)
    keys = part.keys() - {"type"}  # transformers' chats have this key too, which adds nothing.
    if keys == {"text"} and isinstance(part["text"], str):
        return pb.Part(text=part["text"])
    if keys == {"image"}:
        return pb.Part(image=_read_image(part["image"]))
    raise ValueError(f"a part of a message needs text or image and nothing else, not {sorted(part)}")


def _read_image(image: Image) -> bytes:
    if isinstance(image, bytes):
        return image
    return Path(image).read_bytes()
