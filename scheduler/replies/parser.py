"""Finds the thought and the calls in a reply, as it is written.

It serves every format but harmony, and only looks for tags. transformers' parser reads what stands between a call's
tags. It does not follow the stream itself, because a malformed call would end it and lose the text.
"""

from collections.abc import Callable, Collection

from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.chat.calls.reading import ends_in_a_string, read_calls
from lorakeet.scheduler.replies.flags import flagged_markers, unflagged
from lorakeet.scheduler.replies.form import WHITE_SPACE, ReplyForm, Start
from lorakeet.scheduler.replies.parts import Parts, Trimmer, call_message
from lorakeet.scheduler.replies.tags import length_before


class ReplyParser:
    """Each state is a method that takes what it can of the unread text, and may hand over to another."""

    def __init__(self, form: ReplyForm, has_constraint: bool = False, hidden_ids: Collection[int] = ()) -> None:
        """`hidden_ids` are left out where they stand astray, but for in a call that comes back as text."""
        self.call_count = 0
        self._form = form
        self._has_constraint = has_constraint
        self._has_grammar = has_constraint or bool(form.toolset.enforced)

        looks = flagged_markers(form)
        self.flagged_tokens = {form.marker_ids[marker]: look for marker, look in looks.items() if look != marker}
        self._hidden = [look for token, look in self.flagged_tokens.items() if token in hidden_ids]
        thinking = form.thinking
        self._thought_start = looks[thinking.opener] + thinking.opener_tail if thinking else ""
        self._thought_end = looks[thinking.closer] if thinking else ""
        self._call_opener = looks[form.calls.opener] if form.calls else ""
        self._call_closer = looks.get(form.calls.closer, "") if form.calls else ""

        self._parts = Parts()
        self._reasoning = Trimmer(trims_start=form.start is not Start.MID_THOUGHT)
        self._text = Trimmer(trims_start=False)
        self._unread = ""
        self._searched = 0  # how much of an open call has no end in it
        self._state: Callable[[], None] = self._in_thought
        if form.start is Start.MAY_THINK:
            self._state = self._before_thought
        elif form.start is Start.ANSWERING:
            self._state = self._in_answer

    @property
    def is_thinking(self) -> bool:
        return self._state in (self._in_thought, self._in_thought_or_call)

    @property
    def is_complete(self) -> bool:
        """The reply has made the one call that it may."""
        return self.call_count > 0 and not self._form.toolset.may_call_several

    def push(self, text: str) -> None:
        self._unread += text
        previous_state = None
        while self._state != previous_state and not self.is_complete:
            previous_state = self._state
            self._state()

    def finish(self, is_cut_short: bool) -> None:
        if self._state in (self._before_thought, self._in_thought_or_call):
            self._state = self._in_answer
            self.push("")
        if self.is_complete:
            return

        rest = self._take(len(self._unread))
        if self._state == self._in_thought:
            self._add_reasoning(rest)
        elif self._state == self._in_call:
            may_be_whole = not (is_cut_short and self._call_closer)
            self._add_call(rest, may_be_whole)
        else:
            self._add_text(rest)
        if not self.call_count:
            self._parts.text += self._text.held

    def take_parts(self) -> Parts:
        """Returns what has become certain since the last time."""
        parts = self._parts
        self._parts = Parts()
        return parts

    def _before_thought(self) -> None:
        beginning = self._unread.lstrip(WHITE_SPACE)
        if beginning.startswith(self._thought_start):
            self._unread = beginning.removeprefix(self._thought_start)
            self._state = self._in_thought
        elif not self._thought_start.startswith(beginning):
            self._state = self._in_answer

    def _in_thought(self) -> None:
        self._add_reasoning(self._take_until(self._thought_end, self._call_opener))
        if self._unread.startswith(self._thought_end):
            self._take(len(self._thought_end))
            self._state = self._after_thought
        elif self._is_at_call():
            self._state = self._in_answer if self._has_grammar else self._in_thought_or_call

    def _in_thought_or_call(self) -> None:
        """Some models call without ending their thought. If an end comes after all, the call was only a draft."""
        end = self._unread.find(self._thought_end)
        if end >= 0:
            self._add_reasoning(self._take(end))
            self._state = self._in_thought

    def _after_thought(self) -> None:
        # A constraint may ask for a text that starts with a space.
        self._unread = self._unread.lstrip("\n" if self._has_constraint else WHITE_SPACE)
        if self._unread:
            self._state = self._in_answer

    def _in_answer(self) -> None:
        calls = self._form.calls
        if calls is None:
            self._state = self._in_last_text
        elif self._has_constraint or calls.is_unmarked:
            self._choose_text_or_calls(calls.is_unmarked)
        else:
            self._add_text(self._take_until(self._call_opener))
            if self._is_at_call():
                self._open_call()

    def _choose_text_or_calls(self, is_unmarked: bool) -> None:
        self._add_text(self._take(len(self._unread) - len(self._unread.lstrip(WHITE_SPACE))))
        if self._is_at_call() or (is_unmarked and self._unread.startswith("{")):
            self._open_call()
        elif not self._call_opener.startswith(self._unread):
            self._state = self._in_last_text

    def _in_last_text(self) -> None:
        """No call can follow, so nothing is held back."""
        text = self._shown(self._take(len(self._unread)))
        self._parts.text += self._text.held + text
        self._text.held = ""

    def _open_call(self) -> None:
        self._searched = len(self._call_opener) if self._is_at_call() else 0
        self._state = self._in_call

    def _in_call(self) -> None:
        assert self._form.calls
        ending = self._call_closer or self._call_opener
        while (end := self._unread.find(ending, self._searched)) >= 0:
            self._searched = end + len(ending)
            if not ends_in_a_string(self._between_tags(self._unread[:end]), self._form.calls.syntax):
                self._add_call(self._take(end + len(self._call_closer)), may_be_whole=True)
                self._state = self._in_answer
                return

    def _add_call(self, written: str, may_be_whole: bool) -> None:
        calls = self._read_calls(written) if may_be_whole else []
        if not calls:
            self._parts.text += self._text.push(unflagged(written))
            return
        if not self._form.toolset.may_call_several:
            del calls[1:]
        self._parts.calls += calls
        self.call_count += len(calls)
        self._text.trims_start = True

    def _read_calls(self, written: str) -> list[pb.ToolCall]:
        call_format = self._form.calls
        assert call_format
        calls = read_calls(self._between_tags(written), call_format.syntax, self._form.toolset.parameters)
        try:
            return [call_message(call, call_format) for call in calls]
        except (ValueError, RecursionError):
            return []

    def _between_tags(self, written: str) -> str:
        return unflagged(written.removeprefix(self._call_opener).removesuffix(self._call_closer))

    def _add_reasoning(self, text: str) -> None:
        self._parts.reasoning += self._reasoning.push(self._shown(text))

    def _add_text(self, text: str) -> None:
        self._parts.text += self._text.push(self._shown(text))

    def _shown(self, text: str) -> str:
        for look in self._hidden:
            text = text.replace(look, "")
        return unflagged(text)

    def _is_at_call(self) -> bool:
        return bool(self._call_opener) and self._unread.startswith(self._call_opener)

    def _take(self, length: int) -> str:
        taken = self._unread[:length]
        self._unread = self._unread[length:]
        return taken

    def _take_until(self, *tags: str) -> str:
        return self._take(length_before(self._unread, filter(None, tags)))
