"""Renders chats and encodes text, off the event loop unless that is quick."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from lorakeet.common.errors import InvalidArgumentError, first_line
from lorakeet.common.sandbox import Sandbox, SandboxError, render_chat
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.text.tokenizer import Tokenizer

T = TypeVar("T")

QUICK_CHARACTERS = 2000
# What an adapter's template may write: its messages twice over, and this many characters.
TEMPLATE_ALLOWANCE = 256 << 10
TEMPLATE_PROCESSES = 4


class Prompts:
    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._sandbox = Sandbox()
        self._template_threads = ThreadPoolExecutor(TEMPLATE_PROCESSES, "template")
        self._encoding_threads = ThreadPoolExecutor(2, "tokenizer")
        self._template_turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def check_size(self, size: int) -> None:
        if size > self._max_size:
            raise InvalidArgumentError(
                f"the prompt is too long: its size is {size}, past the --max-prompt of {self._max_size}"
            )

    async def encode(self, text: str, tokenizer: Tokenizer, special: bool) -> list[int]:
        self.check_size(len(text))
        return await self.off_loop(len(text), partial(tokenizer.vocabulary.encode, text, special))

    async def off_loop(self, size: int, work: Callable[[], T]) -> T:
        """Small work is done at once, because a thread would cost more."""
        return work() if size <= QUICK_CHARACTERS else await asyncio.wrap_future(self._encoding_threads.submit(work))

    def close(self) -> None:
        for threads in (self._template_threads, self._encoding_threads):
            threads.shutdown(wait=False, cancel_futures=True)
        self._sandbox.close()

    async def render(self, chat: pb.Chat, tokenizer: Tokenizer, in_parts: bool) -> str:
        """A vision model's template takes each message `in_parts`, and writes a placeholder for each image."""
        if not chat.messages:
            raise InvalidArgumentError("the prompt is empty: its chat has no messages")
        if not (template := tokenizer.template):
            raise InvalidArgumentError("this model has no chat template; send text or tokens")
        self.check_size(size := sum(len(m.role) + sum(1 + len(part.text) for part in m.parts) for m in chat.messages))
        messages = [{"role": message.role, "content": _content(message, in_parts)} for message in chat.messages]
        if not all(message["role"] for message in messages):
            raise InvalidArgumentError('each message needs a role, such as "user"')
        if tokenizer.template_is_trusted:
            render = partial(render_chat, template, messages, tokenizer.special_tokens, self._max_size)
            try:
                return await self.off_loop(size, render)
            except Exception as error:  # A template can raise anything.
                raise InvalidArgumentError(f"the chat template refused the messages: {first_line(error)}") from error

        job = {"template": template, "messages": messages, "variables": tokenizer.special_tokens}
        # One call at a time for each template, so that a slow one holds up only its own requests.
        turn = self._template_turns.setdefault(template, asyncio.Lock())
        await turn.acquire()
        call = partial(self._sandbox.call, "render_chat", max_length=2 * size + TEMPLATE_ALLOWANCE, **job)
        running = asyncio.wrap_future(self._template_threads.submit(call))
        running.add_done_callback(lambda _: turn.release())
        try:
            text: str = await asyncio.shield(running)
        except SandboxError as error:
            raise InvalidArgumentError(f"the adapter's chat template failed: {error}") from error
        return text


def _content(message: pb.Message, in_parts: bool) -> Any:
    if not in_parts:
        return "".join(part.text for part in message.parts)
    return [{"type": "image"} if p.HasField("image") else {"type": "text", "text": p.text} for p in message.parts]


def check_ids(where: str, ids: Sequence[int], vocab_size: int) -> None:
    if ids and (largest := max(ids)) >= vocab_size:
        raise InvalidArgumentError(f"{where} has the token id {largest}, outside the vocabulary of {vocab_size} tokens")
