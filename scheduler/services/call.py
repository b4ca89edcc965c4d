"""One Generate or Embed call: who makes it, its place in the queue, and its line in the log."""

import hashlib
import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

import grpc

from lorakeet.common.errors import InvalidArgumentError, LorakeetError, quoted
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.engine.streams import Stream
from lorakeet.scheduler.policy.request import Request
from lorakeet.scheduler.services.access import Access
from lorakeet.scheduler.services.overview import Overview
from lorakeet.scheduler.services.status import Context

log = logging.getLogger(__name__)

MAX_TENANT = 4096  # characters


class Call:
    def __init__(
        self, message: pb.GenerateRequest | pb.EmbedRequest, context: Context, access: Access, overview: Overview
    ) -> None:
        self._message, self._context, self._access, self._overview = message, context, access, overview
        self._adapters = message.adapter or "+".join(part.name for part in message.blend)
        self._requests: list[Request] = []
        self._place, self._opened = ExitStack(), time.monotonic()
        self.tenant = ""

    def __enter__(self) -> Self:
        try:
            self.caller = self._access.identify(self._context)
            self.tenant = self.caller.tenant or self._message.tenant or self._adapters[:MAX_TENANT]
            if len(self.tenant) > MAX_TENANT:
                raise InvalidArgumentError(f"tenant has {len(self.tenant)} characters, past the limit of {MAX_TENANT}")
            count = len(self._message.inputs) if isinstance(self._message, pb.EmbedRequest) else 1
            self._place.enter_context(self._overview.gate.admit(self.tenant, count))
        except LorakeetError as error:
            self._record(error)
            raise
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._place.close()
        self._record(error)

    @contextmanager
    def running(self, request: Request, stream: Stream) -> Iterator[None]:
        request.tenant, request.weight, stream.opened = self.tenant, self.caller.weight, self._opened
        if self.caller.tenant:  # A hit's speed would tell one tenant what another has sent.
            request.owner = hashlib.sha256(self.tenant.encode()).digest()
        self._overview.engine.submit(request, stream)
        self._requests.append(request)
        try:
            yield
        finally:
            self._overview.engine.cancel(request)

    def _record(self, error: BaseException | None) -> None:
        """Only the status, since an error's message may quote the prompt."""
        ours = isinstance(error, Exception) and not isinstance(error, grpc.aio.BaseError)
        status = "OK" if error is None else getattr(error, "status", "INTERNAL") if ours else "CANCELLED"
        self._overview.stats.statuses[status] += 1
        requests, given_id = self._requests, getattr(self._message, "request_id", "")
        tiles = sum(len(request.tiles) for request in requests)
        log.info(
            "Request %s (tenant %s, adapter %s) ended %s after %.3f s: %d prompt tokens, %d generated%s.",
            *map(quoted, (given_id or secrets.token_hex(8), self.tenant, self._adapters)),
            status,
            time.monotonic() - self._opened,
            sum(request.prompt_length for request in requests),
            sum(request.generated for request in requests),
            f", {sum(request.encoded_tiles for request in requests)} of {tiles} tiles encoded" if tiles else "",
        )
