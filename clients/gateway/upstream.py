"""The gateway's gRPC calls to the server behind it."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from lorakeet.clients.gateway.batch import Batch
from lorakeet.clients.gateway.blends import spelled_blend
from lorakeet.clients.gateway.callers import Visit
from lorakeet.clients.gateway.errors import BadRequestError
from lorakeet.common.config import BASE_NAME
from lorakeet.protos import inference_pb2 as pb
from lorakeet.protos.inference_pb2_grpc import AdapterServiceStub, InferenceServiceStub

if TYPE_CHECKING:
    from lorakeet.protos.inference_pb2_grpc import AdapterServiceAsyncStub, InferenceServiceAsyncStub

GENERATE = "/lorakeet.v1.InferenceService/Generate"
HEALTH_TIMEOUT = 5  # seconds
CALLS_PER_ROUND_TRIP = 16
UNREAD_MESSAGES = 64  # Past this, a reply's calls wait for its client.
# A key may be allowed a blend's adapters, and no others. A blend's spelling may be too long for a name.
NO_USABLE_ADAPTER = (
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.INVALID_ARGUMENT,
)


class IndexedResponse(NamedTuple):
    """A message of one of several Generate calls that run together."""

    call_index: int
    response: pb.GenerateResponse


Addressable = pb.GenerateRequest | pb.EmbedRequest | pb.TokenizeRequest | pb.DetokenizeRequest
"""A request that has an adapter or a blend."""
Arrivals = asyncio.Queue[IndexedResponse | Exception | None]
"""The messages of several calls, each of which ends with None or with its error."""


async def is_healthy(channel: grpc.aio.Channel) -> bool:
    """Asks the server's health service, which needs no key."""
    service: Any = HealthStub(channel)  # Its type stubs list no methods.
    try:
        health = await service.Check(HealthCheckRequest(), timeout=HEALTH_TIMEOUT)
    except grpc.RpcError:
        return False
    return bool(health.status == HealthCheckResponse.SERVING)


