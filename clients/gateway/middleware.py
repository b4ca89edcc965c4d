"""What happens around a route: the key is checked, then the body is read, and a client that leaves cancels it."""

import asyncio
from contextlib import suppress

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lorakeet.clients.gateway.callers import Callers, Visit
from lorakeet.clients.gateway.errors import EXPECTED_ERRORS, error_response
from lorakeet.clients.gateway.receipts import Receipt
from lorakeet.clients.gateway.routes import HEALTH_PATH
from lorakeet.clients.gateway.shape import Shape, check_size

MAX_AUTHORIZATION = 4096  # characters
BODY_TIMEOUT = 300  # seconds
DISCARD_TIMEOUT = 30  # seconds


class Door:
    """Gives each route a Visit, as `request.state.visit`. Only health is told without one."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"].rstrip("/") == HEALTH_PATH:
            await self._app(scope, receive, send)
            return

        incoming = Incoming(receive)
        request = Request(scope, incoming.receive)
        receipt = Receipt(request.headers)
        send = receipt.stamping(send)
        callers: Callers = request.state.callers
        try:
            _check_content_type(request)
            async with callers.admit(_authorization(request), receipt) as visit:
                visit.body = await _read_body(request, visit)
                request.state.visit = visit
                await self._answer_unless_disconnected(scope, receive, send)
            return
        except ClientDisconnect:
            return
        except EXPECTED_ERRORS as error:
            refusal = await error_response(request, error)

        # The reply ends only after the body does. Closing the connection on a client that is still sending would
        # reset it, and the client would never read the reply.
        await send({"type": "http.response.start", "status": refusal.status_code, "headers": refusal.raw_headers})
        await send({"type": "http.response.body", "body": refusal.body, "more_body": True})
        await incoming.discard_rest()
        await send({"type": "http.response.body"})

    async def _answer_unless_disconnected(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Starlette notices a client's leaving only while it streams, and a reply may wait long before that."""
        # The body has been read, so the only message left for `receive` is the disconnection.
        answer = asyncio.ensure_future(self._app(scope, _receive_nothing, send))
        disconnection = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answer, disconnection], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnection.cancel()
            if answer.done():
                answer.result()  # This raises the route's error, if it had one.
            else:
                answer.cancel()


class Incoming:
    """A request's messages, and whether more of its body is still to come."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._has_more = True

    async def receive(self) -> Message:
        message = await self._receive()
        self._has_more = message.get("more_body", False)
        return message

    async def discard_rest(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(DISCARD_TIMEOUT):
                while self._has_more:
                    await self.receive()


async def _receive_nothing() -> Message:
    never: asyncio.Future[Message] = asyncio.Future()
    return await never


def _check_content_type(request: Request) -> None:
    """Refuses a web page's form. A browser lets any page post one to loopback, but asks before it posts JSON."""
    from_web_page = "origin" in request.headers
    is_json = request.headers.get("content-type", "").startswith("application/json")
    if request.method == "POST" and from_web_page and not is_json:
        raise HTTPException(415, "the content type must be application/json")


def _authorization(request: Request) -> str:
    """Returns the header that has the caller's key. One that gRPC cannot carry counts as no key."""
    header = request.headers.get("authorization", "")
    if len(header) <= MAX_AUTHORIZATION and header.isascii() and header.isprintable():
        return header
    return ""


async def _read_body(request: Request, visit: Visit) -> bytes:
    check_size(int(request.headers.get("content-length", 0)))
    shape = Shape()
    pieces = []
    try:
        async with asyncio.timeout(BODY_TIMEOUT):
            async for piece in request.stream():
                shape.add(piece)
                visit.hold(shape.footprint)
                pieces.append(piece)
    except TimeoutError:
        raise HTTPException(408, f"the body did not arrive within {BODY_TIMEOUT} seconds") from None
    return b"".join(pieces)
