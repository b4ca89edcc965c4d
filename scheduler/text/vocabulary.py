"""Text to ids, and each id's own bytes."""

import json
import re
from collections.abc import Mapping, Sequence

import tokenizers

from lorakeet.common.errors import InvalidArgumentError, first_line

# Byte-level BPE writes printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}


class Vocabulary:
    def __init__(self, backend: tokenizers.Tokenizer, model_ids: Mapping[int, int] | None = None) -> None:
        """`model_ids` renumbers added tokens whose rows do not directly follow the tokenizer's last id."""
        backend.no_truncation()  # Training often leaves both in the saved file.
        backend.no_padding()
        self.backend = backend
        self._model_ids = model_ids or {}
        added = {self._model_ids.get(id_, id_): token for id_, token in backend.get_added_tokens_decoder().items()}
        self.special_ids = frozenset(id_ for id_, token in added.items() if token.special)
        self._bytes = dict.fromkeys(self._model_ids, b"") | {
            id_: token.content.encode() for id_, token in added.items()
        }
        decoder = json.dumps(json.loads(backend.decoder.__getstate__())) if backend.decoder else ""
        self._byte_level, self._byte_fallback = '"ByteLevel"' in decoder, '"ByteFallback"' in decoder
        # SentencePiece starts a text's first word with a space too, which decoding removes.
        word = next((id_ for id_ in self.encode("the a", special=False) if id_ not in added), 0)
        self._anchor = word
        self.drops_first_space = self.token_bytes(word).startswith(b" ") and not backend.decode([word]).startswith(" ")

    def encode(self, text: str, special: bool) -> list[int]:
        try:
            ids: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=special)[0].ids  # Frees the GIL.
        except Exception as error:  # tokenizers raises nothing narrower.
            raise InvalidArgumentError(f"the tokenizer cannot encode this text: {first_line(error)}") from error
        return [self._model_ids.get(id_, id_) for id_ in ids] if self._model_ids else ids

    def token_id(self, token: str) -> int | None:
        id_: int | None = self.backend.token_to_id(token)
        return None if id_ is None else self._model_ids.get(id_, id_)

    def token_bytes(self, id_: int) -> bytes:
        """Empty for an embedding row that the tokenizer has no token for."""
        if (known := self._bytes.get(id_)) is None:
            known = self._bytes[id_] = self._spell(id_)
        return known

    def decode(self, ids: Sequence[int]) -> str:
        text = b"".join(map(self.token_bytes, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.drops_first_space else text

    def _spell(self, id_: int) -> bytes:
        token: str | None = self.backend.id_to_token(id_)
        if token is None:
            return b""
        if self._byte_level and all(character in BYTE_OF for character in token):
            return bytes(map(BYTE_OF.__getitem__, token))
        if self._byte_fallback and re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", token):
            return bytes.fromhex(token[3:5])
        # After another token, so that it keeps its leading space.
        text: str = self.backend.decode([self._anchor, id_])[len(self.backend.decode([self._anchor])) :]
        return text.encode()
