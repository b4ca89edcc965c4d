"""Finds where a prompt's tokens start in the text that a completion echoes."""

import codecs
from collections.abc import Sequence

# A tokenizer may drop or rewrite characters. A token is looked for across at most this many of them.
MAX_GAP = 256


def prompt_offsets(text: str, tokens: Sequence[bytes]) -> list[int]:
    """Returns where each token starts, in characters. One that is not in the text, such as BOS, has no width."""
    spans = _find_spans(text, _pieces(tokens))
    offsets = []
    previous_end = 0
    for span in spans:
        if span is None:
            offsets.append(previous_end)
        else:
            offsets.append(span.start)
            previous_end = span.stop
    return offsets


def _pieces(tokens: Sequence[bytes]) -> list[str]:
    """Returns the characters that each token completes."""
    utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
    pieces: list[str] = []
    for token in tokens:
        if pieces and token and not _continues_a_character(token[0]):
            pieces[-1] += utf8.decode(b"", final=True)  # A character that is left unfinished is U+FFFD.
        pieces.append(utf8.decode(token))
    if pieces:
        pieces[-1] += utf8.decode(b"", final=True)
    return pieces


def _continues_a_character(byte: int) -> bool:
    """In UTF-8, a character's later bytes all start with the bits 10."""
    return byte >> 6 == 0b10


def _find_spans(text: str, pieces: Sequence[str]) -> list[range | None]:
    """Matches from the end, because what a tokenizer adds comes before the text's own: BOS, or a first space."""
    spans = []
    end = len(text)
    for piece in reversed(pieces):
        span = _find_before(text, end, piece)
        if span is not None:
            end = span.start
        spans.append(span)
    return spans[::-1]


def _find_before(text: str, end: int, piece: str) -> range | None:
    for spelling in (piece, piece.removeprefix(" ")):
        if spelling and text.endswith(spelling, 0, end):
            return range(end - len(spelling), end)
    if not piece.strip():
        return None
    start = text.rfind(piece, max(0, end - len(piece) - MAX_GAP), end)
    if start < 0:
        return None
    return range(start, start + len(piece))
