"""The blocking client."""

import os
from collections.abc import Generator, Mapping, Sequence
from typing import Self, Unpack

import grpc

from lorakeet.clients import messages
from lorakeet.clients.messages import GenerateOptions, Image, Messages, Pooling, Prompt, server_errors
from lorakeet.protos import inference_pb2 as pb
from lorakeet.protos.inference_pb2_grpc import AdapterServiceStub, InferenceServiceStub


class Client:
    """Threads may share one. A failed call raises ServerError. `timeout` is each call's deadline, in seconds."""

    def __init__(self, server: str = messages.DEFAULT_SERVER, *, timeout: float | None = None) -> None:
        self._channel = grpc.insecure_channel(server, messages.channel_options(server))
        self._inference, self._adapters = InferenceServiceStub(self._channel), AdapterServiceStub(self._channel)
        self._timeout = timeout

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Generator[pb.GenerateResponse]:
        """Streams the answer. Leaving the loop cancels the request."""
        call = self._inference.Generate(messages.generate_request(prompt, options), timeout=self._timeout)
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
            return messages.vectors(self._inference.Embed(request, timeout=self._timeout))

    def tokenize(self, prompt: Prompt, *, adapter: str = "", images: Sequence[Image] = ()) -> list[int]:
        request = pb.TokenizeRequest(prompt=messages.prompt_message(prompt, images), adapter=adapter)
        with server_errors():
            return list(self._inference.Tokenize(request, timeout=self._timeout).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, adapter: str = "") -> str:
        request = pb.DetokenizeRequest(token_ids=token_ids, adapter=adapter)
        with server_errors():
            return self._inference.Detokenize(request, timeout=self._timeout).text

    def server_info(self) -> pb.GetServerInfoResponse:
        with server_errors():
            return self._inference.GetServerInfo(pb.GetServerInfoRequest(), timeout=self._timeout)

    def list_adapters(self) -> list[pb.Adapter]:
        adapters: list[pb.Adapter] = []
        request = pb.ListAdaptersRequest()
        with server_errors():
            while True:
                page = self._adapters.ListAdapters(request, timeout=self._timeout)
                adapters += page.adapters
                if not page.next_page_token:
                    return adapters
                request.page_token = page.next_page_token

    def load_adapter(self, name: str, source: str, *, pinned: bool = False) -> pb.Adapter:
        """`source` is a folder on the server, under its --adapter-dir."""
        request = pb.LoadAdapterRequest(name=name, source=source, pinned=pinned)
        with server_errors():
            return self._adapters.LoadAdapter(request, timeout=self._timeout).adapter

    def upload_adapter(self, name: str, folder: str | os.PathLike[str], *, pinned: bool = False) -> pb.Adapter:
        requests = messages.upload_requests(name, folder, pinned)
        with server_errors():
            return self._adapters.UploadAdapter(requests, timeout=self._timeout).adapter

    def pin_adapter(self, name: str, *, pinned: bool = True) -> pb.Adapter:
        request = pb.UpdateAdapterRequest(name=name, pinned=pinned)
        with server_errors():
            return self._adapters.UpdateAdapter(request, timeout=self._timeout).adapter

    def unload_adapter(self, name: str) -> None:
        with server_errors():
            self._adapters.UnloadAdapter(pb.UnloadAdapterRequest(name=name), timeout=self._timeout)
