"""Says which request a reply answers and which adapters answered it, in every reply's headers."""

import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import Message, Send

from lorakeet.protos import inference_pb2 as pb

REQUEST_ID_HEADER = "x-request-id"
DIGEST_HEADER = "x-adapter-digest"
VERSION_HEADER = "x-adapter-version"
TRACE_HEADERS = ("traceparent", "tracestate")  # of W3C's Trace Context
TRACE_VALUE = re.compile(r"[ -~]{1,512}")  # gRPC can carry it.
MAX_REQUEST_ID = 128  # characters
REQUEST_ID = re.compile(rf"[!-~]{{1,{MAX_REQUEST_ID}}}")  # Visible ASCII is safe in a header and in a log.


class Receipt:
    """One HTTP request's id and trace, and the versions that the server has reported for it."""

    def __init__(self, headers: Headers) -> None:
        given = headers.get(REQUEST_ID_HEADER, "")
        # A proxy may set the header, so a bad one is replaced and not refused. The reply shows which id was used.
        self._has_id_from_header = REQUEST_ID.fullmatch(given) is not None
        self.request_id = given if self._has_id_from_header else secrets.token_hex(12)
        self.trace_context = tuple(
            (name, headers[name]) for name in TRACE_HEADERS if TRACE_VALUE.fullmatch(headers.get(name, ""))
        )
        self._answerers: dict[str, str] = {}  # the numbers of each digest or blend of digests

    @property
    def digest(self) -> str | None:
        """Has a blend's digests joined by "+", and is None for the base model.

        If an adapter is replaced while a request's choices start, both versions are listed, with a comma between.
        """
        return ",".join(self._answerers) or None

    def propose_id(self, request_id: str) -> None:
        """Takes the id that a body gives. As in vLLM, the header's comes first."""
        if REQUEST_ID.fullmatch(request_id) and not self._has_id_from_header:
            self.request_id = request_id

    def note(self, header: pb.ReplyHeader) -> None:
        answerer = "+".join(header.adapter_digests)
        if answerer:
            self._answerers.setdefault(answerer, "+".join(map(str, header.adapter_versions)))

    def stamping(self, send: Send) -> Send:
        """Returns a `send` that adds the headers to the reply, as they stand when it starts."""

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers[REQUEST_ID_HEADER] = self.request_id
                if self.digest:
                    headers[DIGEST_HEADER] = self.digest
                    headers[VERSION_HEADER] = ",".join(self._answerers.values())
            await send(message)

        return send_with_headers
