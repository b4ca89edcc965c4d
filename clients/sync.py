"""The blocking client."""

import os
from collections.abc import Generator, Mapping, Sequence
from typing import Self, Unpack

from lorakeet.clients import messages
from lorakeet.clients.connection import DEFAULT_SERVER, Connection, ConnectionOptions, Servers
from lorakeet.clients.errors import server_errors
from lorakeet.clients.messages import GenerateOptions, Pooling
from lorakeet.clients.prompts import Image, Messages, Prompt, PromptOptions, as_chat, prompt_message
from lorakeet.clients.uploads import Progress, upload_requests
from lorakeet.protos import inference_pb2 as pb
from lorakeet.protos.inference_pb2_grpc import AdapterServiceStub, InferenceServiceStub


class Client:
    """A connection to a Lorakeet server. Threads may share one. A failed call raises ServerError.

    Given a list of servers, or a DNS name that has several, it spreads calls over them. A stream outlives its server.
    """

    def __init__(self, server: Servers = DEFAULT_SERVER, **options: Unpack[ConnectionOptions]) -> None:
        connection = Connection(server, options)
        self._channel = connection.open()
        self._inference = InferenceServiceStub(self._channel)
        self._adapters = AdapterServiceStub(self._channel)
        self._call_options = connection.call_options

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Generator[pb.GenerateResponse]:
        """Streams the answer to raw text, token ids or a chat. Leaving the loop cancels the request."""
        request = messages.generate_request(prompt, options)
        call = self._inference.Generate(request, **self._call_options)
        try:
            with server_errors():
                yield from call
        finally:
            call.cancel()

    def chat(self, chat: str | Messages, **options: Unpack[GenerateOptions]) -> Generator[pb.GenerateResponse]:
        """Streams an answer as `generate` does, but takes a string for a user's message."""
        return self.generate(as_chat(chat), **options)

    def complete(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> pb.GenerateResponse:
        """Returns what `generate` streams, as one message."""
        return messages.whole_answer(self.generate(prompt, **options))

    def embed(
        self,
        inputs: Sequence[Prompt],
        *,
        adapter: str = "",
        blend: Mapping[str, float] | None = None,
        pooling: Pooling | None = None,
        normalize: bool = False,
        user: str = "",
    ) -> list[list[float]]:
        """Returns one vector for each input, pooled from the model's final hidden states."""
        request = messages.embed_request(
            inputs, adapter=adapter, blend=blend, pooling=pooling, normalize=normalize, user=user
        )
        with server_errors():
            response = self._inference.Embed(request, **self._call_options)
        return messages.vectors(response)

    def classify(self, inputs: Sequence[Prompt], *, adapter: str, user: str = "") -> pb.ClassifyResponse:
        """Scores each input with a classifier or a reward model. The response has `labels`, and `results` in order."""
        request = messages.classify_request(inputs, adapter=adapter, user=user)
        with server_errors():
            return self._inference.Classify(request, **self._call_options)

    def tokenize(
        self, prompt: Prompt, *, adapter: str = "", images: Sequence[Image] = (), **options: Unpack[PromptOptions]
    ) -> list[int]:
        """Returns the token ids that `generate` would run for the same prompt."""
        request = pb.TokenizeRequest(prompt=prompt_message(prompt, images, options), adapter=adapter)
        with server_errors():
            response = self._inference.Tokenize(request, **self._call_options)
        return list(response.token_ids)

    def detokenize(self, token_ids: Sequence[int], *, adapter: str = "") -> str:
        """Returns the text of these tokens, special ones included."""
        request = pb.DetokenizeRequest(token_ids=token_ids, adapter=adapter)
        with server_errors():
            response = self._inference.Detokenize(request, **self._call_options)
        return response.text

    def server_info(self) -> pb.GetServerInfoResponse:
        """Returns the server's model, context, replicas and queue."""
        with server_errors():
            return self._inference.GetServerInfo(pb.GetServerInfoRequest(), **self._call_options)

    def pause(self) -> None:
        """Freezes every request until `resume`. Adapters can still change."""
        with server_errors():
            self._inference.Pause(pb.PauseRequest(), **self._call_options)

    def resume(self) -> None:
        """Lets a paused server's requests go on."""
        with server_errors():
            self._inference.Resume(pb.ResumeRequest(), **self._call_options)

    def adapter_stats(self) -> list[pb.AdapterStats]:
        """Returns the requests, errors, tokens and cold loads of each adapter and version that has been asked for."""
        with server_errors():
            response = self._inference.GetAdapterStats(pb.GetAdapterStatsRequest(), **self._call_options)
        return list(response.adapters)

    def list_adapters(self) -> list[pb.Adapter]:
        """Returns every adapter that the caller may use."""
        adapters: list[pb.Adapter] = []
        request = pb.ListAdaptersRequest()
        with server_errors():
            while True:
                page = self._adapters.ListAdapters(request, **self._call_options)
                adapters += page.adapters
                if not page.next_page_token:
                    return adapters
                request.page_token = page.next_page_token

    def load_adapter(
        self, name: str, source: str, *, pinned: bool = False, hold: bool = False, note: str = ""
    ) -> pb.Adapter:
        """Stores a name's next version from a folder on the server, under its --adapter-dir."""
        request = pb.LoadAdapterRequest(name=name, source=source, pinned=pinned, hold=hold, note=note)
        with server_errors():
            response = self._adapters.LoadAdapter(request, **self._call_options)
        return response.adapter

    def upload_adapter(
        self,
        name: str,
        folder: str | os.PathLike[str],
        *,
        pinned: bool = False,
        progress: Progress | None = None,
        hold: bool = False,
        note: str = "",
    ) -> pb.Adapter:
        """Stores a name's next version from a folder on this machine. Unless it is held, it goes live."""
        requests = upload_requests(name, folder, pinned, progress, hold=hold, note=note)
        with server_errors():
            response = self._adapters.UploadAdapter(requests, **self._call_options)
        return response.adapter

    def pin_adapter(self, name: str, *, pinned: bool = True) -> pb.Adapter:
        """Keeps an adapter in device memory, or with `pinned=False` lets it be evicted again."""
        request = pb.UpdateAdapterRequest(name=name, pinned=pinned)
        with server_errors():
            response = self._adapters.UpdateAdapter(request, **self._call_options)
        return response.adapter

    def unload_adapter(self, name: str) -> None:
        """Removes an adapter, or with NAME@VERSION one old or held version. Its running requests finish."""
        with server_errors():
            self._adapters.UnloadAdapter(pb.UnloadAdapterRequest(name=name), **self._call_options)

    def list_versions(self, name: str) -> list[pb.AdapterVersion]:
        """Returns the versions that a name keeps, oldest first."""
        with server_errors():
            response = self._adapters.ListVersions(pb.ListVersionsRequest(name=name), **self._call_options)
        return list(response.versions)

    def promote_version(self, name: str, version: int | str) -> list[pb.AdapterVersion]:
        """Makes a version live, given its number or the start of its digest. Returns the name's versions."""
        request = pb.PromoteVersionRequest(name=name, version=str(version))
        with server_errors():
            response = self._adapters.PromoteVersion(request, **self._call_options)
        return list(response.versions)

    def roll_back_adapter(self, name: str) -> list[pb.AdapterVersion]:
        """Goes back to the version that was live before, or ends a split. Returns the name's versions."""
        with server_errors():
            response = self._adapters.RollBackAdapter(pb.RollBackAdapterRequest(name=name), **self._call_options)
        return list(response.versions)

    def split_adapter(self, name: str, weights: Mapping[int, float] | Mapping[str, float]) -> list[pb.AdapterVersion]:
        """Shares a name's requests among versions, as in {1: 90, 2: 10}. Returns the name's versions."""
        with server_errors():
            response = self._adapters.SplitAdapter(messages.split_request(name, weights), **self._call_options)
        return list(response.versions)
