"""Follows a reply in harmony's channels, as ReplyParser follows one in tags."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress

from lorakeet.scheduler.chat import harmony
from lorakeet.scheduler.chat.calls.formats import Syntax
from lorakeet.scheduler.chat.calls.reading import ends_in_a_string, read_calls
from lorakeet.scheduler.replies.flags import flagged_markers, unflagged
from lorakeet.scheduler.replies.form import WHITE_SPACE, ReplyForm, Start
from lorakeet.scheduler.replies.parts import Parts, call_message
from lorakeet.scheduler.replies.tags import length_before

LONGEST_HEADER = 256  # characters. Anything longer is text.
CHANNEL_NAME = re.compile(rf"{re.escape(harmony.CHANNEL)}\s*(\w+)")
RECIPIENT_NAME = re.compile(rf"{harmony.RECIPIENT}([^\s<]+)")  # It may come before the channel or after it.


class HarmonyParser:
    """The analysis channel is reasoning, a message to a tool is a call, and any other is text."""

    def __init__(self, form: ReplyForm, hidden_ids: Collection[int] = ()) -> None:
        self.call_count = 0
        self._form = form
        looks = flagged_markers(form)
        self.flagged_tokens = {form.marker_ids[marker]: look for marker, look in looks.items() if look != marker}
        self._hidden = [look for token, look in self.flagged_tokens.items() if token in hidden_ids]
        self._header_starts = (looks[harmony.START], looks[harmony.CHANNEL], looks[harmony.MESSAGE], harmony.RECIPIENT)
        self._header_end = looks[harmony.MESSAGE]
        self._ends = (looks[harmony.END], looks[harmony.CALL], looks[harmony.RETURN])

        self._parts = Parts()
        self._unread = ""
        self._header = ""  # of the open message
        self._searched = 0  # how much of an open call has no end in it
        self._has_written: set[bool] = set()  # True for reasoning, and False for text
        self._is_new_message = False
        self._state: Callable[[], None] = self._in_text if form.start is Start.ANSWERING else self._in_header

    @property
    def is_thinking(self) -> bool:
        return self._state == self._in_thought

    @property
    def is_complete(self) -> bool:
        """After a call, the model waits for its result."""
        return self.call_count > 0

    def push(self, text: str) -> None:
        self._unread += text
        previous_state = None
        while self._state != previous_state and not self.is_complete:
            previous_state = self._state
            self._state()

    def finish(self, is_cut_short: bool) -> None:
        if self.is_complete:
            return
        rest = self._take(len(self._unread))
        if self._state == self._in_call:
            self._add_call(rest, may_be_whole=not is_cut_short)
        elif self._state != self._in_header or harmony.RECIPIENT in rest or not rest.startswith(self._header_starts):
            self._add(rest)

    def take_parts(self) -> Parts:
        parts = self._parts
        self._parts = Parts()
        return parts

    def _in_header(self) -> None:
        self._is_new_message = True
        beginning = self._unread.lstrip(WHITE_SPACE)
        may_be_header = any(beginning.startswith(start) or start.startswith(beginning) for start in self._header_starts)
        end = self._unread.find(self._header_end, 0, LONGEST_HEADER)
        if not may_be_header or (end < 0 and len(self._unread) >= LONGEST_HEADER):
            self._state = self._in_text
        elif end >= 0:
            self._header = unflagged(self._take(end + len(self._header_end)))
            self._open_message()

    def _open_message(self) -> None:
        channel = CHANNEL_NAME.search(self._header)
        if RECIPIENT_NAME.search(self._header):
            self._searched = 0
            self._state = self._in_call
        elif channel and channel[1] == harmony.ANALYSIS and self._form.thinking:
            self._state = self._in_thought
        else:
            self._state = self._in_text

    def _in_thought(self) -> None:
        self._in_text()

    def _in_text(self) -> None:
        self._add(self._take(length_before(self._unread, self._ends)))
        self._close_message()

    def _in_call(self) -> None:
        while True:
            end = self._searched + length_before(self._unread[self._searched :], self._ends)
            self._searched = end
            if not self._unread.startswith(self._ends, end):
                return
            if not ends_in_a_string(self._unread[:end], Syntax.HARMONY):
                break
            self._searched += 1
        self._add_call(self._take(end), may_be_whole=True)
        self._close_message()

    def _close_message(self) -> None:
        for end in self._ends:
            if self._unread.startswith(end):
                self._take(len(end))
                self._state = self._in_header
                return

    def _add_call(self, arguments: str, may_be_whole: bool) -> None:
        """What is no whole call of a listed tool comes back as text."""
        recipient = RECIPIENT_NAME.search(self._header)
        call_format = self._form.calls
        if recipient and call_format and may_be_whole:
            written = f"{recipient[1].removeprefix(harmony.FUNCTIONS)}{harmony.MESSAGE}{unflagged(arguments)}"
            calls = read_calls(written, Syntax.HARMONY, self._form.toolset.parameters)
            with suppress(ValueError, RecursionError):
                self._parts.calls += [call_message(call, call_format) for call in calls]
                self.call_count = len(calls)
        if not self.call_count:
            self._add(self._header + unflagged(arguments))

    def _add(self, text: str) -> None:
        for look in self._hidden:
            text = text.replace(look, "")
        if not text:
            return
        if self._is_new_message and self.is_thinking in self._has_written:
            text = f"\n{text}"
        self._is_new_message = False
        self._has_written.add(self.is_thinking)
        if self.is_thinking:
            self._parts.reasoning += unflagged(text)
        else:
            self._parts.text += unflagged(text)

    def _take(self, length: int) -> str:
        taken = self._unread[:length]
        self._unread = self._unread[length:]
        return taken
