"""Finds stop strings in a text that arrives piece by piece.

Every answer counts characters back from the end of the text so far.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple


class Verdict(NamedTuple):
    stopped: bool
    withheld: int  # characters: those that a stop string cuts off, or else an ending that could grow into one


ALL_CLEAR = Verdict(stopped=False, withheld=0)


class StopFinder:
    def __init__(self, stops: Iterable[str], kept: Collection[str] = ()) -> None:
        """The text ends after a stop string that is among the `kept`, and before any other."""
        self.tail = ""  # the longest ending that could grow into a stop string
        self._stops = sorted(stops)
        self._kept = kept

    def push(self, new_text: str, candidates: Iterable[str]) -> Verdict:
        """Takes more text. Only the `candidates` among the stop strings may end it here."""
        text = self.tail + new_text
        stop = self._find_stop(text, candidates)
        if stop is not None:
            start, end = stop
            cut = end if text[start:end] in self._kept else start
            return Verdict(stopped=True, withheld=len(text) - cut)
        self.tail = text[self._safe_length(text) :]
        return Verdict(stopped=False, withheld=len(self.tail))

    def _find_stop(self, text: str, candidates: Iterable[str]) -> tuple[int, int] | None:
        """Returns where the first stop string starts and ends in `text`, which is the tail and then the new text."""
        spans = []
        for stop in candidates:
            # Only a match that ends in the new text counts: an earlier one came before a stop was allowed.
            earliest_start = max(0, len(self.tail) - len(stop) + 1)
            start = text.find(stop, earliest_start)
            if start >= 0:
                spans.append((start, start + len(stop)))
        return min(spans, default=None)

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


class Stops:
    """Watches a reply as it is shown, and also as it would be with its hidden tokens spelt out.

    In the second view, a stop string counts only if it holds a hidden token's whole spelling. So "<|im_start|>"
    stops at that token, and "start" does not. A verdict counts only the characters that are shown.
    """

    def __init__(self, stops: Sequence[str], kept: Collection[str] = ()) -> None:
        self._stops = stops
        self._first_characters = frozenset(stop[0] for stop in stops)
        self._shown = StopFinder(stops, kept)
        self._spelt = StopFinder(stops, kept)
        self._is_shown: list[bool] = []  # for each character of the spelt view's tail
        self._hidden_spellings: set[str] = set()  # that the reply has had
        self._stops_with_hidden: set[str] = set()  # those that hold one of these

    def push(self, text: str, is_shown: bool, may_stop: bool) -> Verdict:
        """Takes a token's text, or a hidden token's spelling."""
        is_in_a_match = self._shown.tail or self._spelt.tail
        if is_shown and not is_in_a_match and self._first_characters.isdisjoint(text):  # as for most tokens
            return ALL_CLEAR
        if not is_shown and text not in self._hidden_spellings:
            self._hidden_spellings.add(text)
            self._stops_with_hidden.update(stop for stop in self._stops if text in stop)

        shown = self._shown.push(text if is_shown else "", self._stops if may_stop else ())
        spelt = self._push_spelt(text, is_shown, self._stops_with_hidden if may_stop else ())
        stopping = [verdict for verdict in (shown, spelt) if verdict.stopped]
        return max(stopping or (shown, spelt), key=lambda verdict: verdict.withheld)

    def _push_spelt(self, text: str, is_shown: bool, candidates: Iterable[str]) -> Verdict:
        verdict = self._spelt.push(text, candidates)
        self._is_shown += [is_shown] * len(text)
        del self._is_shown[: len(self._is_shown) - verdict.withheld]
        return Verdict(verdict.stopped, withheld=self._is_shown.count(True))
