"""Guesses at a request's next tokens. One is kept only if the model samples that very token."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence

from lorakeet.scheduler.policy.request import Progress, Request

MAX_DRAFT = 8
MATCH_LENGTHS = (4, 3, 2)
TOKEN_BYTES = array("I").itemsize
SEARCHED_TOKENS = 1 << 15


class Drafter(ABC):
    """Drafts grow while they are accepted, and shrink and pause while they are not."""

    def __init__(self) -> None:
        self._length, self._pause, self._misses = 3, 0, 0

    def advise(self, request: Request, progress: Progress | None, room: int) -> None:
        if progress and progress.drafted:
            accepted = len(progress.tokens) - 1
            self._length = min(MAX_DRAFT, 2 * self._length) if accepted == progress.drafted else max(2, accepted + 1)
            self._misses = 0 if accepted else self._misses + 1
            self._pause = min(16, 2 ** min(self._misses, 5) - 2)
        self._pause -= 1
        most = min(self._length, room, request.max_tokens - request.generated - 1) if self._pause < 0 else 0
        draft = self._guess(request, progress, max(0, most)) if progress and progress.tokens else ()
        # A guess needs the last token, so a request gives up its second plan in flight only while it is guessing.
        request.lockstep = bool(draft or request.proposal_length)
        request.draft = () if request.unsampled else draft

    @abstractmethod
    def _guess(self, request: Request, progress: Progress, most: int) -> Sequence[int]: ...


class ModelDrafter(Drafter):
    """Passes on what the executor's draft model proposed, and asks for more."""

    def _guess(self, request: Request, progress: Progress, most: int) -> Sequence[int]:
        request.proposal_length = most
        return progress.proposal[:most]


class NgramDrafter(Drafter):
    """Finds where the last few tokens came before, in the prompt or the output, and guesses what followed them."""

    def __init__(self) -> None:
        super().__init__()
        self._packed = bytearray()

    def _guess(self, request: Request, progress: Progress, most: int) -> Sequence[int]:
        if not most:
            return ()
        packed, tokens = self._packed, request.tokens
        packed += array("I", tokens[len(packed) // TOKEN_BYTES :]).tobytes()
        first = max(request.prompt_length if request.embeddings else 0, len(tokens) - SEARCHED_TOKENS)
        for length in MATCH_LENGTHS:
            tail, end = packed[-length * TOKEN_BYTES :], len(packed) - TOKEN_BYTES
            while (found := packed.rfind(tail, first * TOKEN_BYTES, end)) >= 0:
                if found % TOKEN_BYTES == 0:
                    following = tokens[(after := found // TOKEN_BYTES + length) : after + most]
                    return (following * most)[:most]  # A match that runs into the end is a loop.
                end = found + len(tail) - 1
        return ()
