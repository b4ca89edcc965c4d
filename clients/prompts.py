"""Turns the forms in which a caller may write a prompt into the Prompt message."""

import copy
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from lorakeet.clients.tools import Tool, call_messages, choice_fields, tool_texts
from lorakeet.protos import inference_pb2 as pb

Image = bytes | str | os.PathLike[str]
"""An image file's contents, or its path on this machine."""
Messages = Sequence[Mapping[str, Any]]
"""A chat, whose messages look like {"role": "user", "content": "Hello"}, and may add any of OPTIONAL_KEYS."""
Prompt = str | Sequence[int] | Messages | pb.Prompt
"""Raw text, token ids, a chat, or a ready Prompt message."""

OPTIONAL_KEYS = ("name", "reasoning", "reasoning_content", "tool_calls", "tool_call_id")


class ChatOptions(TypedDict, total=False):
    """The fields of Chat, under the same names. None leaves one unset."""

    template_arguments: Mapping[str, Any] | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None
    tools: Sequence[Tool] | None
    tool_choice: str | Mapping[str, Any] | None  # "auto", "none", "required", or the one tool to call
    parallel_tool_calls: bool | None
    separate_reasoning: bool | None


class PromptOptions(ChatOptions, total=False):
    """The fields of Prompt and Chat, under the same names. None leaves one unset."""

    add_special_tokens: bool | None
    truncation: Mapping[str, int] | None  # such as {"max_tokens": 512, "keep_start": True}


def as_chat(chat: str | Messages) -> Messages:
    """Makes a string the one message of a user, and leaves a list of messages as it is."""
    if isinstance(chat, str):
        return [{"role": "user", "content": chat}]
    return chat


def prompt_message(
    prompt: Prompt, images: Sequence[Image] | None = None, options: Mapping[str, Any] | None = None
) -> pb.Prompt:
    """Builds the message for a prompt. In a chat, `images` go before the text of the user's last message."""
    message = _without_images(prompt)
    _set_options(message, options or {})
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


def _set_options(message: pb.Prompt, options: Mapping[str, Any]) -> None:
    unknown = options.keys() - PromptOptions.__optional_keys__
    if unknown:
        raise TypeError(f"unknown options: {', '.join(sorted(unknown))}")
    fields = {name: value for name, value in options.items() if value is not None}
    if "add_special_tokens" in fields:
        message.add_special_tokens = fields.pop("add_special_tokens")
    if "truncation" in fields:
        message.truncation.CopyFrom(_truncation(fields.pop("truncation")))
    if not fields:
        return
    if not message.HasField("chat"):
        raise ValueError(f"only a chat takes {' and '.join(sorted(fields))}")
    _set_chat_fields(message.chat, fields)


def _truncation(fields: Mapping[str, Any]) -> pb.Truncation:
    if not isinstance(fields, Mapping):
        raise TypeError('truncation takes a mapping, such as {"max_tokens": 512, "keep_start": True}')
    return pb.Truncation(**fields)


def _set_chat_fields(chat: pb.Chat, fields: dict[str, Any]) -> None:
    if "tools" in fields:
        chat.tools[:] = tool_texts(fields.pop("tools"))
    if "tool_choice" in fields:
        fields.update(choice_fields(fields["tool_choice"]))
    if "template_arguments" in fields:
        fields["template_arguments"] = json.dumps(dict(fields["template_arguments"]), ensure_ascii=False)
    for name, value in fields.items():
        setattr(chat, name, value)


def _turn(message: Mapping[str, Any]) -> pb.Message:
    if message.get("tool_calls"):
        message = {"content": None, **message}  # Calls need no text beside them.
    if message.keys() - set(OPTIONAL_KEYS) != {"role", "content"}:
        raise ValueError(
            f"a chat message needs role and content, and may add {', '.join(OPTIONAL_KEYS)}, not {sorted(message)}"
        )
    return pb.Message(
        role=message["role"],
        parts=_parts(message["content"]),
        name=message.get("name", ""),
        reasoning=_reasoning(message),
        tool_calls=call_messages(message.get("tool_calls") or []),
        tool_call_id=message.get("tool_call_id", ""),
    )


def _reasoning(message: Mapping[str, Any]) -> str:
    reasoning: str = message.get("reasoning") or ""
    reasoning_content: str = message.get("reasoning_content") or ""
    if reasoning and reasoning_content and reasoning != reasoning_content:
        raise ValueError("reasoning and reasoning_content are two names for one text, but a message's differ")
    return reasoning or reasoning_content


def _parts(content: object) -> list[pb.Part]:
    if content is None:
        return []
    if isinstance(content, str):
        return [pb.Part(text=content)]
    # A tool's result is often a dict, of which a loop would see only the keys.
    if isinstance(content, Mapping) or not isinstance(content, Iterable):
        raise TypeError(f"a message's content is text or a list of parts, not {type(content).__name__}")
    return [_part(part) for part in content]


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
