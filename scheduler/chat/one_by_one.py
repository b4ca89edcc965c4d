"""Rewrites a chat for harmony's template, which shows only a message's first call, and names a result after that."""

from collections.abc import Sequence
from dataclasses import replace

from lorakeet.scheduler.chat.messages import Message


def one_call_at_a_time(messages: Sequence[Message]) -> list[Message]:
    """Gives each call a message of its own, and puts its result right after it."""
    rewritten: list[Message] = []
    unanswered: list[Message] = []  # the latest calls, which are not written yet
    for message in messages:
        if message.role == "tool" and unanswered:
            ids = [waiting.calls[0].id for waiting in unanswered]
            call = unanswered.pop(ids.index(message.call_id) if message.call_id in ids else 0)
            rewritten += [call, message]
            continue
        rewritten += unanswered
        unanswered = [replace(message, calls=[call], parts=[], reasoning="") for call in message.calls]
        if unanswered:
            unanswered[0] = _with_one_preamble(replace(message, calls=message.calls[:1]))
        else:
            rewritten.append(message)
    return rewritten + unanswered


def _with_one_preamble(message: Message) -> Message:
    """The template writes a thought or a text before a call in the same way, and refuses to have both."""
    if message.reasoning and message.text:
        return replace(message, reasoning=f"{message.reasoning}\n{message.text}", parts=[])
    return message
