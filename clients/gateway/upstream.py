"""The gateway's gRPC calls to the server behind it."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import grpc
from starlette.requests import Request

from lorakeet.protos import inference_pb2 as pb
from lorakeet.protos.inference_pb2_grpc import AdapterServiceStub, InferenceServiceStub

if TYPE_CHECKING:
    from lorakeet.protos.inference_pb2_grpc import AdapterServiceAsyncStub, InferenceServiceAsyncStub

HEALTH_TIMEOUT = 5  # seconds


class IndexedResponse(NamedTuple):
    """A message of one of several Generate calls that run together."""

    call_index: int
    response: pb.GenerateResponse


class Upstream:
    """The server, as one HTTP request sees it: the calls carry that request's API key."""

    def __init__(self, request: Request) -> None:
        channel = request.state.channel
        self._inference = cast("InferenceServiceAsyncStub", InferenceServiceStub(channel))
        self._adapters = cast("AdapterServiceAsyncStub", AdapterServiceStub(channel))
        self._metadata = _authorization(request)

    async def is_healthy(self) -> bool:
        """Asks without a key. A server that demands one counts as healthy, because it has answered."""
        try:
            info = await self._inference.GetServerInfo(pb.GetServerInfoRequest(), timeout=HEALTH_TIMEOUT)
        except grpc.RpcError as error:
            return bool(error.code() == grpc.StatusCode.UNAUTHENTICATED)
        return bool(info.executors)

    async def base_model(self) -> str:
        info = await self._inference.GetServerInfo(pb.GetServerInfoRequest(), metadata=self._metadata)
        return info.model

    async def adapter_for(self, model: str) -> str:
        """Returns the adapter that a body's `model` names, or "" for the base model."""
        if not model or model == await self.base_model():
            return ""
        return model

    async def usable_adapters(self) -> set[str]:
        """Returns the names of the adapters that the caller may use, without any that the server has refused."""
        names: set[str] = set()
        request = pb.ListAdaptersRequest()
        while True:
            page = await self._adapters.ListAdapters(request, metadata=self._metadata)
            names.update(adapter.name for adapter in page.adapters if adapter.state != pb.ADAPTER_STATE_REFUSED)
            if not page.next_page_token:
                return names
            request.page_token = page.next_page_token

    async def generate(self, requests: Sequence[pb.GenerateRequest]) -> AsyncGenerator[IndexedResponse]:
        """Runs all the requests at once, and yields their messages as they come. Closing it cancels them all."""
        calls = [self._inference.Generate(request, metadata=self._metadata) for request in requests]
        # Each unfinished call has one pending read, which this maps to the call's index.
        reads = {asyncio.ensure_future(call.read()): index for index, call in enumerate(calls)}
        try:
            while reads:
                finished_reads, _ = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
                for read in finished_reads:
                    index = reads.pop(read)
                    response = read.result()
                    if isinstance(response, pb.GenerateResponse):  # Otherwise the call has ended.
                        yield IndexedResponse(index, response)
                        next_read = asyncio.ensure_future(calls[index].read())
                        reads[next_read] = index
        finally:
            for call in calls:
                call.cancel()
            for read in reads:
                read.cancel()

    async def embed(self, request: pb.EmbedRequest) -> pb.EmbedResponse:
        return await self._inference.Embed(request, metadata=self._metadata)

    async def tokenize(self, prompt: pb.Prompt, adapter: str) -> Sequence[int]:
        request = pb.TokenizeRequest(prompt=prompt, adapter=adapter)
        response = await self._inference.Tokenize(request, metadata=self._metadata)
        return response.token_ids

    async def detokenize(self, token_ids: Sequence[int], adapter: str) -> pb.DetokenizeResponse:
        request = pb.DetokenizeRequest(token_ids=token_ids, adapter=adapter)
        return await self._inference.Detokenize(request, metadata=self._metadata)

    async def load_adapter(self, name: str, source: str) -> None:
        await self._adapters.LoadAdapter(pb.LoadAdapterRequest(name=name, source=source), metadata=self._metadata)

    async def unload_adapter(self, name: str) -> None:
        await self._adapters.UnloadAdapter(pb.UnloadAdapterRequest(name=name), metadata=self._metadata)


def _authorization(request: Request) -> tuple[tuple[str, str], ...]:
    """Returns the metadata that passes the caller's key on. A header that gRPC cannot carry counts as no key."""
    header = request.headers.get("authorization", "")
    if header and header.isascii() and header.isprintable():
        return (("authorization", header),)
    return ()
