"""The routes of vLLM's that reinforcement-learning trainers call."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from lorakeet.clients.gateway.errors import BadRequestError
from lorakeet.clients.gateway.upstream import Upstream
from lorakeet.common.config import LOGPROBS_MODES, MAX_RANK, MAX_SLOTS
from lorakeet.protos import inference_pb2 as pb


async def server_info(request: Request) -> Response:
    """Has the few entries of vLLM's config that trainers read."""
    server: pb.GetServerInfoResponse = request.state.visit.server
    config = {
        "model_config": {
            "model": server.model,
            "dtype": f"torch.{server.dtype}",
            "max_model_len": server.max_context_tokens,
            "logprobs_mode": LOGPROBS_MODES[server.processed_logprobs],
            "return_sampling_mask": False,
        },
        "lora_config": {"max_lora_rank": MAX_RANK, "max_loras": MAX_SLOTS},
        "parallel_config": {"data_parallel_size": 1},  # One load reaches every replica.
    }
    return JSONResponse({"vllm_config": config})


async def pause(request: Request) -> Response:
    """`clear_cache` may have any value, since a cached prefix is named by its adapter's digest and is never stale."""
    options = request.query_params
    if options.get("mode", "keep") != "keep":
        raise BadRequestError("mode", "mode must be keep, which freezes the open requests")
    if options.get("wait_for_inflight_requests", "false").lower() != "false":
        raise BadRequestError("wait_for_inflight_requests", "a pause freezes the open requests, and cannot await them")
    await Upstream(request.state.visit).pause()
    return JSONResponse({"status": "paused"})


async def resume(request: Request) -> Response:
    await Upstream(request.state.visit).resume()
    return JSONResponse({"status": "resumed"})


async def is_paused(request: Request) -> Response:
    return JSONResponse({"is_paused": request.state.visit.server.paused})


ROUTES = [
    Route("/server_info", server_info),
    Route("/pause", pause, methods=["POST"]),
    Route("/resume", resume, methods=["POST"]),
    Route("/is_paused", is_paused),
]
