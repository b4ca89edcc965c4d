"""Runs a response's Generate call, and answers with one JSON object or with server-sent events."""

import json
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from itertools import count

import grpc
from starlette.responses import JSONResponse, Response, StreamingResponse

from lorakeet.clients.gateway.batch import Batch
from lorakeet.clients.gateway.choices import Json
from lorakeet.clients.gateway.errors import describe
from lorakeet.clients.gateway.responses.output import Output
from lorakeet.clients.gateway.timing import slowest_timing
from lorakeet.clients.gateway.upstream import IndexedResponse, Upstream
from lorakeet.protos import inference_pb2 as pb

# A response's error has codes of its own. These are for the HTTP status that it would have had before the stream.
ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class Reply:
    """The answer to one request. Streamed or not, it is built by the same steps."""

    def __init__(self, upstream: Upstream, batch: Batch, model: str, settings: Json) -> None:
        self._upstream = upstream
        self._batch = batch
        self._output = Output()
        self._sequence_numbers = count()
        self._response: Json = {
            "id": f"resp_{upstream.receipt.request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._output.items,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **settings,
        }

    async def respond(self) -> Response:
        messages = self._upstream.generate(self._batch)
        if not self._batch.stream:
            async with aclosing(messages):
                async for message in messages:
                    self._add(message.response)
            return JSONResponse(self._response)

        # The headers wait for the first message, so that a refusal gets its own HTTP status.
        first = await anext(messages)
        stream = self._stream(first, messages)
        return StreamingResponse(stream, headers={"cache-control": "no-cache"}, media_type="text/event-stream")

    async def _stream(self, first: IndexedResponse, rest: AsyncGenerator[IndexedResponse]) -> AsyncIterator[str]:
        async with aclosing(rest):
            yield self._encode([self._announce("created"), self._announce("in_progress")])
            yield self._encode(self._add(first.response))
            try:
                async for message in rest:
                    yield self._encode(self._add(message.response))
            except grpc.RpcError as error:
                yield self._encode(self._fail(error))

    def _add(self, message: pb.GenerateResponse) -> list[Json]:
        events = self._output.add(message)
        if message.finish_reason:
            events += self._finish(message)
        return events

    def _finish(self, last: pb.GenerateResponse) -> list[Json]:
        if last.finish_reason == pb.FINISH_REASON_LENGTH:
            status = "incomplete"
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            status = "completed"
            self._response["completed_at"] = int(time.time())
        self._response["status"] = status
        self._response["usage"] = _usage(last.usage)
        self._response["timing"] = slowest_timing([last.timing])
        return [*self._output.finish(status), self._announce(status)]

    def _fail(self, error: grpc.RpcError) -> list[Json]:
        failure = describe(error)
        self._response["status"] = "failed"
        self._response["error"] = {"code": ERROR_CODES.get(failure.status, "server_error"), "message": failure.message}
        return [*self._output.close_item("incomplete"), self._announce("failed")]

    def _announce(self, step: str) -> Json:
        return {"type": f"response.{step}", "response": self._response}

    def _encode(self, events: list[Json]) -> str:
        lines = []
        for event in events:
            data = json.dumps(event | {"sequence_number": next(self._sequence_numbers)})
            lines.append(f"event: {event['type']}\ndata: {data}\n\n")
        return "".join(lines)


def _usage(usage: pb.Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        # OpenAI counts the writes to its cache because it charges for them.
        "input_tokens_details": {"cached_tokens": usage.cached_prompt_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.generated_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
    }
