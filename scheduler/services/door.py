"""What every public call goes through before its service sees it: the key, its tenant's turn, and parsing."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message

from lorakeet.common.config import Limits
from lorakeet.common.errors import InvalidArgumentError, UnauthenticatedError
from lorakeet.scheduler.engine.stats import Stats
from lorakeet.scheduler.services.access import Access, Caller
from lorakeet.scheduler.services.call import record_early_end, tenant_of
from lorakeet.scheduler.services.lobby import Lobby
from lorakeet.scheduler.services.parsing import Parser
from lorakeet.scheduler.services.status import Context, rpc
from lorakeet.scheduler.services.validation import entry_limits
from lorakeet.scheduler.workers.turns import current_tenant

RECORDED_METHODS = ("Generate", "Embed", "Classify")  # Their calls are counted and logged.

Method = Callable[[Any, Context], Awaitable[Any]]


class Door:
    def __init__(self, access: Access, limits: Limits, lobby: Lobby, stats: Stats) -> None:
        self._access = access
        self._entry_limits = entry_limits(limits)
        self._stats = stats
        self._lobby = lobby

    def handler_for(self, service: object, descriptor: ServiceDescriptor) -> grpc.GenericRpcHandler:
        """Returns what a gRPC server needs to answer a service's calls through this door."""
        handlers = {}
        for method in descriptor.methods:
            parser = Parser(method.input_type, self._entry_limits)
            entrance = _Entrance(method, getattr(service, method.name), parser, self._access, self._lobby, self._stats)
            handlers[method.name] = entrance.handler()
        return grpc.method_handlers_generic_handler(descriptor.full_name, handlers)


class _Entrance:
    """The way to one method of a service."""

    def __init__(
        self, descriptor: MethodDescriptor, method: Method, parser: Parser, access: Access, lobby: Lobby, stats: Stats
    ) -> None:
        self._descriptor = descriptor
        self._method = method
        self._parser = parser
        self._access = access
        self._lobby = lobby
        self._stats = stats

    def handler(self) -> "grpc.RpcMethodHandler[bytes, Message]":
        """Takes even a single message as a stream, which clients cannot tell. gRPC would otherwise read it first."""
        if self._descriptor.server_streaming:
            return grpc.stream_stream_rpc_method_handler(self._answer)  # Such a method writes bytes.
        return grpc.stream_unary_rpc_method_handler(self._answer, response_serializer=_serialize)

    @rpc
    async def _answer(self, _: AsyncIterator[bytes], context: Context) -> Any:
        try:
            request = await self._let_in(context)
        except BaseException as error:
            if self._descriptor.name in RECORDED_METHODS:
                record_early_end(self._descriptor.name, error, self._stats)
            raise
        return await self._method(request, context)

    async def _let_in(self, context: Context) -> Message | AsyncIterator[Message]:
        """Sets the current tenant and waits for its turn, doing as little as possible before that."""
        self._lobby.note_arrival()
        caller = await self._identify(context)
        if self._descriptor.client_streaming:
            await self._wait_as(caller.tenant or "")
            return self._read_all(context)
        if caller.tenant:
            await self._wait_as(caller.tenant)
            return await self._read_one(context)

        # Without keys the message names the tenant, and until it is parsed the connection stands for one.
        current_tenant.set(context.peer())
        message = await self._read_one(context)
        await self._wait_as(tenant_of(caller, message))
        return message

    async def _identify(self, context: Context) -> Caller:
        try:
            return self._access.identify(context)
        except UnauthenticatedError:
            await self._wait_as("")  # Refusing a burst takes time too. No key has this tenant.
            raise

    async def _wait_as(self, tenant: str) -> None:
        current_tenant.set(tenant)
        await self._lobby.wait_for_turn()

    async def _read_one(self, context: Context) -> Message:
        data = await context.read()
        if not isinstance(data, bytes):
            raise InvalidArgumentError("the call has no message")
        return await self._parser.parse(data)

    async def _read_all(self, context: Context) -> AsyncIterator[Message]:
        while True:
            data = await context.read()
            if not isinstance(data, bytes):
                return
            yield await self._parser.parse(data)


def _serialize(message: Message) -> bytes:
    return message.SerializeToString()
