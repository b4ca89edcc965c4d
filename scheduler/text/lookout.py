"""A cheap look at tokens that have not been decoded yet."""

from collections.abc import Collection, Iterable

from lorakeet.scheduler.text.vocabulary import Vocabulary


class Lookout:
    """Watches a reply's bytes for some strings. It is only a hint: it knows nothing of hidden tokens or of markup."""

    def __init__(self, vocabulary: Vocabulary, strings: Collection[str]) -> None:
        self._vocabulary = vocabulary
        self._spellings = [string.encode() for string in strings]
        self._last_bytes = frozenset(spelling[-1] for spelling in self._spellings)
        self._longest = max(len(spelling) for spelling in self._spellings)
        self._tail = b""

    def sees_one(self, tokens: Iterable[int]) -> bool:
        """Takes the reply's next tokens, and tells whether one of the strings ends in them."""
        new_bytes = b"".join(map(self._vocabulary.token_bytes, tokens))
        text = self._tail + new_bytes
        self._tail = text[-self._longest :]
        if self._last_bytes.isdisjoint(new_bytes):
            return False
        return any(spelling in text[1 - len(spelling) - len(new_bytes) :] for spelling in self._spellings)
