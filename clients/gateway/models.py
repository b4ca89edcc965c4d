"""The routes that list and describe models."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from lorakeet.clients.gateway.choices import Json
from lorakeet.clients.gateway.upstream import Upstream
from lorakeet.common.errors import quoted


async def list_models(request: Request) -> Response:
    """Lists the base model's names, each of which an adapter may have taken, and then the other adapters by name."""
    upstream = Upstream(request.state.visit)
    adapters = await upstream.usable_adapters()
    names = [*upstream.base_names, *sorted(adapters.difference(upstream.base_names))]
    models = [_model(name, name in adapters, upstream) for name in names]
    return JSONResponse({"object": "list", "data": models})


async def get_model(request: Request) -> Response:
    name = request.path_params["name"]
    upstream = Upstream(request.state.visit)
    is_adapter = name in await upstream.usable_adapters()
    if not is_adapter and "@" in name and not upstream.names_base(name):  # The list has no versions.
        is_adapter = await upstream.has_adapter(name)
    if not is_adapter and not upstream.names_base(name):
        raise HTTPException(404, f"there is no model named {quoted(name)}")
    return JSONResponse(_model(name, is_adapter, upstream))


def _model(name: str, is_adapter: bool, upstream: Upstream) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "lorakeet",
        "root": name if is_adapter else upstream.server.model,  # vLLM gives an adapter's path, which is private here.
        "parent": upstream.base_model if is_adapter else None,
        "max_model_len": upstream.server.max_context_tokens or None,
    }
