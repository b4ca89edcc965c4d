"""Encodes a chat's text so that only chosen spellings become control tokens. All of it blocks."""

import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import tokenizers

from lorakeet.scheduler.inputs.chats.control_tokens import ControlTokens
from lorakeet.scheduler.inputs.chats.masks import Mask
from lorakeet.scheduler.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class ChatText:
    """A rendered chat in which every spelling is meant as its control token. The others are behind the mask."""

    text: str
    control_tokens: ControlTokens
    mask: Mask | None = None

    def encode(self, vocabulary: Vocabulary) -> list[int]:
        runs, spellings = self.control_tokens.spellings.split(self.text)
        if self.mask:
            runs = [self.mask.restore(run) for run in runs]
        else:
            ids = vocabulary.encode(self.text, special=False)
            if not self._has_unspelt_tokens(ids, spellings, vocabulary):
                return ids
        return _LiteralEncoder(vocabulary, self.control_tokens, spellings).encode(runs, spellings)

    def _has_unspelt_tokens(self, ids: list[int], spellings: list[str], vocabulary: Vocabulary) -> bool:
        """A tokenizer's normalizer can make a spelling out of other text, such as the same in full-width letters."""
        encoded: Counter[int | None] = Counter(id_ for id_ in ids if id_ in self.control_tokens.ids)
        spelt = Counter(map(vocabulary.token_id, spellings))
        return not encoded <= spelt


class _LiteralEncoder:
    """A second tokenizer on the same model, which knows the control tokens only by secret aliases.

    It encodes the whole chat in one go, so each run gets the leading space and the stripping that its place calls for.
    """

    def __init__(self, vocabulary: Vocabulary, control_tokens: ControlTokens, spellings: Sequence[str]) -> None:
        self._vocabulary = vocabulary
        self._control_ids = control_tokens.ids
        self._aliases: dict[str, str] = {}  # by spelling
        self._ids: dict[int, int] = {}  # the vocabulary's id for each of this tokenizer's added tokens

        original = vocabulary.backend
        self._backend = tokenizers.Tokenizer(original.model)  # The model is shared, not copied.
        self._backend.normalizer = original.normalizer
        self._backend.pre_tokenizer = original.pre_tokenizer

        added_tokens = {}  # by their spellings in the vocabulary
        for token in original.get_added_tokens_decoder().values():
            if token.content not in control_tokens.by_spelling:
                added_tokens[token.content] = token
        for spelling in set(spellings):
            added_tokens[spelling] = self._make_alias(control_tokens.by_spelling[spelling])
        self._backend.add_tokens(list(added_tokens.values()))
        for spelling, token in added_tokens.items():
            own_id = self._backend.token_to_id(token.content)
            model_id = vocabulary.token_id(spelling)
            if own_id is not None and model_id is not None:
                self._ids[own_id] = model_id

    def encode(self, runs: Sequence[str], spellings: Sequence[str]) -> list[int]:
        """Returns the ids of the runs of text, with a control token between each two."""
        pieces = [runs[0]]
        for spelling, run in zip(spellings, runs[1:], strict=True):
            pieces += [self._aliases[spelling], run]

        ids = []
        for own_id in Vocabulary(self._backend).encode("".join(pieces), special=False):
            if own_id in self._ids:
                ids.append(self._ids[own_id])
            elif own_id in self._control_ids:
                ids += self._spell_out(own_id)
            else:
                ids.append(own_id)
        return ids

    def _make_alias(self, token: tokenizers.AddedToken) -> tokenizers.AddedToken:
        alias = f"\ufdd0{secrets.token_hex(8)}\ufdd1"  # Noncharacters keep it from overlapping any other token.
        self._aliases[token.content] = alias
        # An alias that the normalizer changes might go unrecognized, and show as text.
        normalizer = self._backend.normalizer
        survives = normalizer is None or normalizer.normalize_str(alias) == alias
        normalized = token.normalized and survives
        return tokenizers.AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=normalized)

    def _spell_out(self, id_: int) -> list[int]:
        """Returns the ids of a control token's characters. A model that has it among its pieces can reach it alone."""
        spelling = self._backend.id_to_token(id_) or ""
        ids = []
        for character in spelling:
            ids += [piece.id for piece in self._backend.model.tokenize(character)]
        return ids
