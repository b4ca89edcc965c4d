"""One Generate, Embed or Classify call: who makes it, its place in the queue, and how its time is spent."""

import hashlib
import logging
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from types import TracebackType
from typing import Self

from google.protobuf.message import Message

from lorakeet.common.errors import LONGEST_QUOTE, InvalidArgumentError, LorakeetError
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.adapters.references import Reference
from lorakeet.scheduler.adapters.registry import Registry
from lorakeet.scheduler.engine.adapter_stats import Answerer
from lorakeet.scheduler.engine.stats import Stats
from lorakeet.scheduler.engine.streams import Stream
from lorakeet.scheduler.engine.timeline import Stages, Timeline, divide
from lorakeet.scheduler.policy.request import Request
from lorakeet.scheduler.services import accounting
from lorakeet.scheduler.services.access import Access, Caller
from lorakeet.scheduler.services.accounting import Account
from lorakeet.scheduler.services.overview import Overview
from lorakeet.scheduler.services.status import Context, status_name

log = logging.getLogger(__name__)

MAX_TENANT = 4096  # characters

RunRequest = pb.GenerateRequest | pb.EmbedRequest | pb.ClassifyRequest
InferenceRequest = RunRequest | pb.TokenizeRequest | pb.DetokenizeRequest


class Call:
    """A context manager. Entering identifies the caller and passes the gate; leaving counts and logs the call."""

    def __init__(
        self,
        message: RunRequest,
        context: Context,
        access: Access,
        overview: Overview,
        registry: Registry,
    ) -> None:
        self.tenant = ""
        self.request_id = _given_id(message)[:LONGEST_QUOTE] or secrets.token_hex(8)
        self.user = message.user or message.request_id or self.request_id  # It decides its place in a split.
        self._message = message
        self._context = context
        self._access = access
        self._overview = overview
        self._registry = registry
        self._caller: Caller | None = None  # until it has been identified
        self._answerers: Sequence[Answerer] | None = None  # until its model is open
        self._read_seconds = 0.0
        self._requests: list[Request] = []
        self._timelines: list[Timeline] = []
        self._place_in_queue = ExitStack()
        self._opened_at = time.monotonic()

    def __enter__(self) -> Self:
        try:
            self._caller = self._access.identify(self._context)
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

    @property
    def caller(self) -> Caller:
        assert self._caller is not None
        return self._caller

    def note_model(self, answerers: Sequence[Answerer], read_seconds: float) -> None:
        self._answerers = answerers
        self._read_seconds = read_seconds

    def timing(self) -> pb.Timing:
        stages = self._stages()
        return pb.Timing(
            load_seconds=stages.load,
            queue_seconds=stages.queue,
            prompt_seconds=stages.prompt,
            decode_seconds=stages.decode,
        )

    @contextmanager
    def running(self, request: Request, stream: Stream) -> Iterator[None]:
        """Submits a request in the caller's name, and cancels it on leaving if it has not ended."""
        request.tenant = self.tenant
        request.weight = self.caller.weight
        request.owner = self._cache_owner
        stream.timeline.opened_at = self._opened_at
        self._overview.engine.submit(request, stream)
        self._requests.append(request)
        self._timelines.append(stream.timeline)
        try:
            yield
        finally:
            self._overview.engine.cancel(request)

    @cached_property
    def _cache_owner(self) -> bytes:
        """Keys and salts part the caches, since the speed of a hit would tell one caller what another has sent."""
        tenant = self.caller.tenant or ""
        salt = self._message.cache_salt
        if not tenant and not salt:
            return b""
        return hashlib.sha256(f"{len(tenant)} {tenant}{salt}".encode()).digest()

    def _count_requests(self) -> int:
        if isinstance(self._message, pb.GenerateRequest):
            return 1
        return len(self._message.inputs)

    def _record(self, error: BaseException | None) -> None:
        account = self._account(status_name(error))
        accounting.count(account, self._overview.stats)
        tracing = self._overview.tracing
        trace_id = tracing.record(account, self._context.invocation_metadata() or ()) if tracing else None
        accounting.write_to_log(account, trace_id)

    def _account(self, status: str) -> Account:
        requests = self._requests
        first_tokens = [timeline.first_token_at for timeline in self._timelines if timeline.first_token_at]
        return Account(
            method=self._message.DESCRIPTOR.name.removesuffix("Request"),
            request_id=self.request_id,
            tenant=self.tenant,
            adapter=_adapter_label(self._message),
            answerers=self._intended_answerers() if self._answerers is None else self._answerers,
            status=status,
            stages=self._stages(),
            first_token_seconds=min(first_tokens) - self._opened_at if first_tokens else None,
            prompt_tokens=sum(request.prompt_length for request in requests),
            generated_tokens=sum(request.generated - request.progress.inherited for request in requests),
            cold_loads=sum(timeline.cold_loads for timeline in self._timelines),
            tiles=sum(len(request.tiles) for request in requests),
            encoded_tiles=sum(request.progress.encoded_tiles for request in requests),
        )

    def _stages(self) -> Stages:
        return divide(self._timelines, self._opened_at, self._read_seconds)

    def _intended_answerers(self) -> list[Answerer] | None:
        """Returns who would have answered a call that failed early, or None if its caller has no such adapter."""
        if self._caller is None:
            return None
        try:
            references, _ = adapters_of(self._message, self._caller, self._registry)
            versions = [self._registry.answering(reference, self.user) for reference in references]
        except LorakeetError:
            return None
        return [Answerer(version.name, version.number) for version in versions]


def _given_id(message: RunRequest) -> str:
    if isinstance(message, pb.GenerateRequest) and message.HasField("resume"):
        return message.resume.header.request_id
    return message.request_id


def named_in(message: InferenceRequest, caller: Caller, registry: Registry) -> tuple[list[str], list[float]]:
    """Returns the adapters that a message names, as it spells them, and their weights if it is a blend."""
    if message.adapter:
        return [message.adapter], []
    # The base model has no update, so as a part of a blend it adds nothing.
    parts = [part for part in _blend_of(message) if not registry.means_base(part.name, caller.may_use)]
    return [part.name for part in parts], [part.weight for part in parts]


def adapters_of(message: InferenceRequest, caller: Caller, registry: Registry) -> tuple[list[Reference], list[float]]:
    """Returns the adapters that a message names, and their weights if it is a blend. The caller may use them all."""
    names, weights = named_in(message, caller, registry)
    references = [registry.parse(name, caller.may_use) for name in names]
    for reference in references:
        caller.check_use(reference.name)
    return references, weights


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
    if not isinstance(message, RunRequest):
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
    label = message.adapter or "+".join(part.name for part in _blend_of(message))
    return label[:MAX_TENANT]


def _blend_of(message: InferenceRequest) -> Sequence[pb.WeightedAdapter]:
    return () if isinstance(message, pb.ClassifyRequest) else message.blend
