"""Presents a model's vocabulary to llguidance."""

from llguidance import LLTokenizer, TokenizerWrapper

from lorakeet.scheduler.text.vocabulary import Vocabulary

MAX_TOKEN_BYTES = 32  # of the tokens that are tried when text is spelled greedily


def grammar_tokenizer(vocabulary: Vocabulary, vocab_size: int, marker_ids: frozenset[int] = frozenset()) -> LLTokenizer:
    """`marker_ids` count as special tokens, whatever the vocabulary says of them."""
    return LLTokenizer(TokenizerWrapper(_GrammarVocabulary(vocabulary, vocab_size, marker_ids)))


class _GrammarVocabulary:
    """A vocabulary with the attributes that `TokenizerWrapper` reads.

    llguidance needs exactly one end token, and a request may have several or none. So it gets one of its own, just
    past the model's tokens.
    """

    def __init__(self, vocabulary: Vocabulary, vocab_size: int, marker_ids: frozenset[int]) -> None:
        self.bos_token_id = None
        self.eos_token_id = vocab_size
        self.tokens: list[bytes] = []
        self.special_token_ids: list[int] = []
        self._vocabulary = vocabulary
        self._token_of: dict[bytes, int] = {}  # for the ordinary tokens, by their bytes

        special_ids = vocabulary.special_ids | marker_ids
        spellings = [vocabulary.token_bytes(token) for token in range(vocab_size)]
        spellings.append(b"")  # the end token
        for token, spelling in enumerate(spellings):
            self.tokens.append(spelling or f"<{token}>".encode())
            if spelling and token not in special_ids:
                self._token_of[spelling] = token
            else:
                self.special_token_ids.append(token)

    def __call__(self, text: bytes) -> list[int]:
        """Returns tokens for text that a grammar forces. They must spell it exactly, which a tokenizer's may not."""
        tokens = self._vocabulary.encode(text.decode(errors="replace"), special=False)
        if self._spells_exactly(tokens, text):
            return tokens
        return self._spell_greedily(text)

    def _spells_exactly(self, tokens: list[int], text: bytes) -> bool:
        if not all(self._is_ordinary(token) for token in tokens):
            return False
        return b"".join(self.tokens[token] for token in tokens) == text

    def _is_ordinary(self, token: int) -> bool:
        return token < self.eos_token_id and self._token_of.get(self.tokens[token]) == token

    def _spell_greedily(self, text: bytes) -> list[int]:
        """Spells as much of the text as tokens can, taking the longest token each time."""
        tokens = []
        while text:
            spelling = self._longest_token_at_start(text)
            if not spelling:
                break
            tokens.append(self._token_of[spelling])
            text = text.removeprefix(spelling)
        return tokens

    def _longest_token_at_start(self, text: bytes) -> bytes:
        for length in range(MAX_TOKEN_BYTES, 0, -1):
            if text[:length] in self._token_of:
                return text[:length]
        return b""
