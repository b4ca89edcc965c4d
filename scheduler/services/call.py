"""One Generate or Embed call: who makes it, its place in the queue, and its line in the log."""

import hashlib
import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import TracebackType
from typing import Self

from lorakeet.common.errors import InvalidArgumentError, LorakeetError, quoted
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.engine.streams import Stream
from lorakeet.scheduler.policy.request import Request
from lorakeet.scheduler.services.access import Access
from lorakeet.scheduler.services.overview import Overview
from lorakeet.scheduler.services.status import Context, DisconnectedError

log = logging.getLogger(__name__)

MAX_TENANT = 4096  # characters


class Call:
    """A context manager. Entering identifies the caller and passes the gate; leaving counts and logs the call."""

    def __init__(
        self, message: pb.GenerateRequest | pb.EmbedRequest, context: Context, access: Access, overview: Overview
    ) -> None:
        self.tenant = ""
        self._message = message
        self._context = context
        self._access = access
        self._overview = overview
        self._adapter_label = message.adapter or "+".join(part.name for part in message.blend)
        self._requests: list[Request] = []
        self._place_in_queue = ExitStack()
        self._opened_at = time.monotonic()

    def __enter__(self) -> Self:
        try:
            self.caller = self._access.identify(self._context)
            self.tenant = self.caller.tenant or self._message.tenant or self._adapter_label[:MAX_TENANT]
            if len(self.tenant) > MAX_TENANT:
                raise InvalidArgumentError(f"tenant has {len(self.tenant)} characters, past the limit of {MAX_TENANT}")
            self._place_in_queue.enter_context(self._overview.gate.admit(self.tenant, self._count_requests()))
        except LorakeetError as error:
            self._record(error)
            raise
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._place_in_queue.close()
        self._record(error)

    @contextmanager
    def running(self, request: Request, stream: Stream) -> Iterator[None]:
        """Submits a request in the caller's name, and cancels it on leaving if it has not ended."""
        request.tenant = self.tenant
        request.weight = self.caller.weight
        if self.caller.tenant:  # The speed of a cache hit would tell one tenant what another has sent.
            request.owner = hashlib.sha256(self.tenant.encode()).digest()
        stream.opened_at = self._opened_at
        self._overview.engine.submit(request, stream)
        self._requests.append(request)
        try:
            yield
        finally:
            self._overview.engine.cancel(request)

    def _count_requests(self) -> int:
        if isinstance(self._message, pb.EmbedRequest):
            return len(self._message.inputs)
        return 1

    def _record(self, error: BaseException | None) -> None:
        """Counts and logs the call's status, but not an error's message, which may quote the prompt."""
        status = _status_of(error)
        self._overview.stats.statuses[status] += 1
        log.info(
            "Request %s (tenant %s, adapter %s) ended %s after %.3f s: %s.",
            quoted(self._request_id()),
            quoted(self.tenant),
            quoted(self._adapter_label),
            status,
            time.monotonic() - self._opened_at,
            self._describe_work(),
        )

    def _request_id(self) -> str:
        if isinstance(self._message, pb.GenerateRequest) and self._message.request_id:
            return self._message.request_id
        return secrets.token_hex(8)

    def _describe_work(self) -> str:
        prompt_tokens = sum(request.prompt_length for request in self._requests)
        generated = sum(request.generated for request in self._requests)
        description = f"{prompt_tokens} prompt tokens, {generated} generated"
        tiles = sum(len(request.tiles) for request in self._requests)
        if tiles:
            encoded_tiles = sum(request.progress.encoded_tiles for request in self._requests)
            description += f", {encoded_tiles} of {tiles} tiles encoded"
        return description


def _status_of(error: BaseException | None) -> str:
    """Names the gRPC status of a call that ended with `error`."""
    if error is None:
        return "OK"
    if isinstance(error, LorakeetError):
        return error.status
    if isinstance(error, DisconnectedError):
        return "CANCELLED"
    if isinstance(error, Exception):
        return "INTERNAL"
    return "CANCELLED"  # asyncio's CancelledError is not an Exception.