class Upstream:
    """The server, as one HTTP request sees it: the calls carry that request's API key."""

    def __init__(self, visit: Visit) -> None:
        self.base_names = list(visit.server.served_model_names) or [visit.server.model]
        self.base_model = self.base_names[0]
        self.receipt = visit.receipt
        self.server = visit.server
        self._caller = visit.caller
        self._channel = visit.channel
        self._metadata = (*visit.caller.metadata, *visit.receipt.trace_context)

    @cached_property
    def _inference(self) -> "InferenceServiceAsyncStub":
        return cast("InferenceServiceAsyncStub", InferenceServiceStub(self._channel))

    @cached_property
    def _adapters(self) -> "AdapterServiceAsyncStub":
        return cast("AdapterServiceAsyncStub", AdapterServiceStub(self._channel))

    def names_base(self, name: str) -> bool:
        return name in (BASE_NAME, self.server.model, *self.base_names)

    async def address(self, request: Addressable, model: str) -> str:
        """Directs a request, which may have a blend, to a body's `model`. Returns the name for the reply to show."""
        if request.blend:
            if model and not self.names_base(model):
                raise BadRequestError("blend", "with a blend, model must name the base model, or be empty")
            return model or self.base_model

        blend = spelled_blend(model)
        if blend and not await self.has_adapter(model):
            request.blend.extend(blend)
        else:
            request.adapter = model
        return model or self.base_model

    async def has_adapter(self, name: str) -> bool:
        """Makes the cheapest call that looks up one name."""
        try:
            await self.detokenize(pb.DetokenizeRequest(adapter=name))
        except grpc.RpcError as error:
            if error.code() in NO_USABLE_ADAPTER:
                return False
            raise
        return True

    async def usable_adapters(self) -> set[str]:
        """Returns the names of the adapters that the caller may use, without any that is refused or only held."""
        names: set[str] = set()
        request = pb.ListAdaptersRequest()
        while True:
            await self._wait_to_start()
            page = await self._adapters.ListAdapters(request, metadata=self._metadata)
            for adapter in page.adapters:
                if adapter.state != pb.ADAPTER_STATE_REFUSED and not adapter.held:
                    names.add(adapter.name)
            if not page.next_page_token:
                return names
            request.page_token = page.next_page_token

    async def generate(self, batch: Batch) -> AsyncGenerator[IndexedResponse]:
        """Runs all the choices at once, and yields their messages as they come. Closing it cancels them all."""
        batch.request.request_id = self.receipt.request_id
        arrivals: Arrivals = asyncio.Queue(UNREAD_MESSAGES)
        calls = asyncio.create_task(self._run_calls(batch, arrivals))
        unfinished = batch.count
        try:
            while unfinished:
                arrival = await arrivals.get()
                if isinstance(arrival, Exception):
                    raise arrival
                if arrival is None:
                    unfinished -= 1
                else:
                    self.receipt.note(arrival.response.header)
                    yield arrival
        finally:
            calls.cancel()

    async def _run_calls(self, batch: Batch, arrivals: Arrivals) -> None:
        async with asyncio.TaskGroup() as calls, self._caller.starting:
            for index, message in enumerate(batch.messages()):
                await self._keep_pace_with_server()
                calls.create_task(self._run_call(index, message, arrivals))

    async def _wait_to_start(self) -> None:
        async with self._caller.starting:
            await self._keep_pace_with_server()

    async def _keep_pace_with_server(self) -> None:
        """Comes before a call's start, and keeps a key's burst here, where it is in no other key's way.

        The server takes calls from gRPC in order of arrival, so this answer shows that it is keeping up.
        """
        self._caller.started_calls += 1
        if self._caller.started_calls % CALLS_PER_ROUND_TRIP == 0:
            with suppress(grpc.RpcError):  # The call itself will say what is wrong.
                await self._inference.GetServerInfo(pb.GetServerInfoRequest(), metadata=self._metadata)

    async def _run_call(self, index: int, message: bytes, arrivals: Arrivals) -> None:
        # The stub's own method takes only a message that is not yet serialized.
        generate: grpc.aio.UnaryStreamMultiCallable[bytes, pb.GenerateResponse] = self._channel.unary_stream(
            GENERATE, response_deserializer=pb.GenerateResponse.FromString
        )
        try:
            call = generate(message, metadata=self._metadata)
            try:
                async for response in call:
                    await arrivals.put(IndexedResponse(index, response))
            finally:
                call.cancel()
        except Exception as error:
            await arrivals.put(error)
        else:
            await arrivals.put(None)

    async def embed(self, request: pb.EmbedRequest) -> pb.EmbedResponse:
        await self._wait_to_start()
        request.request_id = self.receipt.request_id
        response = await self._inference.Embed(request, metadata=self._metadata)
        self.receipt.note(response.header)
        return response

    async def classify(self, request: pb.ClassifyRequest) -> pb.ClassifyResponse:
        await self._wait_to_start()
        request.request_id = self.receipt.request_id
        response = await self._inference.Classify(request, metadata=self._metadata)
        self.receipt.note(response.header)
        return response

    async def tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        await self._wait_to_start()
        return await self._inference.Tokenize(request, metadata=self._metadata)

    async def detokenize(self, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        await self._wait_to_start()
        return await self._inference.Detokenize(request, metadata=self._metadata)

    async def pause(self) -> None:
        await self._inference.Pause(pb.PauseRequest(), metadata=self._metadata)

    async def resume(self) -> None:
        await self._inference.Resume(pb.ResumeRequest(), metadata=self._metadata)

    async def load_adapter(self, request: pb.LoadAdapterRequest) -> pb.Adapter:
        await self._wait_to_start()
        response = await self._adapters.LoadAdapter(request, metadata=self._metadata)
        return response.adapter

    async def unload_adapter(self, name: str) -> None:
        await self._wait_to_start()
        await self._adapters.UnloadAdapter(pb.UnloadAdapterRequest(name=name), metadata=self._metadata)
