"""The routes. Each makes gRPC calls with its caller's key, and keeps no state."""

from typing import ClassVar

from pydantic import StrictBool
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from lorakeet.clients.gateway import bodies, classifying, embeddings, models, responses, tokens, trainers
from lorakeet.clients.gateway.callers import Visit
from lorakeet.clients.gateway.choices import Choice
from lorakeet.clients.gateway.fields import Body, Name
from lorakeet.clients.gateway.replies import CHAT, COMPLETION, Reply, ReplyKind
from lorakeet.clients.gateway.shown_prompts import show_prompt
from lorakeet.clients.gateway.upstream import Upstream, is_healthy
from lorakeet.protos import inference_pb2 as pb

HEALTH_PATH = "/health"


class AdapterChange(Body):
    """The body of vLLM's routes that load and unload an adapter."""

    ignored_fields: ClassVar[tuple[str, ...]] = ("load_inplace", "lora_int_id")

    lora_name: Name
    lora_path: Name = ""


class AdapterLoad(AdapterChange):
    hold: StrictBool = False
    note: Name = ""


async def health(request: Request) -> Response:
    if await is_healthy(request.state.channels.public):
        return Response(status_code=200)
    return Response(status_code=503)


async def version(request: Request) -> Response:
    visit: Visit = request.state.visit
    return JSONResponse({"version": visit.server.version})


async def chat(request: Request) -> Response:
    return await _generate(request.state.visit, bodies.Chat, CHAT)


async def complete(request: Request) -> Response:
    return await _generate(request.state.visit, bodies.Completion, COMPLETION)


async def _generate(visit: Visit, body: type[bodies.Chat | bodies.Completion], kind: ReplyKind) -> Response:
    batch = await visit.parse_body(lambda data: body.parse(data).batch(visit.server.max_context_tokens))
    visit.receipt.propose_id(batch.request.request_id)
    visit.hold(batch.size)
    upstream = Upstream(visit)
    model = await upstream.address(batch.request, batch.model)

    choices: list[Choice] = []
    for prompt in batch.prompts:
        shown = await show_prompt(prompt, batch, upstream)
        for _ in range(batch.n):
            choices.append(kind.choice(len(choices), batch.display, shown))
    return await Reply(kind, batch, model, choices, visit.receipt).respond(upstream)


async def load_adapter(request: Request) -> Response:
    visit: Visit = request.state.visit
    body = await visit.parse_body(AdapterLoad.parse)
    load = pb.LoadAdapterRequest(name=body.lora_name, source=body.lora_path, hold=body.hold, note=body.note)
    adapter = await Upstream(visit).load_adapter(load)
    visit.receipt.note(pb.ReplyHeader(adapter_digests=[adapter.digest], adapter_versions=[adapter.version]))
    return PlainTextResponse(f"Success: the adapter {body.lora_name!r} is loaded.")


async def unload_adapter(request: Request) -> Response:
    visit: Visit = request.state.visit
    body = await visit.parse_body(AdapterChange.parse)
    await Upstream(visit).unload_adapter(body.lora_name)
    return PlainTextResponse(f"Success: the adapter {body.lora_name!r} is unloaded.")


ROUTES = [
    Route(HEALTH_PATH, health),
    Route("/version", version),
    Route("/v1/models", models.list_models),
    Route("/v1/models/{name:path}", models.get_model),
    Route("/v1/chat/completions", chat, methods=["POST"]),
    Route("/v1/completions", complete, methods=["POST"]),
    *responses.ROUTES,
    Route("/v1/embeddings", embeddings.embed, methods=["POST"]),
    Route("/classify", classifying.classify, methods=["POST"]),
    Route("/tokenize", tokens.tokenize, methods=["POST"]),
    Route("/detokenize", tokens.detokenize, methods=["POST"]),
    *trainers.ROUTES,
    Route("/v1/load_lora_adapter", load_adapter, methods=["POST"]),
    Route("/v1/unload_lora_adapter", unload_adapter, methods=["POST"]),
]
