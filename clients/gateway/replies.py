"""Runs the requests of one chat or completion, and answers with one JSON object or with server-sent events."""

import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import NamedTuple

import grpc
from starlette.responses import JSONResponse, Response, StreamingResponse

from lorakeet.clients.gateway.batch import Batch
from lorakeet.clients.gateway.choices import ChatChoice, Choice, Json, TextChoice
from lorakeet.clients.gateway.errors import describe
from lorakeet.clients.gateway.receipts import Receipt
from lorakeet.clients.gateway.timing import slowest_timing
from lorakeet.clients.gateway.upstream import IndexedResponse, Upstream
from lorakeet.protos import inference_pb2 as pb

END_OF_STREAM = "data: [DONE]\n\n"


class ReplyKind(NamedTuple):
    """How OpenAI labels the replies of one route."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    choice: type[Choice]


CHAT = ReplyKind(
    id_prefix="chatcmpl", whole_object="chat.completion", chunk_object="chat.completion.chunk", choice=ChatChoice
)
COMPLETION = ReplyKind(
    id_prefix="cmpl", whole_object="text_completion", chunk_object="text_completion", choice=TextChoice
)


class Reply:
    """The answer to one HTTP request, which has one Generate call for each of its choices."""

    def __init__(self, kind: ReplyKind, batch: Batch, model: str, choices: Sequence[Choice], receipt: Receipt) -> None:
        self._kind = kind
        self._batch = batch
        self._model = model
        self._choices = choices
        self._receipt = receipt
        self._created = int(time.time())

    async def respond(self, upstream: Upstream) -> Response:
        responses = upstream.generate(self._batch)
        if not self._batch.stream:
            return JSONResponse(await self._whole(responses))

        # The headers wait for the first message, which has the digests, and so that a refusal gets its HTTP status.
        first = await anext(responses)
        events = self._events(first, responses)
        return StreamingResponse(events, headers={"cache-control": "no-cache"}, media_type="text/event-stream")

    async def _whole(self, responses: AsyncGenerator[IndexedResponse]) -> Json:
        async with aclosing(responses):
            async for index, response in responses:
                self._choices[index].add(response)
        reply = self._envelope(self._kind.whole_object, [choice.whole() for choice in self._choices])
        reply["usage"] = self._total_usage()
        reply["timing"] = slowest_timing(choice.timing for choice in self._choices)
        if self._kind is CHAT:
            reply |= self._choices[0].prompt_fields()
        return reply

    async def _events(self, first: IndexedResponse, rest: AsyncGenerator[IndexedResponse]) -> AsyncIterator[str]:
        async with aclosing(rest):
            try:
                if self._kind is CHAT:
                    yield "".join(_event(self._opening_chunk(index)) for index in range(len(self._choices)))
                yield _event(self._next_chunk(first))
                async for message in rest:
                    yield _event(self._next_chunk(message))
                if self._batch.include_usage:
                    yield _event(self._usage_chunk())
            except grpc.RpcError as error:
                yield _event(describe(error).as_json())
        yield END_OF_STREAM

    def _opening_chunk(self, index: int) -> Json:
        """OpenAI's SDK needs choices to open in order, and counts an opening chunk's log-probabilities twice."""
        delta = {"role": "assistant", "content": ""}
        chunk = self._chunk(index, {"index": index, "delta": delta, "logprobs": None, "finish_reason": None})
        if index == 0 and self._batch.display.token_ids:
            chunk |= self._choices[0].prompt_fields()
        return chunk

    def _next_chunk(self, message: IndexedResponse) -> Json:
        addition = self._choices[message.call_index].add(message.response)
        chunk = self._chunk(message.call_index, addition)
        if message.response.finish_reason:
            chunk["timing"] = slowest_timing([message.response.timing])
        return chunk

    def _chunk(self, index: int, addition: Json) -> Json:
        chunk = self._envelope(self._kind.chunk_object, [addition])
        if self._batch.display.continuous_usage:
            chunk["usage"] = _usage([self._choices[index].usage], n=1)
        return chunk

    def _usage_chunk(self) -> Json:
        chunk = self._envelope(self._kind.chunk_object, choices=[])
        chunk["usage"] = self._total_usage()
        return chunk

    def _envelope(self, label: str, choices: list[Json]) -> Json:
        return {
            "id": f"{self._kind.id_prefix}-{self._receipt.request_id}",
            "object": label,
            "created": self._created,
            "model": self._model,
            "system_fingerprint": self._receipt.digest,
            "choices": choices,
        }

    def _total_usage(self) -> Json:
        return _usage([choice.usage for choice in self._choices], self._batch.n)


def _usage(usages: Sequence[pb.Usage], n: int) -> Json:
    # Each prompt has n choices in a row, and its tokens count only once.
    one_for_each_prompt = usages[::n]
    prompt_tokens = sum(usage.prompt_tokens for usage in one_for_each_prompt)
    cached_tokens = sum(usage.cached_prompt_tokens for usage in one_for_each_prompt)
    completion_tokens = sum(usage.generated_tokens for usage in usages)
    reasoning_tokens = sum(usage.reasoning_tokens for usage in usages)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
    }


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
