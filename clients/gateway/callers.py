"""Keeps API keys apart: each has its own connection, its own turns, and a share of the gateway's memory."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, TypeVar, cast

import grpc
from starlette.exceptions import HTTPException

from lorakeet.clients.gateway.channels import Channels, connect, is_connected
from lorakeet.clients.gateway.garbage import Garbage
from lorakeet.clients.gateway.receipts import Receipt
from lorakeet.clients.gateway.shared_call import SharedCall
from lorakeet.protos import inference_pb2 as pb
from lorakeet.protos.inference_pb2_grpc import InferenceServiceStub

if TYPE_CHECKING:
    from lorakeet.protos.inference_pb2_grpc import InferenceServiceAsyncStub

T = TypeVar("T")

MAX_HELD = 1 << 30  # bytes, in all open requests
MAX_HELD_BY_KEY = 256 << 20
REQUEST_BYTES = 32 << 10  # the least that an open request counts for
QUICK_BODY = 16 << 10  # bytes. A thread would cost more than parsing such a body does.
TURNS = 4  # how many of a key's requests may work in one pass of the event loop
KNOWN_KEYS = 4096
CHECK_TIMEOUT = 60  # seconds


class Caller:
    """What the open requests of one API key share."""

    def __init__(self, authorization: str) -> None:
        self.authorization = authorization
        self.metadata = (("authorization", authorization),) if authorization else ()
        self.channel: grpc.aio.Channel | None = None  # None until the server has accepted the key
        self.open_requests = 0
        self.held = 0  # bytes
        self.key_check: SharedCall[pb.GetServerInfoResponse] = SharedCall()
        self.parsing = asyncio.Lock()  # With one body of each key in the parser's queue, keys take turns there.
        self.starting = asyncio.Lock()  # One request starts all its calls before the next starts any.
        self.started_calls = 0
        self._turns = asyncio.Semaphore(TURNS)

    async def wait_for_turn(self) -> None:
        """Spreads a burst over many passes of the event loop, in each of which other keys' requests move too."""
        async with self._turns:
            await asyncio.sleep(0)


class Callers:
    """Has the server check each request's key, and counts what the requests hold."""

    def __init__(self, channels: Channels) -> None:
        self.held = 0  # bytes
        self.garbage = Garbage()
        self.parser = ThreadPoolExecutor(1, thread_name_prefix="parser")
        self._channels = channels
        self._callers: dict[str, Caller] = {}  # those with open requests
        self._known_keys: dict[str, None] = {}  # those that the server has accepted, the latest last

    @asynccontextmanager
    async def admit(self, authorization: str, receipt: Receipt) -> AsyncIterator["Visit"]:
        """Opens a request, or raises the server's refusal of its key."""
        with self._open(authorization) as caller:
            server = await caller.key_check.answer(lambda: self._check_key(caller))
            if caller.channel is None:
                caller.channel = self._channels.borrow()
            if not is_connected(caller.channel):
                await connect(caller.channel)

            visit = Visit(self, caller, caller.channel, server, receipt)
            try:
                visit.hold(REQUEST_BYTES)
                await caller.wait_for_turn()
                yield visit
            finally:
                visit.release()

    @contextmanager
    def _open(self, authorization: str) -> Iterator[Caller]:
        if authorization not in self._callers:
            self._callers[authorization] = Caller(authorization)
        caller = self._callers[authorization]
        if caller.channel is None and authorization in self._known_keys:
            caller.channel = self._channels.borrow()
        caller.open_requests += 1
        try:
            yield caller
        finally:
            caller.open_requests -= 1
            if not caller.open_requests:
                self._close(caller)

    def _close(self, caller: Caller) -> None:
        del self._callers[caller.authorization]
        if caller.channel is not None:
            self._channels.give_back(caller.channel)

    async def _check_key(self, caller: Caller) -> pb.GetServerInfoResponse:
        """Returns the server's report. A known key asks on its own channel, where no wrong keys are in its way."""
        channel = caller.channel
        if channel is None or not is_connected(channel):
            channel = self._channels.public
        inference = cast("InferenceServiceAsyncStub", InferenceServiceStub(channel))
        info = await inference.GetServerInfo(pb.GetServerInfoRequest(), metadata=caller.metadata, timeout=CHECK_TIMEOUT)
        self._remember(caller.authorization)
        return info

    def _remember(self, authorization: str) -> None:
        self._known_keys.pop(authorization, None)
        self._known_keys[authorization] = None
        if len(self._known_keys) > KNOWN_KEYS:
            oldest = next(iter(self._known_keys))
            del self._known_keys[oldest]


class Visit:
    """One HTTP request whose key the server has accepted."""

    def __init__(
        self,
        callers: Callers,
        caller: Caller,
        channel: grpc.aio.Channel,
        server: pb.GetServerInfoResponse,
        receipt: Receipt,
    ) -> None:
        self.caller = caller
        self.channel = channel
        self.server = server
        self.receipt = receipt
        self.body = b""
        self._callers = callers
        self._held = 0  # bytes

    def hold(self, size: int) -> None:
        """Counts the request for at least `size` bytes until it ends, or refuses it if there is no room."""
        more = max(0, size - self._held)
        if self.caller.held + more > MAX_HELD_BY_KEY:
            raise HTTPException(429, f"this key's open requests would hold over {MAX_HELD_BY_KEY} bytes; retry later")
        if self._callers.held + more > MAX_HELD:
            raise HTTPException(429, f"the gateway's open requests would hold over {MAX_HELD} bytes; retry later")
        self._count(more)

    def release(self) -> None:
        self.body = b""
        self._callers.garbage.add(self._held)
        self._count(-self._held)

    async def parse_body(self, parse: Callable[[bytes], T]) -> T:
        """Runs `parse` on the body in the caller's turn, and lets the body go."""
        body = self.body
        self.body = b""
        if len(body) <= QUICK_BODY:
            await self.caller.wait_for_turn()
            return parse(body)
        async with self.caller.parsing:
            return await asyncio.wrap_future(self._callers.parser.submit(parse, body))

    def _count(self, change: int) -> None:
        self._held += change
        self.caller.held += change
        self._callers.held += change
