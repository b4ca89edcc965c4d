"""Text to ids, and each id's own bytes."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import takewhile
from typing import Any

import tokenizers

from lorakeet.common.errors import InvalidArgumentError, first_line, quoted

# SentencePiece's byte fallback spells a byte as a token such as <0x0A>.
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
SAMPLE_TEXT = "the a"


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the others as the characters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    unprintable = [byte for byte in range(0x100) if byte not in printable]
    alphabet = {chr(byte): byte for byte in printable}
    for index, byte in enumerate(unprintable):
        alphabet[chr(0x100 + index)] = byte
    return alphabet


BYTE_OF_CHARACTER = _byte_level_alphabet()


@contextmanager
def panics_as_errors() -> Iterator[None]:
    """A panic in Rust is not an Exception, so it would pass every handler. Its class cannot be imported."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":
            raise
        raise InvalidArgumentError(f"the tokenizer failed: {first_line(error)}") from None


class Vocabulary:
    """Wraps a tokenizer of the `tokenizers` library, and speaks in the model's ids.

    Those are the backend's, except where `model_ids` maps a backend's id to another. That happens to added tokens
    whose embedding rows do not directly follow the tokenizer's last id.
    """

    @panics_as_errors()
    def __init__(self, backend: tokenizers.Tokenizer, model_ids: Mapping[int, int] | None = None) -> None:
        backend.no_truncation()  # Training often leaves both in the saved file.
        backend.no_padding()
        self.backend = backend
        self._model_ids = model_ids or {}

        added_tokens = {self._model_id(id_): token for id_, token in backend.get_added_tokens_decoder().items()}
        self._added_tokens = added_tokens
        self.added_ids = frozenset(added_tokens)
        self.special_ids = frozenset(id_ for id_, token in added_tokens.items() if token.special)
        self._is_byte_level = _has_step(backend.decoder, "ByteLevel")
        self._has_byte_fallback = _has_step(backend.decoder, "ByteFallback")
        self._word_id = self._find_a_first_word(added_tokens)

        # The bytes of each id that has been asked for. An id that was renumbered away stands for nothing.
        self._bytes = dict.fromkeys(self._model_ids, b"")
        for backend_id, token in backend.get_added_tokens_decoder().items():
            self._bytes[self._model_id(backend_id)] = self._spell_added(backend_id, token)

        # SentencePiece starts a text's first word with a space too, which decoding removes.
        word_has_space = self.token_bytes(self._word_id).startswith(b" ")
        self.drops_first_space = word_has_space and not backend.decode([self._word_id]).startswith(" ")
        self._ids_before_a_start = self._find_ids_before_a_start(added_tokens)

    @panics_as_errors()
    def encode(self, text: str, special: bool) -> list[int]:
        """Returns the text's ids. With `special`, the tokenizer adds its own tokens, such as BOS."""
        try:
            encodings = self.backend.encode_batch_fast([text], add_special_tokens=special)  # A batch frees the GIL.
        except Exception as error:  # tokenizers raises nothing narrower.
            raise InvalidArgumentError(f"the tokenizer cannot encode this text: {first_line(error)}") from error
        ids: list[int] = encodings[0].ids
        if not self._model_ids:
            return ids
        return [self._model_ids.get(id_, id_) for id_ in ids]

    @cached_property
    @panics_as_errors()
    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer adds before every text, such as BOS, and those that it adds after it."""
        encoding = self.backend.encode(SAMPLE_TEXT)
        ids = [self._model_id(id_) for id_ in encoding.ids]
        text_start = sum(takewhile(bool, encoding.special_tokens_mask))
        text_end = text_start + encoding.special_tokens_mask.count(0)
        return ids[:text_start], ids[text_end:]

    @panics_as_errors()
    def token_id(self, token: str) -> int | None:
        backend_id = self.backend.token_to_id(token)
        if backend_id is None:
            return None
        return self._model_id(backend_id)

    def piece(self, id_: int) -> str:
        """Returns the id's entry in the vocabulary, with its marks for spaces and bytes, or "" if it has none."""
        if id_ in self._added_tokens:
            return str(self._added_tokens[id_].content)
        if id_ in self._model_ids:  # It was renumbered away.
            return ""
        return self.backend.id_to_token(id_) or ""

    def token_bytes(self, id_: int) -> bytes:
        """Returns what the id stands for, which is nothing for an embedding row that has no token."""
        spelling = self._bytes.get(id_)
        if spelling is None:
            spelling = self._spell(id_)
            self._bytes[id_] = spelling
        return spelling

    def join(self, ids: Sequence[int]) -> bytes:
        """Returns the ids' bytes, one after another."""
        try:
            return b"".join(map(self._bytes.__getitem__, ids))
        except KeyError:  # One of them has not been spelled before.
            return b"".join(map(self.token_bytes, ids))

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text without the spaces that encoding adds."""
        spellings = []
        drops_next_space = self.drops_first_space
        for id_ in ids:
            spelling = self.token_bytes(id_)
            if id_ in self._ids_before_a_start:
                drops_next_space = True
            elif drops_next_space and spelling:
                spelling = spelling.removeprefix(b" ")
                drops_next_space = False
            spellings.append(spelling)
        return b"".join(spellings).decode(errors="replace")

    def _model_id(self, backend_id: int) -> int:
        return self._model_ids.get(backend_id, backend_id)

    def _find_a_first_word(self, added_ids: Collection[int]) -> int:
        """Returns the id of an ordinary token that starts a text."""
        for id_ in self.encode(SAMPLE_TEXT, special=False):
            if id_ not in added_ids:
                return id_
        return 0

    def _find_ids_before_a_start(self, added_tokens: Mapping[int, tokenizers.AddedToken]) -> set[int]:
        """Returns the added tokens after which encoding always puts a space, as it does at a text's start."""
        if not self.drops_first_space:
            return set()
        if _has_step(self.backend.pre_tokenizer, "Metaspace", replacement=" ", prepend_scheme="always"):
            return set(added_tokens)
        if _has_step(self.backend.normalizer, "Prepend"):
            return {id_ for id_, token in added_tokens.items() if not token.normalized}
        return set()

    def _spell(self, id_: int) -> bytes:
        token: str | None = self.backend.id_to_token(id_)
        if token is None:
            return b""
        if self._is_byte_level and set(token) <= BYTE_OF_CHARACTER.keys():
            return bytes(map(BYTE_OF_CHARACTER.__getitem__, token))
        if self._has_byte_fallback:
            byte_token = BYTE_TOKEN.fullmatch(token)
            if byte_token:
                return bytes.fromhex(byte_token[1])
        return self._decode_after_a_word(id_)

    def _spell_added(self, backend_id: int, token: tokenizers.AddedToken) -> bytes:
        """A control token keeps its spelling. In any other, the decoder says whether a space mark is a space."""
        content: str = token.content
        if token.special or self._is_byte_level:
            return content.encode()
        return self._decode_after_a_word(backend_id)

    @panics_as_errors()
    def _decode_after_a_word(self, backend_id: int) -> bytes:
        """After a word, a token keeps its leading space."""
        word: str = self.backend.decode([self._word_id])
        word_and_token: str = self.backend.decode([self._word_id, backend_id])
        return word_and_token[len(word) :].encode()


def check_ids(where: str, ids: Sequence[int], vocab_size: int, vocabulary: Vocabulary | None = None) -> None:
    """Refuses ids outside the vocabulary. `where` names their field, and `vocabulary` spells them, for the message."""
    if not ids:
        return
    largest = max(ids)
    if largest < vocab_size:
        return
    message = f"{where} has the token id {largest}, outside the vocabulary of {vocab_size} tokens"
    if vocabulary and largest in vocabulary.added_ids:
        message += f": the tokenizer has {quoted(vocabulary.decode([largest]))}, but the model has no row for it"
    raise InvalidArgumentError(message)


def _has_step(stage: Any, step_type: str, **options: str) -> bool:
    """The steps of a stage, such as a decoder, can be nested, and only its saved form shows them all."""
    if stage is None:
        return False
    saved_objects: list[dict[str, Any]] = []
    json.loads(stage.__getstate__(), object_hook=saved_objects.append)
    wanted = {"type": step_type, **options}
    return any(wanted.items() <= saved.items() for saved in saved_objects)
