"""Speculative decoding: guesses at a request's next tokens. A guess is kept only if the model samples that token."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from itertools import cycle, islice

from lorakeet.scheduler.policy.request import Request, StepOutput

FIRST_DRAFT = 3  # tokens
MIN_DRAFT = 2
MAX_DRAFT = 8
BACKOFF_STEPS = (0, 0, 2, 6, 14, 16)  # without a draft, by the number of drafts in a row that were wholly wrong

NGRAM_LENGTHS = (4, 3, 2)
SEARCHED_TOKENS = 1 << 15
TOKEN_BYTES = array("I").itemsize


class Drafter(ABC):
    """A decoding guide whose drafts grow while they are accepted, and shrink and back off while they are not."""

    def __init__(self) -> None:
        self._length = FIRST_DRAFT
        self._misses = 0  # drafts in a row of which no token was accepted
        self._backoff = 0  # steps left without a draft

    def start(self, request: Request) -> None:
        request.guidance.draft = ()  # There is nothing to guess from until the first token.

    def update(self, request: Request, output: StepOutput, draft_budget: int) -> None:
        if output.drafted:
            self._adapt(output)
        limit = self._next_limit(request, draft_budget)
        draft: Sequence[int] = ()
        if output.tokens:
            draft = self._guess(request, output, limit)

        # A guess needs the last token, so a request gives up its second pending plan only while it is guessing.
        guidance = request.guidance
        guidance.synchronous = bool(draft or guidance.proposal_length)
        if request.seat and request.seat.placeholders:  # A pending plan is already sampling what was guessed.
            guidance.draft = ()
        else:
            guidance.draft = draft

    @abstractmethod
    def _guess(self, request: Request, output: StepOutput, limit: int) -> Sequence[int]:
        """Returns up to `limit` tokens that may follow the request's last."""

    def _adapt(self, output: StepOutput) -> None:
        if output.accepted == output.drafted:
            self._length = min(MAX_DRAFT, 2 * self._length)
        else:
            self._length = max(MIN_DRAFT, output.accepted + 1)
        if output.accepted:
            self._misses = 0
        else:
            self._misses = min(self._misses + 1, len(BACKOFF_STEPS) - 1)
        self._backoff = BACKOFF_STEPS[self._misses]

    def _next_limit(self, request: Request, draft_budget: int) -> int:
        """Returns the most tokens that the next draft may have, and counts a step of any backoff."""
        if self._backoff:
            self._backoff -= 1
            return 0
        tokens_left = request.max_tokens - request.generated
        # A step samples one token more than its draft has.
        return max(0, min(self._length, draft_budget, tokens_left - 1))


class ModelDrafter(Drafter):
    """Passes on what the executor's draft model proposed, and asks it for more."""

    def _guess(self, request: Request, output: StepOutput, limit: int) -> Sequence[int]:
        request.guidance.proposal_length = limit
        return output.proposal[:limit]


class NgramDrafter(Drafter):
    """Finds where the last few tokens came before, in the prompt or the output, and guesses what followed them."""

    def __init__(self) -> None:
        super().__init__()
        self._packed = bytearray()  # the request's tokens, as bytes, which Python searches fast

    def _guess(self, request: Request, output: StepOutput, limit: int) -> Sequence[int]:
        if not limit:
            return ()
        tokens = request.progress.tokens
        already_packed = len(self._packed) // TOKEN_BYTES
        self._packed += array("I", tokens[already_packed:]).tobytes()

        search_start = max(0, len(tokens) - SEARCHED_TOKENS)
        if request.embeddings:  # Such a prompt has no real tokens.
            search_start = max(search_start, request.prompt_length)
        for length in NGRAM_LENGTHS:
            match = self._find_last_ngram(length, search_start)
            if match is not None:
                following = tokens[match + length : match + length + limit]
                # A match that runs into the end is a loop, which is guessed to go on.
                return list(islice(cycle(following), limit))
        return ()

    def _find_last_ngram(self, length: int, search_start: int) -> int | None:
        """Returns the latest earlier position at which the last `length` tokens also stand."""
        ngram = self._packed[-length * TOKEN_BYTES :]
        end = len(self._packed) - TOKEN_BYTES  # The n-gram must not find itself.
        while True:
            found = self._packed.rfind(ngram, search_start * TOKEN_BYTES, end)
            if found < 0:
                return None
            if found % TOKEN_BYTES == 0:
                return found // TOKEN_BYTES
            end = found + len(ngram) - 1  # Those bytes straddle tokens, so the search goes on before them.
