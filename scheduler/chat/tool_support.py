"""Finds out what a chat template does with tools, by giving it one call, and fits a chat to that."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from lorakeet.common.errors import InvalidArgumentError
from lorakeet.scheduler.chat.calls.formats import CALL_FORMATS, Call, CallFormat, Syntax
from lorakeet.scheduler.chat.calls.ids import shortened
from lorakeet.scheduler.chat.calls.reading import prepare_readers
from lorakeet.scheduler.chat.calls.writing import write_calls
from lorakeet.scheduler.chat.messages import Conversation, Message
from lorakeet.scheduler.chat.one_by_one import one_call_at_a_time

Render = Callable[[Conversation], Awaitable[str]]

# A template may escape a text or change its case, but it leaves digits alone.
NAME_DIGITS = "70311"
ARGUMENT = "70312"
RESULT = "70313"
TRIAL_NAME = f"trial_{NAME_DIGITS}"
TRIAL_ID = "call_0123456789abcdef"
TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": TRIAL_NAME,
        "description": "A trial.",
        "parameters": {
            "type": "object",
            "properties": {"x": {"type": "string", "description": "A text."}},
            "required": ["x"],
        },
    },
}

# What gives each format away in the trial's text, once that has no white space. The first to match counts.
# A template that writes no calls still tells the model how to, or lists the tools in a way of its own.
SIGNS = {
    "harmony": rf"to=functions\.{TRIAL_NAME}",
    "qwen3.5": r"<tool_call><function=",
    "hermes": r"<tool_call>\{[\"']",
    "gemma4": r"<\|tool_call>call:",
    "mistral-array": r"\[TOOL_CALLS\]\[",
    "mistral": r"\[TOOL_CALLS\]",
    "granite": r"<\|tool_call\|>",
    "lfm2": r"<\|tool_call_start\|>|<\|tool_list_start\|>|Listoftools:\[",
    "llama3": rf'"name":"{TRIAL_NAME}","parameters":\{{"x"',
}


@dataclass(frozen=True)
class ToolSupport:
    call_format: CallFormat | None
    shows_tools: bool
    shows_calls: bool
    shows_results: bool
    needs_short_ids: bool

    def fit(self, conversation: Conversation) -> Conversation:
        """Returns a chat of which the template drops nothing."""
        if conversation.tools and not self.shows_tools:
            raise InvalidArgumentError(
                "the chat has tools, but the chat template does not show them to the model; "
                "use a model or an adapter whose template does"
            )
        messages = conversation.messages
        if self.call_format and self.call_format.syntax is Syntax.HARMONY:
            messages = one_call_at_a_time(messages)
        return replace(conversation, messages=[self._fit_message(message) for message in messages])

    def _fit_message(self, message: Message) -> Message:
        if message.role == "tool" and not self.shows_results:
            raise InvalidArgumentError("the chat has a tool's result, but the chat template does not show results")
        if message.calls and not self.shows_calls:
            return self._with_calls_in_text(message)
        if not self.needs_short_ids:
            return message
        calls = [call._replace(id=shortened(call.id)) for call in message.calls]
        return replace(message, calls=calls, call_id=message.call_id and shortened(message.call_id))

    def _with_calls_in_text(self, message: Message) -> Message:
        if self.call_format is None:
            raise InvalidArgumentError("a message has tool calls, but the chat template does not show them")
        parts = [part for part in message.parts if part]
        return replace(message, parts=[*parts, write_calls(message.calls, self.call_format)], calls=[])


async def try_tools(render: Render) -> ToolSupport:
    await asyncio.to_thread(prepare_readers)
    question = Message("user", ["Try it."])
    offer = await render(Conversation([question], size=0, tools=[TRIAL_TOOL]))

    async def render_loop(call_id: str) -> str:
        call = Message("assistant", [], calls=[Call(TRIAL_NAME, {"x": ARGUMENT}, call_id)])
        result = Message("tool", [RESULT], name=TRIAL_NAME, call_id=call_id)
        try:
            return await render(Conversation([question, call, result], size=0, tools=[TRIAL_TOOL]))
        except InvalidArgumentError:
            return ""

    with_long_id = await render_loop(TRIAL_ID)
    loop = with_long_id or await render_loop(shortened(TRIAL_ID))
    return ToolSupport(
        call_format=_recognise(offer + loop),
        shows_tools=NAME_DIGITS in offer,
        shows_calls=ARGUMENT in loop,
        shows_results=RESULT in loop,
        needs_short_ids=not with_long_id,
    )


def _recognise(trial_text: str) -> CallFormat | None:
    dense_text = "".join(trial_text.split())
    for name, sign in SIGNS.items():
        if re.search(sign, dense_text):
            return CALL_FORMATS[name]
    return None
