"""Reads each request's body within a limit, and then cancels the request's route if its client goes away."""

import asyncio

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lorakeet.clients.gateway.errors import error_response

MAX_BODY = 96 << 20  # bytes. It leaves room for the server's default limit on a message, in base64.


class CancelOnDisconnect:
    """Starlette notices a client's leaving only while it streams, and a reply may wait in a queue long before that."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        request = Request(scope, receive)
        try:
            _check_content_type(request)
            body = await _read_body(request)
        except HTTPException as error:
            response = await error_response(request, error)
            await response(scope, receive, send)
            return
        except ClientDisconnect:
            return
        await self._answer_unless_disconnected(scope, body, receive, send)

    async def _answer_unless_disconnected(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        # The route reads its body from this queue. The only message left for `receive` is then the disconnection.
        replayed: asyncio.Queue[Message] = asyncio.Queue()
        replayed.put_nowait({"type": "http.request", "body": body})
        answer = asyncio.ensure_future(self._app(scope, replayed.get, send))
        disconnection = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answer, disconnection], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnection.cancel()
            if answer.done():
                answer.result()  # This raises the route's error, if it had one.
            else:
                answer.cancel()


def _check_content_type(request: Request) -> None:
    """Refuses a web page's form. A browser lets any page post one to loopback, but asks before it posts JSON."""
    from_web_page = "origin" in request.headers
    is_json = request.headers.get("content-type", "").startswith("application/json")
    if request.method == "POST" and from_web_page and not is_json:
        raise HTTPException(415, "the content type must be application/json")


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY:
            raise HTTPException(413, f"the body is past the limit of {MAX_BODY} bytes")
    return bytes(body)
