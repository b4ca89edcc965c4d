"""Sampled tokens to text that is safe to send: whole characters, and never part of a stop string."""

import codecs
from bisect import bisect_left
from collections.abc import Iterable

from lorakeet.scheduler.text.vocabulary import Vocabulary


class TextStream:
    def __init__(self, vocabulary: Vocabulary, stops: Iterable[str], keep_special: bool, starts_text: bool) -> None:
        """`starts_text` is for a chat's reply. A continuation keeps the space before its first word."""
        self.stopped = False
        self._vocabulary = vocabulary
        self._hidden = frozenset() if keep_special else vocabulary.special_ids
        self._stops = sorted(stops)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._drop_space = starts_text and vocabulary.drops_first_space
        self._held = ""

    def push(self, token: int, may_stop: bool = True) -> str:
        if token in self._hidden:
            return ""
        new = self._decoder.decode(self._vocabulary.token_bytes(token))
        if self._drop_space and new:
            new, self._drop_space = new.removeprefix(" "), False
        if not self._stops:
            return new
        text = self._held + new
        # Only matches that end in the new text count: earlier ones came before a stop was allowed.
        found = (text.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stops)
        if may_stop and (first := min((at for at in found if at >= 0), default=None)) is not None:
            self.stopped = True
            return text[:first]
        safe = next((at for at in range(len(text)) if self._begins_a_stop(text[at:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        return "" if self.stopped else self._held + self._decoder.decode(b"", final=True)

    def _begins_a_stop(self, text: str) -> bool:
        at = bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)
