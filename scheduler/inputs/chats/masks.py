"""Hides control tokens' spellings in a user's text while a template runs.

Each character that could start or end a spelling is swapped for a stand-in. However the template then trims, cuts
or joins the text, every spelling in its output is the template's own, or comes from a message that is trusted.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lorakeet.common.errors import InvalidArgumentError
from lorakeet.scheduler.chat.calls.formats import Call
from lorakeet.scheduler.chat.messages import Conversation, Message
from lorakeet.scheduler.inputs.chats.control_tokens import ControlTokens

TRUSTED_ROLES = frozenset({"system", "developer", "assistant"})

# Rare ideographs. They have no case and are printable, so a template passes them on as they are, or in JSON's escapes.
STAND_INS = range(0x20000, 0x2A6D7)
STAND_IN = re.compile(r"[\U00020000-\U0002a6d6]|\\ud8[4-6][0-9a-f]\\ud[c-f][0-9a-f]{2}")


class Mask:
    """The stand-ins for one chat. `rendered` is the chat's text without a mask, and none of them occurs in it."""

    def __init__(self, control_tokens: ControlTokens, rendered: str) -> None:
        self._spellings = control_tokens.spellings
        self._stand_ins: dict[int, str] = {}
        self._originals: dict[str, str] = {}
        unused = _unused_stand_ins(rendered)
        for edge in control_tokens.edges:
            stand_in = next(unused, None)
            if stand_in is None:
                raise InvalidArgumentError("the chat has too many different characters from U+20000 to U+2A6D6")
            self._stand_ins[ord(edge)] = stand_in
            self._originals[stand_in] = edge
            self._originals[_escaped(stand_in)] = _escaped(edge)

    def hide(self, conversation: Conversation) -> Conversation:
        messages = [self._hide_message(message) for message in conversation.messages]
        arguments = self._hide_value(conversation.arguments)
        return replace(conversation, messages=messages, arguments=arguments, tools=self._hide_value(conversation.tools))

    def restore(self, text: str) -> str:
        return STAND_IN.sub(lambda match: self._originals.get(match[0], match[0]), text)

    def _hide_message(self, message: Message) -> Message:
        hidden = replace(
            message,
            role=self._hide_setting(message.role),
            name=self._hide_setting(message.name),
            calls=[Call(*map(self._hide_value, call)) for call in message.calls],  # A model copies users' text to them.
            call_id=self._hide_setting(message.call_id),
        )
        if message.role in TRUSTED_ROLES:
            return hidden
        parts = [self._hide_text(part) if isinstance(part, str) else part for part in message.parts]
        return replace(hidden, parts=parts, reasoning=self._hide_text(message.reasoning))

    def _hide_value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._hide_setting(value)
        if isinstance(value, list):
            return [self._hide_value(item) for item in value]
        if isinstance(value, dict):
            return {self._hide_setting(key): self._hide_value(item) for key, item in value.items()}
        return value

    def _hide_setting(self, text: str) -> str:
        """Leaves a plain word as it is, even if a token starts with its letters, because templates compare those."""
        hidden = self._hide_text(text)
        if hidden != text and text.isidentifier() and not self._spellings.find(text):
            return text
        return hidden

    def _hide_text(self, text: str) -> str:
        return text.translate(self._stand_ins)


def _unused_stand_ins(text: str) -> Iterator[str]:
    used = {match[0] for match in STAND_IN.finditer(text)}
    for stand_in in map(chr, STAND_INS):
        if stand_in not in used and _escaped(stand_in) not in used:
            yield stand_in


def _escaped(character: str) -> str:
    return json.dumps(character)[1:-1]
