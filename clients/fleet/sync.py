"""The blocking channel to a fleet. It has as much of grpc.Channel as the stubs and the client use."""

import time
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any, Self

import grpc

from lorakeet.clients.fleet.addresses import Server
from lorakeet.clients.fleet.attempts import Attempts
from lorakeet.clients.fleet.members import Members
from lorakeet.clients.fleet.methods import SERVER_INFO, Delivery, adapter_of, delivery_of, is_refusal
from lorakeet.clients.fleet.router import Router
from lorakeet.clients.fleet.transcript import Transcript
from lorakeet.protos import inference_pb2 as pb

Send = Callable[..., Any]
"""Makes a call, given a server and the call's options."""


class FleetChannel:
    def __init__(self, router: Router, open_channel: Callable[[Server], grpc.Channel]) -> None:
        self._router = router
        self._members = Members(router, open_channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for channel in self._members.take_all():
            channel.close()

    def unary_unary(self, method: str, **codec: Any) -> Callable[..., Any]:
        return partial(self._call, "unary_unary", method, codec)

    def stream_unary(self, method: str, **codec: Any) -> Callable[..., Any]:
        return partial(self._call, "stream_unary", method, codec)

    def unary_stream(self, method: str, **_codec: Any) -> Callable[..., "Stream"]:
        return lambda request, **options: Stream(self._generate(method, Transcript(request), options))

    def _call(self, shape: str, method: str, codec: dict[str, Any], request: Any, **options: Any) -> Any:
        def send(server: Server, **attempt_options: Any) -> Any:
            return getattr(self._members[server], shape)(method, **codec)(request, **attempt_options)

        attempts = self._begin(adapter_of(request), options)
        delivery = delivery_of(method)
        if delivery is Delivery.ALL:
            return self._ask_all(attempts, send)
        if delivery is Delivery.ONCE:
            return self._ask_once(attempts, send)
        return self._ask_any(attempts, method, send)

    def _begin(self, adapter: str, options: dict[str, Any]) -> Attempts:
        for channel in self._members.take_departed():
            channel.close()
        return Attempts(self._router, adapter, options)

    def _ask_any(self, attempts: Attempts, method: str, send: Send) -> Any:
        while True:
            with attempts.next_server() as server:
                try:
                    response = send(server, **attempts.options())
                except grpc.RpcError as error:
                    attempts.pause_after(server, error)
                    continue
            if not is_refusal(method, response) or not attempts.pass_over(server):
                return response

    def _ask_once(self, attempts: Attempts, send: Send) -> Any:
        while True:
            with attempts.next_server() as server:
                ask_for_info: Any = self._members[server].unary_unary(SERVER_INFO)
                try:
                    ask_for_info(b"", **attempts.options())
                except grpc.RpcError as error:
                    attempts.pause_after(server, error)
                    continue
                return send(server, **attempts.options())

    def _ask_all(self, attempts: Attempts, send: Send) -> Any:
        """One server's failure keeps the call from no other."""
        failures = []
        for server in self._router.servers:
            try:
                response = send(server, **attempts.options())
            except grpc.RpcError as error:
                failures.append(error)
        if failures:
            raise failures[0]
        return response

    def _generate(self, method: str, transcript: Transcript, options: dict[str, Any]) -> Generator[pb.GenerateResponse]:
        attempts = self._begin(transcript.adapter, options)
        while True:
            with attempts.next_server() as server:
                generate: Any = self._members[server].unary_stream(method, None, pb.GenerateResponse.FromString)
                call = generate(transcript.request(), **attempts.options())
                try:
                    for response in call:
                        transcript.note(response)
                        attempts.note_progress()
                        yield response
                    return
                except grpc.RpcError as error:
                    if transcript.is_complete:
                        return
                    if not transcript.can_go_on:
                        raise
                    pause = attempts.pause_after(server, error)
                finally:
                    call.cancel()
            time.sleep(pause)


class Stream:
    """A Generate call, on however many servers it takes."""

    def __init__(self, responses: Generator[pb.GenerateResponse]) -> None:
        self._responses = responses

    def __iter__(self) -> Iterator[pb.GenerateResponse]:
        return self._responses

    def cancel(self) -> None:
        self._responses.close()
