"""The routes. Each makes gRPC calls with its caller's key, and keeps no state."""

import asyncio
import base64
import json
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any

import grpc
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from lorakeet.clients import messages
from lorakeet.clients.gateway import bodies
from lorakeet.clients.gateway.choices import ChatChoice, Choice, Json, TextChoice, total_usage
from lorakeet.clients.gateway.errors import BadRequestError, describe
from lorakeet.protos import inference_pb2 as pb
from lorakeet.protos.inference_pb2_grpc import AdapterServiceStub, InferenceServiceStub


class Upstream:
    """The server, as one HTTP request sees it."""

    def __init__(self, request: Request) -> None:
        self.inference: Any = InferenceServiceStub(request.state.channel)
        self.adapters: Any = AdapterServiceStub(request.state.channel)
        key = request.headers.get("authorization", "")
        self.metadata = (("authorization", key),) if key and key.isascii() and key.isprintable() else ()

    async def base_model(self) -> str:
        return str((await self.inference.GetServerInfo(pb.GetServerInfoRequest(), metadata=self.metadata)).model)

    async def adapter_for(self, model: str) -> str:
        return "" if not model or model == await self.base_model() else model

    async def models(self) -> list[Json]:
        base, request = await self.base_model(), pb.ListAdaptersRequest()
        parents: dict[str, str | None] = {base: None}
        while True:
            page = await self.adapters.ListAdapters(request, metadata=self.metadata)
            parents = {a.name: base for a in page.adapters if a.state != pb.ADAPTER_STATE_REFUSED} | parents
            if not page.next_page_token:
                break
            request.page_token = page.next_page_token
        names = sorted(parents, key=lambda name: (name != base, name))
        return [{"id": n, "object": "model", "created": 0, "owned_by": "lorakeet", "parent": parents[n]} for n in names]

    async def generate(self, requests: Sequence[pb.GenerateRequest]) -> AsyncGenerator[tuple[int, pb.GenerateResponse]]:
        """Every call's messages as they come, each with its call's index."""
        calls = [self.inference.Generate(request, metadata=self.metadata) for request in requests]
        reads = {asyncio.ensure_future(call.read()): index for index, call in enumerate(calls)}
        try:
            while reads:
                for done in (await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED))[0]:
                    if (response := done.result()) is not grpc.aio.EOF:
                        yield reads[done], response
                        reads[asyncio.ensure_future(calls[reads[done]].read())] = reads[done]
                    del reads[done]
        finally:
            for pending in (*calls, *reads):
                pending.cancel()


async def health(request: Request) -> Response:
    try:
        info = await Upstream(request).inference.GetServerInfo(pb.GetServerInfoRequest(), timeout=5)
    except grpc.RpcError as error:
        return Response(status_code=200 if error.code() == grpc.StatusCode.UNAUTHENTICATED else 503)
    return Response(status_code=200 if info.executors else 503)


async def list_models(request: Request) -> Response:
    return JSONResponse({"object": "list", "data": await Upstream(request).models()})


async def get_model(request: Request) -> Response:
    for model in await Upstream(request).models():
        if model["id"] == request.path_params["name"]:
            return JSONResponse(model)
    raise HTTPException(404, f"there is no model named {request.path_params['name']!r}")


async def chat(request: Request) -> Response:
    body, upstream = bodies.Chat.model_validate_json(await request.body()), Upstream(request)
    most = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    options = {"max_tokens": most, "logprobs": body.top_logprobs if body.logprobs else None}
    requests = body.requests([body.prompt()], await upstream.adapter_for(body.model), **options)
    choices = [ChatChoice(index, body.logprobs) for index in range(body.n)]
    return await _reply(upstream, body, requests, choices, "chatcmpl", "chat.completion" + ".chunk" * body.stream)


