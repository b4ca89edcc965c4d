"""The routes. Each makes gRPC calls with its caller's key, and keeps no state."""

import base64

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from lorakeet.clients import messages
from lorakeet.clients.gateway import bodies
from lorakeet.clients.gateway.callers import Visit
from lorakeet.clients.gateway.choices import ChatChoice, Echo, Json, TextChoice
from lorakeet.clients.gateway.errors import BadRequestError
from lorakeet.clients.gateway.replies import CHAT, COMPLETION, Reply
from lorakeet.clients.gateway.upstream import Upstream, is_healthy
from lorakeet.common.errors import quoted
from lorakeet.protos import inference_pb2 as pb

FLOAT32_BYTES = 4
HEALTH_PATH = "/health"


async def health(request: Request) -> Response:
    if await is_healthy(request.state.channels.public):
        return Response(status_code=200)
    return Response(status_code=503)


async def list_models(request: Request) -> Response:
    models = await _models(Upstream(request.state.visit))
    return JSONResponse({"object": "list", "data": models})


async def get_model(request: Request) -> Response:
    name = request.path_params["name"]
    for model in await _models(Upstream(request.state.visit)):
        if model["id"] == name:
            return JSONResponse(model)
    raise HTTPException(404, f"there is no model named {quoted(name)}")


async def chat(request: Request) -> Response:
    visit: Visit = request.state.visit
    batch = await visit.parse_body(lambda body: bodies.Chat.parse(body).batch())
    visit.hold(batch.size)
    upstream = Upstream(visit)
    model = await upstream.address(batch.request, batch.model)

    choices = [ChatChoice(index, has_logprobs=batch.has_logprobs) for index in range(batch.n)]
    return await Reply(CHAT, batch, model, choices).respond(upstream)


async def complete(request: Request) -> Response:
    visit: Visit = request.state.visit
    batch = await visit.parse_body(lambda body: bodies.Completion.parse(body).batch())
    visit.hold(batch.size)
    upstream = Upstream(visit)
    model = await upstream.address(batch.request, batch.model)

    choices: list[TextChoice] = []
    for prompt in batch.prompts:
        echo = None
        if batch.echo:
            echo = await _echo_of(prompt, batch.request.adapter, upstream)
        for _ in range(batch.n):
            choices.append(TextChoice(index=len(choices), has_logprobs=batch.has_logprobs, echo=echo))
    return await Reply(COMPLETION, batch, model, choices).respond(upstream)


async def embed(request: Request) -> Response:
    visit: Visit = request.state.visit
    call = await visit.parse_body(lambda body: bodies.Embeddings.parse(body).call())
    upstream = Upstream(visit)
    model = await upstream.address(call.request, call.model)
    response = await upstream.embed(call.request)

    width = response.embeddings.shape[1]
    if call.dimensions not in (None, width):
        raise BadRequestError("dimensions", f"this model's embeddings have {width} dimensions, and cannot be shortened")
    encode = _base64_vectors if call.encoding_format == "base64" else messages.vectors
    vectors = encode(response)
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    usage = {"prompt_tokens": response.usage.prompt_tokens, "total_tokens": response.usage.prompt_tokens}
    return JSONResponse({"object": "list", "data": data, "model": model, "usage": usage})


async def load_adapter(request: Request) -> Response:
    visit: Visit = request.state.visit
    body = await visit.parse_body(bodies.AdapterChange.parse)
    await Upstream(visit).load_adapter(name=body.lora_name, source=body.lora_path)
    return PlainTextResponse(f"Success: the adapter {body.lora_name!r} is loaded.")


async def unload_adapter(request: Request) -> Response:
    visit: Visit = request.state.visit
    body = await visit.parse_body(bodies.AdapterChange.parse)
    await Upstream(visit).unload_adapter(body.lora_name)
    return PlainTextResponse(f"Success: the adapter {body.lora_name!r} is unloaded.")


async def _models(upstream: Upstream) -> list[Json]:
    """Lists the base model, or the adapter that has its name, and then the other adapters by name."""
    base = upstream.base_model
    is_adapter = bool(await upstream.adapter_for(base))
    adapters = await upstream.usable_adapters()
    models = [_model(base, parent=base if is_adapter else None)]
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
    Route(HEALTH_PATH, health),
    Route("/v1/models", list_models),
    Route("/v1/models/{name:path}", get_model),
    Route("/v1/chat/completions", chat, methods=["POST"]),
    Route("/v1/completions", complete, methods=["POST"]),
    Route("/v1/embeddings", embed, methods=["POST"]),
    Route("/v1/load_lora_adapter", load_adapter, methods=["POST"]),
    Route("/v1/unload_lora_adapter", unload_adapter, methods=["POST"]),
]
