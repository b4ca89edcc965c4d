"""One Generate or Embed call: who makes it, its place in the queue, and its line in the log."""

import hashlib
import logging
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import TracebackType
from typing import Self

from google.protobuf.message import Message

from lorakeet.common.errors import LONGEST_QUOTE, InvalidArgumentError, LorakeetError, quoted
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.adapters.registry import Registry
from lorakeet.scheduler.engine.stats import Stats
from lorakeet.scheduler.engine.streams import Stream
from lorakeet.scheduler.policy.request import Request
from lorakeet.scheduler.services.access import Access, Caller
from lorakeet.scheduler.services.overview import Overview
from lorakeet.scheduler.services.status import Context, status_name

log = logging.getLogger(__name__)

MAX_TENANT = 4096  # characters

InferenceRequest = pb.GenerateRequest | pb.EmbedRequest | pb.TokenizeRequest | pb.DetokenizeRequest


class Call:
    """A context manager. Entering identifies the caller and passes the gate; leaving counts and logs the call."""

    def __init__(
        self,
        message: pb.GenerateRequest | pb.EmbedRequest,
        context: Context,
        access: Access,
        overview: Overview,
        registry: Registry,
    ) -> None:
        self.tenant = ""
        self.request_id = message.request_id[:LONGEST_QUOTE] or secrets.token_hex(8)
        self.user = message.user or message.request_id or self.request_id  # It decides its place in a split.
        self.versions: Sequence[int] = ()  # of the adapters that answer
        self._message = message
        self._context = context
        self._access = access
        self._overview = overview
        self._registry = registry
        self._requests: list[Request] = []
        self._place_in_queue = ExitStack()
        self._opened_at = time.monotonic()

    def __enter__(self) -> Self:
        try:
            self.caller = self._access.identify(self._context)
            clear_base_name(self._message, self.caller, self._registry)
            self.tenant = tenant_of(self.caller, self._message)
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
        status = status_name(error)
        self._overview.stats.statuses[status] += 1
        log.info(
            "Request %s (tenant %s, adapter %s) ended %s after %.3f s: %s.",
            quoted(self.request_id),
            quoted(self.tenant),
            quoted(_adapter_label(self._message)),
            status,
            time.monotonic() - self._opened_at,
            self._describe_work(),
        )

    def _describe_work(self) -> str:
        prompt_tokens = sum(request.prompt_length for request in self._requests)
        generated = sum(request.generated for request in self._requests)
        description = f"{prompt_tokens} prompt tokens, {generated} generated"
        if any(self.versions):
            description += f", by version {'+'.join(map(str, self.versions))}"
        tiles = sum(len(request.tiles) for request in self._requests)
        if tiles:
            encoded_tiles = sum(request.progress.encoded_tiles for request in self._requests)
            description += f", {encoded_tiles} of {tiles} tiles encoded"
        return description


def clear_base_name(message: InferenceRequest, caller: Caller, registry: Registry) -> None:
    """Empties an `adapter` that means the base model, so that all of its names have one tenant and one label."""
    if registry.means_base(message.adapter, caller.may_use):
        message.adapter = ""


def tenant_of(caller: Caller, message: Message) -> str:
    """Returns whose share a call counts against: its key's tenant, else the one it names, else its adapter."""
    if caller.tenant:
        return caller.tenant
    if isinstance(message, pb.TokenizeRequest | pb.DetokenizeRequest):
        return _adapter_label(message)
    if not isinstance(message, pb.GenerateRequest | pb.EmbedRequest):
        return ""
    tenant = message.tenant
    if len(tenant) > MAX_TENANT:
        raise InvalidArgumentError(f"tenant has {len(tenant)} characters, past the limit of {MAX_TENANT}")
    return tenant or _adapter_label(message)


def record_early_end(method: str, error: BaseException, stats: Stats) -> None:
    """Counts and logs a call that ended before it could become a `Call`."""
    status = status_name(error)
    stats.statuses[status] += 1
    log.info("A call of %s ended %s before it started.", method, status)


def _adapter_label(message: InferenceRequest) -> str:
    label = message.adapter or "+".join(part.name for part in message.blend)
    return label[:MAX_TENANT]
