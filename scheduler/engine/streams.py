"""A request's output on its way from the engine to its client."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from lorakeet.common.errors import LorakeetError
from lorakeet.scheduler.adapters.residency.interface import Lease
from lorakeet.scheduler.engine.replica import Replica
from lorakeet.scheduler.engine.timeline import Timeline
from lorakeet.scheduler.inputs.attachments import Attachment
from lorakeet.scheduler.policy.request import Request, StepOutput
from lorakeet.scheduler.text.lookout import Lookout

MAX_BACKLOG = 1 << 14  # tokens and alternatives. Past it, the request is paused until its client has caught up.


class DecodingGuide(Protocol):
    """Sets a request's guidance, such as a draft or a mask, before each of its steps."""

    def start(self, request: Request) -> None:
        """Sets the guidance for the first step."""

    def update(self, request: Request, output: StepOutput, draft_budget: int) -> asyncio.Future[None] | None:
        """Sets the guidance for the step after `output`. It may also set the output's `end`, or raise.

        If it returns a future, that does these things later, and the output is held back until then.
        """


class Stream:
    """The engine holds outputs and then flushes them, and the call takes them. They pile up if the client is slow."""

    def __init__(
        self,
        lease: Lease | None,
        attachment: Attachment | None,
        guide: DecodingGuide | None = None,
        lookout: Lookout | None = None,
    ) -> None:
        """`lookout` watches for text that must not wait, such as a stop string."""
        self.lease = lease
        self.attachment = attachment
        self.guide = guide
        self.lookout = lookout
        self.replica: Replica | None = None
        self.timeline = Timeline()
        self.tenant_label = ""  # in the metrics, from its first token on
        self.held: list[StepOutput] = []  # until the stream's turn comes
        self.backlog = 0  # tokens and alternatives that have been flushed and not taken
        self._outputs: list[StepOutput] = []
        self._error: LorakeetError | None = None
        self._wake_up: asyncio.Future[None] | None = None  # of a call that waits. An Event costs twice as much.
        self._on_resume: Callable[[], None] | None = None

    @property
    def is_paused(self) -> bool:
        return self._on_resume is not None

    def flush(self) -> None:
        """Lets the call take the outputs that were held. There must be some."""
        tokens = 0
        for output in self.held:
            tokens += len(output.tokens) + len(output.prompt_scores)
        alternatives = output.request.sampling.logprobs or 0
        self.backlog += tokens * (1 + alternatives)
        self._outputs += self.held
        self.held.clear()
        self._wake_call()

    def fail(self, error: LorakeetError) -> None:
        """Makes `take` raise, once the flushed outputs have been taken."""
        self._error = error
        self._wake_call()

    async def take(self) -> list[StepOutput]:
        """Waits for a flush, and returns all the outputs that have piled up."""
        while not self._outputs:
            if self._error:
                raise self._error
            self._wake_up = asyncio.get_running_loop().create_future()
            await self._wake_up
        outputs = self._outputs
        self._outputs = []
        self.backlog = 0
        self.resume()
        return outputs

    def pause(self, on_resume: Callable[[], None]) -> None:
        """Marks the stream as paused until its backlog is taken."""
        self._on_resume = on_resume

    def resume(self) -> None:
        on_resume = self._on_resume
        if on_resume:
            self._on_resume = None
            on_resume()

    def _wake_call(self) -> None:
        if self._wake_up and not self._wake_up.done():
            self._wake_up.set_result(None)
