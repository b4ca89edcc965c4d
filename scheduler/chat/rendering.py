"""Writes a chat as the text of a prompt."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from lorakeet.common.adapter_files import CHAT_FORMAT
from lorakeet.common.errors import InvalidArgumentError, first_line
from lorakeet.common.sandbox import Sandbox, SandboxError, render_chat
from lorakeet.scheduler.chat.cache import Cache
from lorakeet.scheduler.chat.calls.formats import CallFormat
from lorakeet.scheduler.chat.content_forms import ContentForms, try_content_forms
from lorakeet.scheduler.chat.format import ChatFormat
from lorakeet.scheduler.chat.messages import Conversation, TemplateMessage
from lorakeet.scheduler.chat.overrides import AUTO
from lorakeet.scheduler.chat.tool_support import ToolSupport, try_tools
from lorakeet.scheduler.workers.pool import Workers
from lorakeet.scheduler.workers.prompts import Prompts
from lorakeet.scheduler.workers.turns import Turns

# An adapter's template may write its messages twice over, and this many more characters.
TEMPLATE_ALLOWANCE = 256 << 10
SANDBOX_PROCESSES = 4
SANDBOX_PROCESSES_PER_TENANT = 2
REMEMBERED_TEMPLATES = 256


class ChatRenderer:
    """Runs chat templates: the model's in this process, and an adapter's in the sandbox."""

    def __init__(self, prompts: Prompts) -> None:
        self._prompts = prompts
        self._sandbox = Sandbox()
        # Each thread waits for one process.
        self._sandbox_workers = Workers("template", SANDBOX_PROCESSES, SANDBOX_PROCESSES_PER_TENANT)
        self._template_turns: WeakValueDictionary[str, Turns] = WeakValueDictionary()
        self._content_forms: Cache[ContentForms] = Cache(REMEMBERED_TEMPLATES)
        self._tool_support: Cache[ToolSupport] = Cache(REMEMBERED_TEMPLATES)

    async def render(self, conversation: Conversation, chat_format: ChatFormat, in_parts: bool) -> str:
        """Returns the chat's text, up to where the reply begins.

        Each message's content takes the form that the template reads. If it reads both, `in_parts` decides.
        """
        chat_format = chat_format.of(conversation)
        if conversation.involves_tools:
            support = await self._find_tool_support(chat_format, in_parts)
            conversation = await self._prompts.off_loop(conversation.size, partial(support.fit, conversation))
        return await self._render_as_given(conversation, chat_format, in_parts)

    async def call_format(self, chat_format: ChatFormat, in_parts: bool) -> CallFormat:
        support = await self._find_tool_support(chat_format, in_parts)
        if support.call_format is None:
            raise InvalidArgumentError(
                "the chat has tools, but its chat template has no known format of calls; name one in the adapter's "
                f"{CHAT_FORMAT}, or for the model's own template with --tool-call-format"
            )
        return support.call_format

    def close(self) -> None:
        self._sandbox_workers.close()
        self._sandbox.close()

    async def _find_tool_support(self, chat_format: ChatFormat, in_parts: bool) -> ToolSupport:
        render_trial = partial(self._render_as_given, chat_format=chat_format, in_parts=in_parts)
        support = await self._tool_support.get(_template_of(chat_format), partial(try_tools, render_trial))
        if chat_format.overrides.calls == AUTO:
            return support
        return replace(support, call_format=chat_format.overrides.calls)

    async def _render_as_given(self, conversation: Conversation, chat_format: ChatFormat, in_parts: bool) -> str:
        content_forms = await self._find_content_forms(chat_format)
        takes_parts = content_forms.takes_parts(prefers_parts=in_parts)

        def list_messages() -> list[TemplateMessage]:
            return [message.for_template(takes_parts) for message in conversation.messages]

        return await self._run(chat_format, list_messages, conversation.variables, conversation.size)

    async def _find_content_forms(self, chat_format: ChatFormat) -> ContentForms:
        async def render_trial(messages: list[TemplateMessage]) -> str:
            return await self._run(chat_format, lambda: messages, variables={}, size=0)

        template = _template_of(chat_format)
        return await self._content_forms.get(template, partial(try_content_forms, template, render_trial))

    async def _run(
        self,
        chat_format: ChatFormat,
        list_messages: Callable[[], list[TemplateMessage]],
        variables: dict[str, Any],
        size: int,
    ) -> str:
        template = _template_of(chat_format)
        variables = {**chat_format.special_tokens, **variables}

        def render(renderer: Callable[..., str], max_length: int) -> str:
            return renderer(template=template, messages=list_messages(), variables=variables, max_length=max_length)

        if chat_format.is_trusted:
            return await self._run_here(partial(render, render_chat, self._prompts.max_size), size)
        in_sandbox = partial(self._sandbox.call, "render_chat")
        return await self._run_in_sandbox(partial(render, in_sandbox, 2 * size + TEMPLATE_ALLOWANCE), template)

    async def _run_here(self, render: Callable[[], str], size: int) -> str:
        try:
            return await self._prompts.off_loop(size, render)
        except Exception as error:  # A template can raise anything.
            raise InvalidArgumentError(f"the chat template refused the messages: {first_line(error)}") from error

    async def _run_in_sandbox(self, render: Callable[[], str], template: str) -> str:
        # A template runs one call at a time, so that a slow one holds up only its own requests.
        # Its turn lasts until the sandbox answers, even if the request is cancelled before that.
        turns = self._template_turns.setdefault(template, Turns(places=1, per_tenant=1))
        release = await turns.acquire()
        rendering = asyncio.create_task(self._sandbox_workers.run(render))
        rendering.add_done_callback(partial(_end_turn, release))
        try:
            return await asyncio.shield(rendering)
        except SandboxError as error:
            raise InvalidArgumentError(f"the adapter's chat template failed: {error}") from error


def _end_turn(release: Callable[[], None], rendering: asyncio.Task[str]) -> None:
    release()
    if not rendering.cancelled():
        rendering.exception()  # If the caller has gone, asyncio would log the failure, which may quote the chat.


def _template_of(chat_format: ChatFormat) -> str:
    if not chat_format.template:
        raise InvalidArgumentError("this model has no chat template; send text or tokens")
    return chat_format.template