async def complete(request: Request) -> Response:
    body, upstream = bodies.Completion.model_validate_json(await request.body()), Upstream(request)
    adapter, prompts = await upstream.adapter_for(body.model), bodies.as_prompts(body.prompt)
    has_logprobs = body.logprobs is not None
    # The server takes a request for no tokens only if it scores the prompt.
    scores_prompt = body.echo and (has_logprobs or not body.max_tokens)
    requests = body.requests(prompts, adapter, logprobs=body.logprobs, prompt_logprobs=scores_prompt)

    async def echo(prompt: pb.Prompt) -> tuple[str, bytes | None]:
        if not body.echo:
            return "", None
        tokenized = await upstream.inference.Tokenize(
            pb.TokenizeRequest(prompt=prompt, adapter=adapter), metadata=upstream.metadata
        )
        wanted = pb.DetokenizeRequest(token_ids=tokenized.token_ids, adapter=adapter)
        decoded = await upstream.inference.Detokenize(wanted, metadata=upstream.metadata)
        return prompt.text or decoded.text, next(iter(decoded.tokens), None)

    echoes = [await echo(prompt) for prompt in prompts]
    choices = [TextChoice(index, has_logprobs, *echoes[index // body.n]) for index in range(len(requests))]
    return await _reply(upstream, body, requests, choices, "cmpl", "text_completion")


async def embed(request: Request) -> Response:
    body, upstream = bodies.Embeddings.model_validate_json(await request.body()), Upstream(request)
    wanted = messages.embed_request(
        bodies.as_prompts(body.input), await upstream.adapter_for(body.model), None, None, True
    )
    response = await upstream.inference.Embed(wanted, metadata=upstream.metadata)
    width, packed = response.embeddings.shape[1], response.embeddings.data
    if body.dimensions not in (None, width):
        raise BadRequestError("dimensions", f"this model's embeddings have {width} dimensions, and cannot be shortened")
    encoded = (base64.b64encode(packed[at : at + 4 * width]).decode() for at in range(0, len(packed), 4 * width))
    vectors = encoded if body.encoding_format == "base64" else messages.vectors(response)
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), response.usage.prompt_tokens)
    return JSONResponse({"object": "list", "data": data, "model": body.model, "usage": usage})


async def load_adapter(request: Request) -> Response:
    body, upstream = bodies.AdapterChange.model_validate_json(await request.body()), Upstream(request)
    wanted = pb.LoadAdapterRequest(name=body.lora_name, source=body.lora_path)
    await upstream.adapters.LoadAdapter(wanted, metadata=upstream.metadata)
    return PlainTextResponse(f"Success: the adapter {body.lora_name!r} is loaded.")


async def unload_adapter(request: Request) -> Response:
    body, upstream = bodies.AdapterChange.model_validate_json(await request.body()), Upstream(request)
    await upstream.adapters.UnloadAdapter(pb.UnloadAdapterRequest(name=body.lora_name), metadata=upstream.metadata)
    return PlainTextResponse(f"Success: the adapter {body.lora_name!r} is unloaded.")


async def _reply(
    upstream: Upstream,
    body: bodies.Generation,
    requests: Sequence[pb.GenerateRequest],
    choices: Sequence[Choice],
    prefix: str,
    kind: str,
) -> Response:
    model = body.model or await upstream.base_model()
    head = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}
    for request in requests:
        request.request_id = str(head["id"])
    responses = upstream.generate(requests)
    if not body.stream:
        async with aclosing(responses):
            async for index, response in responses:
                choices[index].add(response)
        return JSONResponse(head | {"choices": [c.whole() for c in choices], "usage": total_usage(choices, body.n)})

    first = await anext(responses)  # Before the headers, so that a refusal has its own status.

    async def events() -> AsyncIterator[str]:
        async with aclosing(responses):
            try:
                yield chunk(*first)
                async for index, response in responses:
                    yield chunk(index, response)
                if body.stream_options.get("include_usage"):
                    yield _event(head | {"choices": [], "usage": total_usage(choices, body.n)})
            except grpc.RpcError as error:
                yield _event(describe(error)[1])
        yield "data: [DONE]\n\n"

    def chunk(index: int, response: pb.GenerateResponse) -> str:
        return _event(head | {"choices": [choices[index].add(response)]})

    return StreamingResponse(events(), headers={"cache-control": "no-cache"}, media_type="text/event-stream")


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


ROUTES = [
    Route("/health", health),
    Route("/v1/models", list_models),
    Route("/v1/models/{name:path}", get_model),
    Route("/v1/chat/completions", chat, methods=["POST"]),
    Route("/v1/completions", complete, methods=["POST"]),
    Route("/v1/embeddings", embed, methods=["POST"]),
    Route("/v1/load_lora_adapter", load_adapter, methods=["POST"]),
    Route("/v1/unload_lora_adapter", unload_adapter, methods=["POST"]),
]
