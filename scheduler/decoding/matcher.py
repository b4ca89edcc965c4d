"""Follows one request's output through its grammar, and computes the masks. It runs in a process of its own."""

from collections.abc import Sequence
from math import ceil

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from lorakeet.common.errors import InvalidArgumentError, one_line
from lorakeet.scheduler.decoding.dead_ends import refuse_dead_ends
from lorakeet.scheduler.decoding.grammars import MAX_CAUSE_LENGTH, parse_schema
from lorakeet.scheduler.decoding.messages import Rule
from lorakeet.scheduler.decoding.reply_grammars import grammar_of

LIMITS = LLParserLimits(verbose_errors=False)


class Matcher:
    def __init__(self, rule: Rule, tokenizer: LLTokenizer) -> None:
        """Compiles the grammar. The tokenizer's end token is the first id past the model's."""
        self._rule = rule
        self._grammar_end_token = tokenizer.eos_token
        self._mask_bytes = ceil(tokenizer.eos_token / 8)
        self._matcher = LLMatcher(tokenizer, grammar_of(rule), log_level=0, limits=LIMITS)
        self._raise_any_error()
        if rule.field == "json_schema":
            refuse_dead_ends(parse_schema(rule.texts[0]))

    @property
    def is_finished(self) -> bool:
        return self._matcher.is_stopped()

    def consume(self, tokens: Sequence[int]) -> None:
        self._matcher.consume_tokens(list(tokens))

    def compute_mask(self) -> bytes:
        mask = bytearray(self._matcher.compute_bitmask())
        self._raise_any_error()
        _forbid(mask, self._grammar_end_token)
        if self._matcher.is_accepting():
            for token in self._rule.end_tokens:
                _allow(mask, token)
        elif not any(mask):
            raise InvalidArgumentError(f"the {self._rule.field} needs text that no token of this model spells")
        return bytes(mask[: self._mask_bytes])

    def _raise_any_error(self) -> None:
        if self._matcher.is_error():
            cause = one_line(self._matcher.get_error())[:MAX_CAUSE_LENGTH]
            raise InvalidArgumentError(f"the {self._rule.field} is invalid, unsupported or too complex: {cause}")


def _allow(mask: bytearray, token: int) -> None:
    byte, bit = divmod(token, 8)
    mask[byte] |= 1 << bit


def _forbid(mask: bytearray, token: int) -> None:
    byte, bit = divmod(token, 8)
    mask[byte] &= ~(1 << bit)
