"""Chooses a replica for a request, by load, by adapter residency and by cached prefix.

Every cost is counted in requests: a replica with one request more costs one more.
"""

import math
from collections.abc import Sequence
from itertools import islice

from lorakeet.scheduler.policy.planner import Planner
from lorakeet.scheduler.policy.request import Request

# An adapter spreads to another replica once its own are busier than that one by the cost of a miss.
MISS_COST = 2
MISS_COST_PER_REQUEST = 1.0  # on the least busy replica
CACHED_TOKENS_PER_REQUEST = 64  # A cached prefix of this length is worth one request.
SHORT_QUEUE_SHARE = 1 / 8  # of a replica's rows. Only a replica with nothing to do steals from so short a queue.


def load_of(planner: Planner) -> int:
    return len(planner.running) + len(planner.waiting)


def can_serve(planner: Planner, request: Request) -> bool:
    if request.prompt_length + request.max_tokens > planner.capacity.max_context:
        return False
    return request.adapter is None or planner.memory.lora.can_ever_hold(request.adapter)


def choose(planners: Sequence[Planner], request: Request) -> int | None:
    """Returns the index of the cheapest planner that can serve a request, or None if none can."""
    if len(planners) == 1:  # With nothing to compare, the prompt need not be hashed yet.
        return 0 if can_serve(planners[0], request) else None

    loads = [load_of(planner) for planner in planners]
    miss_cost = MISS_COST + MISS_COST_PER_REQUEST * min(loads, default=0)
    least_busy_first = sorted(range(len(planners)), key=loads.__getitem__)
    best_index = None
    best_cost = math.inf
    for index in least_busy_first:
        lowest_possible_cost = loads[index] - miss_cost
        if lowest_possible_cost > best_cost:
            break
        planner = planners[index]
        cost = loads[index] + _cache_cost(planner, request, miss_cost)
        if cost < best_cost and can_serve(planner, request):
            best_index = index
            best_cost = cost
    return best_index


def requests_to_steal(thief: Planner, busiest: Planner) -> list[Request]:
    """Picks waiting requests from the back of the busiest planner's queue, enough to even out the two loads."""
    queue_is_short = len(busiest.waiting) <= SHORT_QUEUE_SHARE * busiest.capacity.rows
    if thief.running and queue_is_short:
        return []
    excess = max(0, load_of(busiest) - load_of(thief)) // 2
    last_first = reversed(list(busiest.waiting))
    movable = (request for request in last_first if request.seat is None and can_serve(thief, request))
    return list(islice(movable, excess))


def _cache_cost(planner: Planner, request: Request, miss_cost: float) -> float:
    """Charges for an adapter that must be loaded, or gives a discount of at most as much for a cached prefix."""
    adapter = request.adapter
    if adapter and adapter.digest not in planner.memory.lora.tier:
        if adapter.digest in planner.waiting.wanted_adapters:  # It will be loaded anyway.
            return 0
        return miss_cost
    cached_tokens = planner.memory.prefixes.find(request).length * planner.capacity.kv_page_tokens
    return -min(miss_cost, cached_tokens / CACHED_TOKENS_PER_REQUEST)
