"""The asyncio client."""

import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import TYPE_CHECKING, Self, Unpack, cast

from lorakeet.clients import messages
from lorakeet.clients.connection import DEFAULT_SERVER, Connection, ConnectionOptions, Servers
from lorakeet.clients.errors import server_errors
from lorakeet.clients.messages import GenerateOptions, Pooling
from lorakeet.clients.prompts import Image, Messages, Prompt, PromptOptions, as_chat, prompt_message
from lorakeet.clients.uploads import Progress, upload_requests
from lorakeet.protos import inference_pb2 as pb
from lorakeet.protos.inference_pb2_grpc import AdapterServiceStub, InferenceServiceStub

if TYPE_CHECKING:
    from lorakeet.protos.inference_pb2_grpc import AdapterServiceAsyncStub, InferenceServiceAsyncStub


class AsyncClient:
    """Has `Client`'s methods, as coroutines. Make it inside the event loop that will use it."""

    def __init__(self, server: Servers = DEFAULT_SERVER, **options: Unpack[ConnectionOptions]) -> None:
        connection = Connection(server, options)
        self._channel = connection.open_async()
        self._inference = cast("InferenceServiceAsyncStub", InferenceServiceStub(self._channel))
        self._adapters = cast("AdapterServiceAsyncStub", AdapterServiceStub(self._channel))
        self._call_options = connection.call_options

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()

    async def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> AsyncGenerator[pb.GenerateResponse]:
        request = messages.generate_request(prompt, options)
        call = self._inference.Generate(request, **self._call_options)
        try:
            with server_errors():
                async for response in call:
                    yield response
        finally:
            call.cancel()

    def chat(self, chat: str | Messages, **options: Unpack[GenerateOptions]) -> AsyncGenerator[pb.GenerateResponse]:
        return self.generate(as_chat(chat), **options)

    async def complete(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> pb.GenerateResponse:
        return messages.whole_answer([response async for response in self.generate(prompt, **options)])

    async def embed(
        self,
        inputs: Sequence[Prompt],
        *,
        adapter: str = "",
        blend: Mapping[str, float] | None = None,
        pooling: Pooling | None = None,
        normalize: bool = False,
        user: str = "",
    ) -> list[list[float]]:
        request = messages.embed_request(
            inputs, adapter=adapter, blend=blend, pooling=pooling, normalize=normalize, user=user
        )
        with server_errors():
            response = await self._inference.Embed(request, **self._call_options)
        return messages.vectors(response)

    async def classify(self, inputs: Sequence[Prompt], *, adapter: str, user: str = "") -> pb.ClassifyResponse:
        request = messages.classify_request(inputs, adapter=adapter, user=user)
        with server_errors():
            return await self._inference.Classify(request, **self._call_options)

    async def tokenize(
        self, prompt: Prompt, *, adapter: str = "", images: Sequence[Image] = (), **options: Unpack[PromptOptions]
    ) -> list[int]:
        request = pb.TokenizeRequest(prompt=prompt_message(prompt, images, options), adapter=adapter)
        with server_errors():
            response = await self._inference.Tokenize(request, **self._call_options)
        return list(response.token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, adapter: str = "") -> str:
        request = pb.DetokenizeRequest(token_ids=token_ids, adapter=adapter)
        with server_errors():
            response = await self._inference.Detokenize(request, **self._call_options)
        return response.text

    async def server_info(self) -> pb.GetServerInfoResponse:
        with server_errors():
            return await self._inference.GetServerInfo(pb.GetServerInfoRequest(), **self._call_options)

    async def pause(self) -> None:
        with server_errors():
            await self._inference.Pause(pb.PauseRequest(), **self._call_options)

    async def resume(self) -> None:
        with server_errors():
            await self._inference.Resume(pb.ResumeRequest(), **self._call_options)

    async def adapter_stats(self) -> list[pb.AdapterStats]:
        with server_errors():
            response = await self._inference.GetAdapterStats(pb.GetAdapterStatsRequest(), **self._call_options)
        return list(response.adapters)

    async def list_adapters(self) -> list[pb.Adapter]:
        adapters: list[pb.Adapter] = []
        request = pb.ListAdaptersRequest()
        with server_errors():
            while True:
                page = await self._adapters.ListAdapters(request, **self._call_options)
                adapters += page.adapters
                if not page.next_page_token:
                    return adapters
                request.page_token = page.next_page_token

    async def load_adapter(
        self, name: str, source: str, *, pinned: bool = False, hold: bool = False, note: str = ""
    ) -> pb.Adapter:
        request = pb.LoadAdapterRequest(name=name, source=source, pinned=pinned, hold=hold, note=note)
        with server_errors():
            response = await self._adapters.LoadAdapter(request, **self._call_options)
        return response.adapter

    async def upload_adapter(
        self,
        name: str,
        folder: str | os.PathLike[str],
        *,
        pinned: bool = False,
        progress: Progress | None = None,
        hold: bool = False,
        note: str = "",
    ) -> pb.Adapter:
        requests = upload_requests(name, folder, pinned, progress, hold=hold, note=note)
        with server_errors():
            response = await self._adapters.UploadAdapter(requests, **self._call_options)
        return response.adapter

    async def pin_adapter(self, name: str, *, pinned: bool = True) -> pb.Adapter:
        request = pb.UpdateAdapterRequest(name=name, pinned=pinned)
        with server_errors():
            response = await self._adapters.UpdateAdapter(request, **self._call_options)
        return response.adapter

    async def unload_adapter(self, name: str) -> None:
        with server_errors():
            await self._adapters.UnloadAdapter(pb.UnloadAdapterRequest(name=name), **self._call_options)

    async def list_versions(self, name: str) -> list[pb.AdapterVersion]:
        with server_errors():
            response = await self._adapters.ListVersions(pb.ListVersionsRequest(name=name), **self._call_options)
        return list(response.versions)

    async def promote_version(self, name: str, version: int | str) -> list[pb.AdapterVersion]:
        request = pb.PromoteVersionRequest(name=name, version=str(version))
        with server_errors():
            response = await self._adapters.PromoteVersion(request, **self._call_options)
        return list(response.versions)

    async def roll_back_adapter(self, name: str) -> list[pb.AdapterVersion]:
        with server_errors():
            response = await self._adapters.RollBackAdapter(pb.RollBackAdapterRequest(name=name), **self._call_options)
        return list(response.versions)

    async def split_adapter(
        self, name: str, weights: Mapping[int, float] | Mapping[str, float]
    ) -> list[pb.AdapterVersion]:
        with server_errors():
            response = await self._adapters.SplitAdapter(messages.split_request(name, weights), **self._call_options)
        return list(response.versions)
