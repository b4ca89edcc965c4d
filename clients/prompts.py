"""Turns the forms in which a caller may write a prompt into the Prompt message."""

import copy
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from lorakeet.protos import inference_pb2 as pb

Image = bytes | str | os.PathLike[str]
"""An image file's contents, or its path on this machine."""
Messages = Sequence[Mapping[str, Any]]
"""A chat, whose messages look like {"role": "user", "content": "Hello"}, and may add name and reasoning_content."""
Prompt = str | Sequence[int] | Messages | pb.Prompt
"""Raw text, token ids, a chat, or a ready Prompt message."""

REQUIRED_KEYS = {"role", "content"}
OPTIONAL_KEYS = {"name", "reasoning_content"}


class ChatOptions(TypedDict, total=False):
    """The fields of Chat, under the same names. None leaves one unset."""

    template_arguments: Mapping[str, Any] | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None


def as_chat(chat: str | Messages) -> Messages:
    """Makes a string the one message of a user, and leaves a list of messages as it is."""
    if isinstance(chat, str):
        return [{"role": "user", "content": chat}]
    return chat


def prompt_message(
    prompt: Prompt, images: Sequence[Image] | None = None, chat_options: Mapping[str, Any] | None = None
) -> pb.Prompt:
    """Builds the message for a prompt. In a chat, `images` go before the text of the user's last message."""
    message = _without_images(prompt)
    _set_chat_options(message, chat_options or {})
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


def _set_chat_options(message: pb.Prompt, options: Mapping[str, Any]) -> None:
    unknown = options.keys() - ChatOptions.__optional_keys__
    if unknown:
        raise TypeError(f"unknown options: {', '.join(sorted(unknown))}")
    fields = {name: value for name, value in options.items() if value is not None}
    if fields and not message.HasField("chat"):
        raise ValueError(f"only a chat takes {' and '.join(sorted(fields))}")
    if "template_arguments" in fields:
        fields["template_arguments"] = json.dumps(dict(fields["template_arguments"]), ensure_ascii=False)
    for name, value in fields.items():
        setattr(message.chat, name, value)


def _turn(message: Mapping[str, Any]) -> pb.Message:
    if message.keys() - OPTIONAL_KEYS != REQUIRED_KEYS:
        raise ValueError(
            f"a chat message needs role and content, and may add name and reasoning_content, not {sorted(message)}"
        )
    content = message["content"]
    if isinstance(content, str):
        content = [content]
    return pb.Message(
        role=message["role"],
        parts=[_part(part) for part in content],
        name=message.get("name", ""),
        reasoning=message.get("reasoning_content", ""),
    )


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
