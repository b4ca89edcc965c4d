"""Writes a chat as the text of a prompt."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

from lorakeet.common.errors import InvalidArgumentError, first_line
from lorakeet.common.sandbox import Sandbox, SandboxError, render_chat
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.chat.format import ChatFormat
from lorakeet.scheduler.chat.messages import TemplateMessage, chat_size, template_messages
from lorakeet.scheduler.workers.prompts import Prompts

# An adapter's template may write its messages twice over, and this many more characters.
TEMPLATE_ALLOWANCE = 256 << 10
SANDBOX_PROCESSES = 4


class ChatRenderer:
    """Runs chat templates: the model's in this process, and an adapter's in the sandbox."""

    def __init__(self, prompts: Prompts) -> None:
        self._prompts = prompts
        self._sandbox = Sandbox()
        self._sandbox_threads = ThreadPoolExecutor(SANDBOX_PROCESSES, "template")  # Each waits for one process.
        self._template_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def render(self, chat: pb.Chat, chat_format: ChatFormat, in_parts: bool) -> str:
        """Returns the chat's text, up to where the reply begins.

        A vision model's template takes each message `in_parts`, and writes a placeholder for each image.
        """
        if not chat.messages:
            raise InvalidArgumentError("the prompt is empty: its chat has no messages")
        template = chat_format.template
        if not template:
            raise InvalidArgumentError("this model has no chat template; send text or tokens")
        size = chat_size(chat)
        self._prompts.check_size(size)

        messages = template_messages(chat, in_parts)
        variables = dict(chat_format.special_tokens)
        if chat_format.is_trusted:
            return await self._render_here(template, messages, variables, size)
        return await self._render_in_sandbox(template, messages, variables, size)

    def close(self) -> None:
        self._sandbox_threads.shutdown(wait=False, cancel_futures=True)
        self._sandbox.close()

    async def _render_here(
        self, template: str, messages: list[TemplateMessage], variables: dict[str, str], size: int
    ) -> str:
        def render() -> str:
            return render_chat(template, messages, variables, max_length=self._prompts.max_size)

        try:
            return await self._prompts.off_loop(size, render)
        except Exception as error:  # A template can raise anything.
            raise InvalidArgumentError(f"the chat template refused the messages: {first_line(error)}") from error

    async def _render_in_sandbox(
        self, template: str, messages: list[TemplateMessage], variables: dict[str, str], size: int
    ) -> str:
        def render() -> str:
            max_length = 2 * size + TEMPLATE_ALLOWANCE
            text: str = self._sandbox.call(
                "render_chat", template=template, messages=messages, variables=variables, max_length=max_length
            )
            return text

        # A template runs one call at a time, so that a slow one holds up only its own requests.
        # The lock is held until the sandbox answers, even if the request is cancelled before that.
        lock = self._template_locks.setdefault(template, asyncio.Lock())
        await lock.acquire()
        rendering = asyncio.wrap_future(self._sandbox_threads.submit(render))
        rendering.add_done_callback(lambda _: lock.release())
        try:
            return await asyncio.shield(rendering)
        except SandboxError as error:
            raise InvalidArgumentError(f"the adapter's chat template failed: {error}") from error
