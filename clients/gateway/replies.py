"""Runs the requests of one chat or completion, and answers with one JSON object or with server-sent events."""

import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import NamedTuple

import grpc
from starlette.responses import JSONResponse, Response, StreamingResponse

from lorakeet.clients.gateway.batch import Batch
from lorakeet.clients.gateway.choices import Choice, Json
from lorakeet.clients.gateway.errors import describe
from lorakeet.clients.gateway.upstream import IndexedResponse, Upstream

END_OF_STREAM = "data: [DONE]\n\n"


class ReplyKind(NamedTuple):
    """How OpenAI labels the replies of one route."""

    id_prefix: str
    whole_object: str
    chunk_object: str


CHAT = ReplyKind(id_prefix="chatcmpl", whole_object="chat.completion", chunk_object="chat.completion.chunk")
COMPLETION = ReplyKind(id_prefix="cmpl", whole_object="text_completion", chunk_object="text_completion")


class Reply:
    """The answer to one HTTP request, which has one Generate call for each of its choices."""

    def __init__(self, kind: ReplyKind, batch: Batch, model: str, choices: Sequence[Choice]) -> None:
        self._kind = kind
        self._batch = batch
        self._model = model
        self._choices = choices
        self._created = int(time.time())

    async def respond(self, upstream: Upstream) -> Response:
        self._id = f"{self._kind.id_prefix}-{upstream.receipt.request_id}"
        responses = upstream.generate(self._batch)
        if not self._batch.stream:
            return JSONResponse(await self._whole(responses))

        # The headers wait for the first message, so that a refusal gets its own HTTP status.
        first = await anext(responses)
        events = self._events(first, responses)
        return StreamingResponse(events, headers={"cache-control": "no-cache"}, media_type="text/event-stream")

    async def _whole(self, responses: AsyncGenerator[IndexedResponse]) -> Json:
        async with aclosing(responses):
            async for index, response in responses:
                self._choices[index].add(response)
        reply = self._envelope(self._kind.whole_object, [choice.whole() for choice in self._choices])
        reply["usage"] = self._usage()
        return reply

    async def _events(self, first: IndexedResponse, rest: AsyncGenerator[IndexedResponse]) -> AsyncIterator[str]:
        async with aclosing(rest):
            try:
                if self._kind is CHAT:
                    yield "".join(_event(self._opening_chunk(index)) for index in range(len(self._choices)))
                yield _event(self._chunk(first))
                async for message in rest:
                    yield _event(self._chunk(message))
                if self._batch.include_usage:
                    yield _event(self._usage_chunk())
            except grpc.RpcError as error:
                yield _event(describe(error).as_json())
        yield END_OF_STREAM

    def _opening_chunk(self, index: int) -> Json:
        """OpenAI's SDK needs choices to open in order, and counts an opening chunk's log-probabilities twice."""
        delta = {"role": "assistant", "content": ""}
        opening = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
        return self._envelope(self._kind.chunk_object, [opening])

    def _chunk(self, message: IndexedResponse) -> Json:
        addition = self._choices[message.call_index].add(message.response)
        return self._envelope(self._kind.chunk_object, [addition])

    def _usage_chunk(self) -> Json:
        chunk = self._envelope(self._kind.chunk_object, choices=[])
        chunk["usage"] = self._usage()
        return chunk

    def _envelope(self, label: str, choices: list[Json]) -> Json:
        return {"id": self._id, "object": label, "created": self._created, "model": self._model, "choices": choices}

    def _usage(self) -> Json:
        # Each prompt has n choices in a row, and its tokens count only once.
        one_for_each_prompt = self._choices[:: self._batch.n]
        prompt_tokens = sum(choice.usage.prompt_tokens for choice in one_for_each_prompt)
        cached_tokens = sum(choice.usage.cached_prompt_tokens for choice in one_for_each_prompt)
        completion_tokens = sum(choice.usage.generated_tokens for choice in self._choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
