"""The routes. Each makes gRPC calls with its caller's key, and keeps no state."""

import base64

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from lorakeet.clients import messages
from lorakeet.clients.gateway import bodies
from lorakeet.clients.gateway.choices import ChatChoice, Echo, Json, TextChoice
from lorakeet.clients.gateway.errors import BadRequestError
from lorakeet.clients.gateway.replies import CHAT, COMPLETION, Reply
from lorakeet.clients.gateway.upstream import Upstream
from lorakeet.protos import inference_pb2 as pb

FLOAT32_BYTES = 4


async def health(request: Request) -> Response:
    if await Upstream(request).is_healthy():
        return Response(status_code=200)
    return Response(status_code=503)


async def list_models(request: Request) -> Response:
    models = await _models(Upstream(request))
    return JSONResponse({"object": "list", "data": models})


async def get_model(request: Request) -> Response:
    name = request.path_params["name"]
    for model in await _models(Upstream(request)):
        if model["id"] == name:
            return JSONResponse(model)
    raise HTTPException(404, f"there is no model named {name!r}")


async def chat(request: Request) -> Response:
    body = bodies.Chat.model_validate_json(await request.body())
    upstream = Upstream(request)
    prompt = body.prompt()
    adapter = await upstream.adapter_for(body.model)
    requests = body.requests([prompt], adapter)

    choices = [ChatChoice(index, has_logprobs=body.logprobs) for index in range(body.n)]
    model = body.model or await upstream.base_model()
    return await Reply(CHAT, body, model, choices).respond(upstream, requests)


async def complete(request: Request) -> Response:
    body = bodies.Completion.model_validate_json(await request.body())
    upstream = Upstream(request)
    adapter = await upstream.adapter_for(body.model)
    prompts = bodies.as_prompts(body.prompt)
    requests = body.requests(prompts, adapter)

    choices: list[TextChoice] = []
    for prompt in prompts:
        echo = None
        if body.echo:
            echo = await _echo_of(prompt, adapter, upstream)
        for _ in range(body.n):
            choices.append(TextChoice(index=len(choices), has_logprobs=body.logprobs is not None, echo=echo))
    model = body.model or await upstream.base_model()
    return await Reply(COMPLETION, body, model, choices).respond(upstream, requests)


async def embed(request: Request) -> Response:
    body = bodies.Embeddings.model_validate_json(await request.body())
    upstream = Upstream(request)
    prompts = bodies.as_prompts(body.input)
    adapter = await upstream.adapter_for(body.model)
    response = await upstream.embed(messages.embed_request(prompts, adapter=adapter, normalize=True))

    width = response.embeddings.shape[1]
    if body.dimensions not in (None, width):
        raise BadRequestError("dimensions", f"this model's embeddings have {width} dimensions, and cannot be shortened")
    encode = _base64_vectors if body.encoding_format == "base64" else messages.vectors
    vectors = encode(response)
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    usage = {"prompt_tokens": response.usage.prompt_tokens, "total_tokens": response.usage.prompt_tokens}
    return JSONResponse({"object": "list", "data": data, "model": body.model, "usage": usage})


async def load_adapter(request: Request) -> Response:
    body = bodies.AdapterChange.model_validate_json(await request.body())
    await Upstream(request).load_adapter(name=body.lora_name, source=body.lora_path)
    return PlainTextResponse(f"Success: the adapter {body.lora_name!r} is loaded.")


async def unload_adapter(request: Request) -> Response:
    body = bodies.AdapterChange.model_validate_json(await request.body())
    await Upstream(request).unload_adapter(body.lora_name)
    return PlainTextResponse(f"Success: the adapter {body.lora_name!r} is unloaded.")


async def _models(upstream: Upstream) -> list[Json]:
    """Lists the base model, and then the adapters by name."""
    base = await upstream.base_model()
    adapters = await upstream.usable_adapters()
    models = [_model(base, parent=None)]
    for name in sorted(adapters - {base}):
        models.append(_model(name, parent=base))
    return models


def _model(name: str, parent: str | None) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "lorakeet", "parent": parent}


async def _echo_of(prompt: pb.Prompt, adapter: str, upstream: Upstream) -> Echo:
    token_ids = await upstream.tokenize(prompt, adapter)
    decoded = await upstream.detokenize(token_ids, adapter)
    first_token = decoded.tokens[0] if decoded.tokens else None
    return Echo(text=prompt.text or decoded.text, first_token=first_token)


def _base64_vectors(response: pb.EmbedResponse) -> list[str]:
    """Encodes each embedding as OpenAI does: its little-endian float32 values, in base64."""
    data = response.embeddings.data
    vector_bytes = FLOAT32_BYTES * response.embeddings.shape[1]
    vectors = [data[start : start + vector_bytes] for start in range(0, len(data), vector_bytes)]
    return [base64.b64encode(vector).decode() for vector in vectors]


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
