"""Keeps output within a JSON Schema, a regex or a list of choices, by masks that llguidance computes."""

from collections.abc import Sequence
from math import ceil

from llguidance import LLMatcher, LLParserLimits

from lorakeet.common.errors import InvalidArgumentError
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.decoding.grammar_tokenizer import grammar_tokenizer
from lorakeet.scheduler.decoding.grammars import grammar_of
from lorakeet.scheduler.policy.request import End, Request, StepOutput
from lorakeet.scheduler.text.vocabulary import Vocabulary

LIMITS = LLParserLimits(verbose_errors=False)  # Its defaults bound the work of compiling, and of each step.
MAX_CAUSE_LENGTH = 400  # characters of llguidance's error that are passed on


class Constraint:
    """A decoding guide that masks every token which the grammar forbids."""

    def __init__(
        self, message: pb.GenerateRequest, vocabulary: Vocabulary, vocab_size: int, end_tokens: Sequence[int]
    ) -> None:
        """Compiles the grammar, which can take long. The `end_tokens` are allowed wherever the text is complete."""
        self._field_name = message.WhichOneof("constraint")
        self._end_tokens = end_tokens
        self._mask_bytes = ceil(vocab_size / 8)
        tokenizer = grammar_tokenizer(vocabulary, vocab_size)
        self._grammar_end_token = tokenizer.eos_token
        self._matcher = LLMatcher(tokenizer, grammar_of(message), log_level=0, limits=LIMITS)
        self._first_mask = self._compute_mask()

    def start(self, request: Request) -> None:
        request.guidance.synchronous = True  # Each mask depends on the token before it.
        request.guidance.mask = self._first_mask

    def update(self, request: Request, output: StepOutput, draft_budget: int) -> None:
        if not output.tokens:
            return
        self._matcher.consume_tokens(list(output.tokens))
        request.guidance.mask = self._compute_mask()
        if self._matcher.is_stopped():  # Nothing can follow, so no step is spent on an end token.
            output.end = End.STOP

    def _compute_mask(self) -> bytes:
        mask = bytearray(self._matcher.compute_bitmask())
        if self._matcher.is_error():
            cause = " ".join(self._matcher.get_error().split())[:MAX_CAUSE_LENGTH]
            raise InvalidArgumentError(f"the {self._field_name} is invalid, unsupported or too complex: {cause}")
        _forbid(mask, self._grammar_end_token)
        if self._matcher.is_accepting():
            for token in self._end_tokens:
                _allow(mask, token)
        elif not any(mask):
            raise InvalidArgumentError(f"the {self._field_name} needs text that no token of this model spells")
        return bytes(mask[: self._mask_bytes])


def _allow(mask: bytearray, token: int) -> None:
    byte, bit = divmod(token, 8)
    mask[byte] |= 1 << bit


def _forbid(mask: bytearray, token: int) -> None:
    byte, bit = divmod(token, 8)
    mask[byte] &= ~(1 << bit)
