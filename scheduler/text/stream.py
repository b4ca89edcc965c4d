"""Turns sampled tokens into text that is safe to send: whole characters, and never part of a stop string."""

import codecs
from bisect import bisect_left
from collections.abc import Iterable

from lorakeet.scheduler.text.vocabulary import Vocabulary


class TextStream:
    """The text of one reply, piece by piece.

    `starts_text` is for a chat's reply, which drops the space that SentencePiece puts before a first word.
    A continuation keeps that space.
    """

    def __init__(self, vocabulary: Vocabulary, stops: Iterable[str], keep_special: bool, starts_text: bool) -> None:
        self.stopped = False  # by a stop string
        self._vocabulary = vocabulary
        self._hidden_ids = frozenset() if keep_special else vocabulary.special_ids
        self._stops = sorted(stops)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._drops_next_space = starts_text and vocabulary.drops_first_space
        self._held = ""  # text that is not sent yet, because it may turn out to begin a stop string

    def push(self, token: int, may_stop: bool = True) -> str:
        """Takes the next token, and returns the text that can now be sent."""
        if token in self._hidden_ids:
            return ""
        new_text = self._decode(token)
        if not self._stops:
            return new_text

        text = self._held + new_text
        if may_stop:
            stop_start = self._find_stop(text)
            if stop_start is not None:
                self.stopped = True
                return text[:stop_start]
        safe_length = self._safe_length(text)
        self._held = text[safe_length:]
        return text[:safe_length]

    def finish(self) -> str:
        """Returns the text that was still held back when the reply ended."""
        if self.stopped:
            return ""
        return self._held + self._utf8.decode(b"", final=True)

    def _decode(self, token: int) -> str:
        """Returns the characters that the token completes."""
        text = self._utf8.decode(self._vocabulary.token_bytes(token))
        if self._drops_next_space and text:
            self._drops_next_space = False
            return text.removeprefix(" ")
        return text

    def _find_stop(self, text: str) -> int | None:
        """Returns where the first stop string starts in `text`, which is the held text followed by the new."""
        starts = []
        for stop in self._stops:
            # Only a match that ends in the new text counts: an earlier one came before a stop was allowed.
            earliest_start = max(0, len(self._held) - len(stop) + 1)
            start = text.find(stop, earliest_start)
            if start >= 0:
                starts.append(start)
        return min(starts, default=None)

    def _safe_length(self, text: str) -> int:
        """Returns how much of `text` comes before the longest ending that could grow into a stop string."""
        for start in range(len(text)):
            if self._begins_a_stop(text[start:]):
                return start
        return len(text)

    def _begins_a_stop(self, text: str) -> bool:
        # The stops are sorted, so if any begins with the text, the first that is not less than the text does.
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
