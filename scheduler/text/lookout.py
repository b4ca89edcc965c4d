"""A cheap look at tokens that have not been decoded yet."""

from collections.abc import Collection, Sequence

from lorakeet.scheduler.text.vocabulary import Vocabulary


class Lookout:
    """Watches a reply's bytes for some strings. It is only a hint: it knows nothing of hidden tokens or of markup."""

    def __init__(self, vocabulary: Vocabulary, strings: Collection[str]) -> None:
        self._vocabulary = vocabulary
        self._spellings = [string.encode() for string in strings]
        self._last_bytes = frozenset(spelling[-1] for spelling in self._spellings)
        self._longest = max(len(spelling) for spelling in self._spellings)

    def __contains__(self, token: object) -> bool:
        """Tells whether one of the strings could end in a token, whatever came before it."""
        return isinstance(token, int) and not self._last_bytes.isdisjoint(self._vocabulary.token_bytes(token))

    def sees_one(self, tokens: Sequence[int], new: int) -> bool:
        """Tells whether one of the strings ends in the last `new` of a sequence's tokens."""
        new_bytes = self._vocabulary.join(tokens[len(tokens) - new :])
        if self._last_bytes.isdisjoint(new_bytes):
            return False
        text = self._vocabulary.join(tokens[-new - self._longest :])  # Real tokens have at least a byte.
        return any(spelling in text[1 - len(spelling) - len(new_bytes) :] for spelling in self._spellings)
