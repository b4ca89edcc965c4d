"""Turns sampled tokens into text that is safe to send: whole characters, and never part of a stop string."""

import codecs
from collections.abc import Collection, Iterable, Mapping, Sequence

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
        self._vocabulary = vocabulary
        self._hidden_ids = frozenset() if keep_special else vocabulary.special_ids
        self._hidden_end_ids = frozenset() if keep_special else end_ids
        self._markers = markers or {}
        stop_list = list(stops)
        self._stops = Stops(stop_list, kept_stops) if stop_list else None
        self._drops_next_space = starts_text and vocabulary.drops_first_space
        self._length = 0  # whole characters decoded
        self._unfinished = b""  # the bytes after those
        self._span_start = 0
        self._held = ""  # text that is not sent yet, because it may turn out to begin a stop string

    @property
    def span(self) -> range:
        """The characters that the last token writes all or part of, before a stop string cuts them."""
        return range(self._span_start, self._characters_begun())

    def push(self, token: int, may_stop: bool = True) -> str:
        """Takes the next token, and returns the text that can now be sent."""
        spelling = self._vocabulary.token_bytes(token)
        marker = self._markers.get(token)
        is_shown = bool(marker or token not in self._hidden_ids) and token not in self._hidden_end_ids
        data = spelling if is_shown else b""
        self._span_start = self._character_at_start_of(data)
        decoded = self._decode(data)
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

    def push_all(self, tokens: Sequence[int]) -> str:
        """Does as `push` for each token, but sets no span. It is only for a text without stop strings or markers."""
        for hidden_ids in (self._hidden_ids, self._hidden_end_ids):
            if not hidden_ids.isdisjoint(tokens):
                tokens = [token for token in tokens if token not in hidden_ids]
        return self._decode(self._vocabulary.join(tokens))

    def finish(self) -> str:
        """Returns the text that was still held back when the reply ended."""
        if self.stopped:
            return ""
        return self._held + self._unfinished.decode(errors="replace")

    def _decode(self, data: bytes) -> str:
        """Returns the characters that the next bytes complete."""
        data = self._unfinished + data
        text, used = codecs.utf_8_decode(data, "replace")
        self._unfinished = data[used:]
        if self._drops_next_space and text:
            self._drops_next_space = False
            text = text.removeprefix(" ")
        self._length += len(text)
        return text

    def _character_at_start_of(self, data: bytes) -> int:
        if not self._unfinished:
            return self._length
        if not data:
            return self._characters_begun()
        # The first byte either begins a character or goes on with the last one.
        return self._characters_begun(more=data[:1]) - 1

    def _characters_begun(self, more: bytes = b"") -> int:
        return self._length + len((self._unfinished + more).decode(errors="replace"))
