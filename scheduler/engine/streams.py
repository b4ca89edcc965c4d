"""A request's output on its way from the engine to its client."""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from lorakeet.common.errors import LorakeetError
from lorakeet.scheduler.adapters.residency.staging import Lease
from lorakeet.scheduler.inputs.attachments import Attachment
from lorakeet.scheduler.policy.request import Progress, Request

if TYPE_CHECKING:
    from lorakeet.scheduler.engine.replica import Replica

MAX_BACKLOG = 1 << 14  # tokens and alternatives. Past it, the request sits out until its client has caught up.


class DecodingGuide(Protocol):
    """Sets a request's draft or mask before each of its steps."""

    def advise(self, request: Request, progress: Progress | None, room: int) -> None:
        """A step has `room` for this many more of its tokens at little cost. It may end `progress`, or raise."""


class Stream:
    """Output piles up while the client is slow, and is then sent together."""

    def __init__(
        self, lease: Lease | None, attachment: Attachment | None, advisor: DecodingGuide | None = None
    ) -> None:
        self.lease, self.attachment, self.advisor = lease, attachment, advisor
        self.replica: Replica | None = None
        self.resume: Callable[[], None] | None = None  # while it is paused
        self.opened = time.monotonic()
        self.last_token: float | None = None
        self.backlog = 0
        self._progress: list[Progress] = []
        self._error: LorakeetError | None = None
        self._arrived = asyncio.Event()

    def put(self, progress: Progress) -> None:
        entries = len(progress.tokens) + len(progress.prompt_scores)
        self.backlog += entries * (1 + (progress.request.sampling.logprobs or 0))
        self._progress.append(progress)
        self._arrived.set()

    def fail(self, error: LorakeetError) -> None:
        self._error = error
        self._arrived.set()

    async def take(self) -> list[Progress]:
        while not self._progress:
            if self._error:
                raise self._error
            self._arrived.clear()
            await self._arrived.wait()
        taken, self._progress, self.backlog = self._progress, [], 0
        if self.resume:
            self.resume()
        return taken
