"""Chooses a replica for a request, by load, by adapter residency and by cached prefix."""

from collections.abc import Sequence

from lorakeet.scheduler.policy.planner import Planner
from lorakeet.scheduler.policy.request import Request

# Costs are counted in requests. An adapter spreads once its replicas are busier than others by the cost of a load.
LOAD_COST, LOAD_COST_SHARE = 2, 1.0
TOKENS_FOR_A_REQUEST = 64  # of a cached prefix


def load_of(planner: Planner) -> int:
    return len(planner.running) + len(planner.waiting)


def can_serve(planner: Planner, request: Request) -> bool:
    fits = request.prompt_length + request.max_tokens <= planner.capacity.max_context
    return fits and (request.adapter is None or planner.lora.can_ever_hold(request.adapter))


def choose(planners: Sequence[Planner], request: Request) -> int | None:
    """The index of the cheapest that can serve it."""
    loads = [load_of(planner) for planner in planners]
    miss = LOAD_COST + LOAD_COST_SHARE * min(loads, default=0)
    digest, best, choice = request.adapter.digest if request.adapter else "", float("inf"), None
    for index in sorted(range(len(planners)), key=loads.__getitem__):
        planner, cost = planners[index], float(loads[index])
        if cost - miss > best:
            break
        if digest and digest not in planner.lora.tier:
            cost += miss * (digest not in planner.waiting.adapters)
        elif len(planners) > 1:
            cached = len(planner.prefixes.find(request)) * planner.capacity.kv_page_tokens
            cost -= min(miss, cached / TOKENS_FOR_A_REQUEST)
        if cost < best and can_serve(planner, request):
            best, choice = cost, index
    return choice
