"""Turns sampled tokens into text that is safe to send: whole characters, and never part of a stop string."""

import codecs
from collections.abc import Collection, Iterable, Mapping

from lorakeet.scheduler.text.stops import Stops
from lorakeet.scheduler.text.vocabulary import Vocabulary


class TextStream:
    """The text of one reply, piece by piece.

    `starts_text` is for a chat's reply, which drops the space that SentencePiece puts before a first word.
    A continuation keeps that space. `end_ids` are hidden as special tokens are, marked or not.
    `markers` are always shown, in the spellings that it gives, which are as long as their own.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Iterable[str],
        keep_special: bool,
        starts_text: bool,
        end_ids: frozenset[int] = frozenset(),
        markers: Mapping[int, str] | None = None,
        kept_stops: Collection[str] = (),
    ) -> None:
        self.stopped = False  # by a stop string
        self.span = range(0)  # the characters that the last token writes all or part of, before a stop string cuts them
        self._vocabulary = vocabulary
        self._hidden_ids = frozenset() if keep_special else vocabulary.special_ids
        self._hidden_end_ids = frozenset() if keep_special else end_ids
        self._markers = markers or {}
        stop_list = list(stops)
        self._stops = Stops(stop_list, kept_stops) if stop_list else None
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._drops_next_space = starts_text and vocabulary.drops_first_space
        self._length = 0  # whole characters decoded
        self._held = ""  # text that is not sent yet, because it may turn out to begin a stop string

    def push(self, token: int, may_stop: bool = True) -> str:
        """Takes the next token, and returns the text that can now be sent."""
        spelling = self._vocabulary.token_bytes(token)
        marker = self._markers.get(token)
        is_shown = bool(marker or token not in self._hidden_ids) and token not in self._hidden_end_ids
        decoded = self._decode(spelling if is_shown else b"")
        new_text = decoded
        if marker and is_shown:
            new_text = decoded[: -len(marker)] + marker
        if self._stops is None:
            return new_text

        watched_text = decoded if is_shown else spelling.decode(errors="replace")
        verdict = self._stops.push(watched_text, is_shown, may_stop)
        self.stopped = verdict.stopped
        text = self._held + new_text
        safe_length = len(text) - verdict.withheld
        self._held = text[safe_length:]
        return text[:safe_length]

    def finish(self) -> str:
        """Returns the text that was still held back when the reply ended."""
        if self.stopped:
            return ""
        return self._held + self._utf8.decode(b"", final=True)

    def _decode(self, data: bytes) -> str:
        """Returns the characters that a token's bytes complete, and sets the token's span."""
        # The first byte either begins a character or goes on with the last one.
        start = self._characters_begun(more=data[:1])
        if data:
            start -= 1

        text = self._utf8.decode(data)
        if self._drops_next_space and text:
            self._drops_next_space = False
            text = text.removeprefix(" ")
        self._length += len(text)
        self.span = range(start, self._characters_begun())
        return text

    def _characters_begun(self, more: bytes = b"") -> int:
        unfinished, _ = self._utf8.getstate()
        return self._length + len((unfinished + more).decode(errors="replace"))
