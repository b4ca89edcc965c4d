"""Finds out which spellings in a rendered chat come from its users."""

import weakref
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from lorakeet.scheduler.chat.cache import Cache
from lorakeet.scheduler.chat.messages import Conversation
from lorakeet.scheduler.inputs.chats.control_tokens import ControlTokens
from lorakeet.scheduler.inputs.chats.encoding import ChatText
from lorakeet.scheduler.inputs.chats.masks import Mask
from lorakeet.scheduler.text.tokenizer import Tokenizer
from lorakeet.scheduler.workers.prompts import Prompts

Render = Callable[[Conversation], Awaitable[str]]

REMEMBERED_FORMATS = 64
LONG_WORK = 1 << 16  # a size that is always taken off the event loop


class ChatGuard:
    """Renders a chat a second time, behind a mask. If that hides no spelling, the first text stands."""

    def __init__(self, prompts: Prompts, placeholders: Iterable[str]) -> None:
        self._prompts = prompts
        self._placeholders = frozenset(placeholders)
        self._control_tokens: Cache[ControlTokens] = Cache(REMEMBERED_FORMATS)

    async def protect(self, conversation: Conversation, text: str, tokenizer: Tokenizer, render: Render) -> ChatText:
        """Takes a chat with the text that `render` gave for it."""
        control_tokens = await self._control_tokens_of(tokenizer)
        size = max(conversation.size, len(text))
        as_rendered = ChatText(text, control_tokens)

        def hide() -> tuple[Mask, Conversation] | None:
            mask = Mask(control_tokens, text)
            hidden = mask.hide(conversation)
            return None if hidden == conversation else (mask, hidden)

        masking = await self._prompts.off_loop(size, hide)
        if masking is None:
            return as_rendered
        mask, hidden = masking
        masked_text = await render(hidden)

        def hides_a_spelling() -> bool:
            # A template may have made a spelling out of the user's text, or have acted on one and dropped it.
            find = control_tokens.spellings.find
            own_spellings = find(masked_text)
            return find(text) != own_spellings or find(mask.restore(masked_text)) != own_spellings

        if await self._prompts.off_loop(size, hides_a_spelling):
            return ChatText(masked_text, control_tokens, mask)
        return as_rendered

    async def _control_tokens_of(self, tokenizer: Tokenizer) -> ControlTokens:
        templates = tokenizer.chat_format.templates
        named = self._placeholders.union(tokenizer.chat_format.special_tokens.values())
        key = (weakref.ref(tokenizer.vocabulary), templates, named)  # An unloaded adapter's vocabulary can be freed.
        find = partial(ControlTokens, tokenizer.vocabulary, templates, named)
        return await self._control_tokens.get(key, partial(self._prompts.off_loop, LONG_WORK, find))
