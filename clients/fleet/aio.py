"""The asyncio channel to a fleet. It has as much of grpc.aio.Channel as the stubs, the client and the gateway use."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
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

Send = Callable[..., Awaitable[Any]]
"""Makes a call, given a server and the call's options."""


class AsyncFleetChannel:
    def __init__(self, router: Router, open_channel: Callable[[Server], grpc.aio.Channel]) -> None:
        self._router = router
        self._members = Members(router, open_channel)

    async def close(self) -> None:
        for channel in self._members.take_all():
            await channel.close()

    def get_state(self) -> grpc.ChannelConnectivity:
        """It is ready if any of its servers is connected."""
        if any(channel.get_state() == grpc.ChannelConnectivity.READY for channel in self._members.opened()):
            return grpc.ChannelConnectivity.READY
        return grpc.ChannelConnectivity.IDLE

    async def channel_ready(self) -> None:
        waits = [asyncio.ensure_future(self._members[server].channel_ready()) for server in self._router.servers]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()

    def unary_unary(self, method: str, **codec: Any) -> Callable[..., Awaitable[Any]]:
        return partial(self._call, "unary_unary", method, codec)

    def stream_unary(self, method: str, **codec: Any) -> Callable[..., Awaitable[Any]]:
        return partial(self._call, "stream_unary", method, codec)

    def unary_stream(self, method: str, **_codec: Any) -> Callable[..., "AsyncStream"]:
        def start(request: pb.GenerateRequest | bytes, **options: Any) -> AsyncStream:
            transcript = Transcript(request)
            return AsyncStream(self._members, method, transcript, Attempts(self._router, transcript.adapter, options))

        return start

    async def _call(self, shape: str, method: str, codec: dict[str, Any], request: Any, **options: Any) -> Any:
        async def send(server: Server, **attempt_options: Any) -> Any:
            return await getattr(self._members[server], shape)(method, **codec)(request, **attempt_options)

        await _close_departed(self._members)
        attempts = Attempts(self._router, adapter_of(request), options)
        delivery = delivery_of(method)
        if delivery is Delivery.ALL:
            return await self._ask_all(attempts, send)
        if delivery is Delivery.ONCE:
            return await self._ask_once(attempts, send)
        return await self._ask_any(attempts, method, send)

    async def _ask_any(self, attempts: Attempts, method: str, send: Send) -> Any:
        while True:
            with attempts.next_server() as server:
                try:
                    response = await send(server, **attempts.options())
                except grpc.RpcError as error:
                    attempts.pause_after(server, error)
                    continue
            if not is_refusal(method, response) or not attempts.pass_over(server):
                return response

    async def _ask_once(self, attempts: Attempts, send: Send) -> Any:
        while True:
            with attempts.next_server() as server:
                ask_for_info: Any = self._members[server].unary_unary(SERVER_INFO)
                try:
                    await ask_for_info(b"", **attempts.options())
                except grpc.RpcError as error:
                    attempts.pause_after(server, error)
                    continue
                return await send(server, **attempts.options())

    async def _ask_all(self, attempts: Attempts, send: Send) -> Any:
        """One server's failure keeps the call from no other."""
        calls = [send(server, **attempts.options()) for server in self._router.servers]
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return outcomes[0]


class AsyncStream:
    """A Generate call, on however many servers it takes. It is no generator, since `cancel` could not close one."""

    def __init__(
        self, members: Members[grpc.aio.Channel], method: str, transcript: Transcript, attempts: Attempts
    ) -> None:
        self._members = members
        self._method = method
        self._transcript = transcript
        self._attempts = attempts
        self._attempt: tuple[Server, grpc.aio.UnaryStreamCall[bytes, pb.GenerateResponse]] | None = None
        self._ending = ExitStack()  # of that attempt

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> pb.GenerateResponse:
        while True:
            server, call = self._attempt or await self._start_attempt()
            try:
                response = await call.read()
                if not isinstance(response, pb.GenerateResponse):
                    raise StopAsyncIteration
                self._transcript.note(response)
            except grpc.RpcError as error:
                await self._recover(server, error)
            else:
                self._attempts.note_progress()
                return response

    def cancel(self) -> None:
        self._ending.close()

    async def _start_attempt(self) -> tuple[Server, grpc.aio.UnaryStreamCall[bytes, pb.GenerateResponse]]:
        await _close_departed(self._members)
        server = self._ending.enter_context(self._attempts.next_server())
        generate: Any = self._members[server].unary_stream(self._method, None, pb.GenerateResponse.FromString)
        call = generate(self._transcript.request(), **self._attempts.options())
        self._ending.callback(call.cancel)
        self._attempt = server, call
        return self._attempt

    async def _recover(self, server: Server, error: grpc.RpcError) -> None:
        self._ending.close()
        self._attempt = None
        if self._transcript.is_complete:
            raise StopAsyncIteration
        if not self._transcript.can_go_on:
            raise error
        await asyncio.sleep(self._attempts.pause_after(server, error))


async def _close_departed(members: Members[grpc.aio.Channel]) -> None:
    for channel in members.take_departed():
        await channel.close()
