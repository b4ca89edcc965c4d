"""Output that must fit a JSON Schema, a regex or a list of choices, by llguidance."""

import json
from collections.abc import Sequence
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from lorakeet.common.errors import InvalidArgumentError, first_line
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.policy.request import End, Progress, Request
from lorakeet.scheduler.text.vocabulary import Vocabulary

MAX_CHARACTERS = 256 << 10
LIMITS = LLParserLimits(verbose_errors=False)  # Its defaults bound the work of compiling, and of each step.


class Constraint:
    """Making one blocks."""

    def __init__(
        self, message: pb.GenerateRequest, vocabulary: Vocabulary, vocab_size: int, ends: Sequence[int]
    ) -> None:
        """The tokens that `ends` lists are allowed wherever the text is complete."""
        self._field, self._ends, self._bytes = message.WhichOneof("constraint"), ends, -(-vocab_size // 8)
        self._own_end = vocab_size
        self._matcher = LLMatcher(_tokenizer(vocabulary, vocab_size), _grammar(message), log_level=0, limits=LIMITS)
        self._mask = self._next_mask()

    def advise(self, request: Request, progress: Progress | None, room: int) -> None:
        if progress and progress.tokens:
            self._matcher.consume_tokens(list(progress.tokens))
            self._mask = self._next_mask()
            if self._matcher.is_stopped():  # Nothing can follow, so no step is spent on an end token.
                progress.end = End.STOP
        request.lockstep, request.mask = True, self._mask

    def _next_mask(self) -> bytes:
        mask = bytearray(self._matcher.compute_bitmask())
        if self._matcher.is_error():
            cause = " ".join(self._matcher.get_error().split())[:400]
            raise InvalidArgumentError(f"the {self._field} is invalid, unsupported or too complex: {cause}")
        mask[self._own_end // 8] &= ~(1 << self._own_end % 8)
        for token in self._ends if self._matcher.is_accepting() else ():
            mask[token // 8] |= 1 << token % 8
        if not any(mask) and not self._matcher.is_accepting():
            raise InvalidArgumentError(f"the {self._field} needs text that no token of this model spells")
        return bytes(mask[: self._bytes])


def _grammar(message: pb.GenerateRequest) -> str:
    options = message.choices.options
    if (size := len(message.json_schema) + len(message.regex) + sum(map(len, options)) + len(options)) > MAX_CHARACTERS:
        raise InvalidArgumentError(f"the constraint has {size} characters, past the limit of {MAX_CHARACTERS}")
    if message.HasField("regex"):
        return LLMatcher.grammar_from_regex(message.regex)
    if message.HasField("choices"):
        if not options or not all(options):
            raise InvalidArgumentError("choices needs at least one option, and none may be empty")
        return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, options))}")
    try:
        if not isinstance(schema := json.loads(message.json_schema), dict | bool) or schema is False:
            raise ValueError("it is not an object")
        # Fixed spacing keeps a small model from writing blanks for ever. A keyword is never ignored.
        return LLMatcher.grammar_from_json_schema(
            "{}" if schema is True else message.json_schema,
            defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
            overrides={"lenient": False, "coerce_one_of": False},
        )
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"json_schema is not a JSON Schema: {first_line(error)}") from error


class _Spelling:
    """A vocabulary as llguidance takes it, with an end token of its own: a request may have several ends, or none."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        spelled = [*map(vocabulary.token_bytes, range(size)), b""]
        self.tokens = [text or f"<{token}>".encode() for token, text in enumerate(spelled)]
        self.special_token_ids = [
            token for token, text in enumerate(spelled) if token in vocabulary.special_ids or not text
        ]
        self.eos_token_id, self.bos_token_id = size, None
        self._vocabulary = vocabulary
        self._ids = {text: token for token, text in enumerate(spelled) if text and token not in vocabulary.special_ids}

    def __call__(self, text: bytes) -> list[int]:
        """Tokens for text that a grammar forces. They must spell it exactly, which a tokenizer's may not."""
        ids = self._vocabulary.encode(text.decode(errors="replace"), special=False)
        if all(token < self.eos_token_id and self._ids.get(self.tokens[token]) == token for token in ids) and (
            b"".join(self.tokens[token] for token in ids) == text
        ):
            return ids
        ids = []
        while text and (length := next((n for n in range(32, 0, -1) if text[:n] in self._ids), 0)):
            ids.append(self._ids[text[:length]])
            text = text[length:]
        return ids


@lru_cache(maxsize=8)
def _tokenizer(vocabulary: Vocabulary, size: int) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Spelling(vocabulary, size)))
