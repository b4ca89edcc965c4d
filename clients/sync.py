"""The blocking client."""

import os
from collections.abc import Generator, Mapping, Sequence
from typing import Self, Unpack

from lorakeet.clients import messages
from lorakeet.clients.connection import DEFAULT_SERVER, Connection, ConnectionOptions
from lorakeet.clients.errors import server_errors
from lorakeet.clients.messages import GenerateOptions, Image, Messages, Pooling, Progress, Prompt
from lorakeet.protos import inference_pb2 as pb
from lorakeet.protos.inference_pb2_grpc import AdapterServiceStub, InferenceServiceStub


class Client:
    """Threads may share one. A failed call raises ServerError."""

    def __init__(self, server: str = DEFAULT_SERVER, **options: Unpack[ConnectionOptions]) -> None:
        connection = Connection(server, options)
        self._channel = connection.open()
        self._inference, self._adapters = InferenceServiceStub(self._channel), AdapterServiceStub(self._channel)
        self._options = connection.call_options

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Generator[pb.GenerateResponse]:
        """Streams the answer. Leaving the loop cancels the request."""
        call = self._inference.Generate(messages.generate_request(prompt, options), **self._options)
        try:
            with server_errors():
                yield from call
        finally:
            call.cancel()

    def chat(self, chat: str | Messages, **options: Unpack[GenerateOptions]) -> Generator[pb.GenerateResponse]:
        """As `generate`, but a string is a user's message."""
        return self.generate(messages.as_chat(chat), **options)

    def embed(
        self,
        inputs: Sequence[Prompt],
        *,
        adapter: str = "",
        blend: Mapping[str, float] | None = None,
        pooling: Pooling | None = None,
        normalize: bool = False,
    ) -> list[list[float]]:
        request = messages.embed_request(inputs, adapter, blend, pooling, normalize)
        with server_errors():
            return messages.vectors(self._inference.Embed(request, **self._options))

    def tokenize(self, prompt: Prompt, *, adapter: str = "", images: Sequence[Image] = ()) -> list[int]:
        request = pb.TokenizeRequest(prompt=messages.prompt_message(prompt, images), adapter=adapter)
        with server_errors():
            return list(self._inference.Tokenize(request, **self._options).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, adapter: str = "") -> str:
        request = pb.DetokenizeRequest(token_ids=token_ids, adapter=adapter)
        with server_errors():
            return self._inference.Detokenize(request, **self._options).text

    def server_info(self) -> pb.GetServerInfoResponse:
        with server_errors():
            return self._inference.GetServerInfo(pb.GetServerInfoRequest(), **self._options)

    def list_adapters(self) -> list[pb.Adapter]:
        adapters: list[pb.Adapter] = []
        request = pb.ListAdaptersRequest()
        with server_errors():
            while True:
                page = self._adapters.ListAdapters(request, **self._options)
                adapters += page.adapters
                if not page.next_page_token:
                    return adapters
                request.page_token = page.next_page_token

    def load_adapter(self, name: str, source: str, *, pinned: bool = False) -> pb.Adapter:
        """`source` is a folder on the server, under its --adapter-dir."""
        request = pb.LoadAdapterRequest(name=name, source=source, pinned=pinned)
        with server_errors():
            return self._adapters.LoadAdapter(request, **self._options).adapter

    def upload_adapter(
        self, name: str, folder: str | os.PathLike[str], *, pinned: bool = False, progress: Progress | None = None
    ) -> pb.Adapter:
        requests = messages.upload_requests(name, folder, pinned, progress)
        with server_errors():
            return self._adapters.UploadAdapter(requests, **self._options).adapter

    def pin_adapter(self, name: str, *, pinned: bool = True) -> pb.Adapter:
        request = pb.UpdateAdapterRequest(name=name, pinned=pinned)
        with server_errors():
            return self._adapters.UpdateAdapter(request, **self._options).adapter

    def unload_adapter(self, name: str) -> None:
        with server_errors():
            self._adapters.UnloadAdapter(pb.UnloadAdapterRequest(name=name), **self._options)
