"""The routes under /v1/responses."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from lorakeet.clients.gateway.callers import Visit
from lorakeet.clients.gateway.responses.body import CreateResponse
from lorakeet.clients.gateway.responses.reply import Reply
from lorakeet.clients.gateway.upstream import Upstream


async def create_response(request: Request) -> Response:
    visit: Visit = request.state.visit
    context = visit.server.max_context_tokens
    batch, settings = await visit.parse_body(lambda body: CreateResponse.parse(body).translate(context))
    visit.receipt.propose_id(batch.request.request_id)
    visit.hold(batch.size)
    upstream = Upstream(visit)
    model = await upstream.address(batch.request, batch.model)
    return await Reply(upstream, batch, model, settings).respond()


async def refuse_stored_response(_request: Request) -> Response:
    raise HTTPException(404, "responses are not stored, and only POST /v1/responses is served")


ROUTES = [
    Route("/v1/responses", create_response, methods=["POST"]),
    Route("/v1/responses/{rest:path}", refuse_stored_response, methods=["GET", "POST", "DELETE"]),
]
