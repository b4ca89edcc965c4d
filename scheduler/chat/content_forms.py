"""Finds out whether a template reads a message's content as a string or as a list of parts, by trying both."""

import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from lorakeet.common.errors import InvalidArgumentError
from lorakeet.scheduler.chat.messages import TemplateMessage

Render = Callable[[list[TemplateMessage]], Awaitable[str]]

# Each message is a role and a text. The texts are digits, which neither escaping nor a change of case alters.
# Some templates refuse a system message, so one chat has none.
TRIAL_CHATS = (
    [("user", "70301")],
    [("system", "70302"), ("user", "70303"), ("assistant", "70304"), ("user", "70305")],
)
# No template asks for this key of a part, so it shows only where a template prints the list itself.
UNREAD_KEY = "70399"
PART_TEXT_KEY = re.compile(r"\btext\b")


class ContentForms(NamedTuple):
    """How many of the trial messages a template wrote properly, in each form."""

    as_strings: int
    as_parts: int

    def takes_parts(self, prefers_parts: bool) -> bool:
        if self.as_parts == self.as_strings:
            return prefers_parts
        return self.as_parts > self.as_strings


async def try_content_forms(template: str, render: Render) -> ContentForms:
    if not PART_TEXT_KEY.search(template):  # It cannot get at a part's text, so no trial is needed.
        return ContentForms(as_strings=1, as_parts=0)
    as_strings = 0
    as_parts = 0
    for chat in TRIAL_CHATS:
        as_strings += await _count_written(chat, render, in_parts=False)
        as_parts += await _count_written(chat, render, in_parts=True)
    return ContentForms(as_strings, as_parts)


async def _count_written(chat: list[tuple[str, str]], render: Render, in_parts: bool) -> int:
    messages = []
    for role, text in chat:
        content = [{"type": "text", "text": text, UNREAD_KEY: ""}] if in_parts else text
        messages.append({"role": role, "content": content})
    try:
        rendered = await render(messages)
    except InvalidArgumentError:
        return 0
    if UNREAD_KEY in rendered:
        return 0
    return len([text for _, text in chat if text in rendered])
