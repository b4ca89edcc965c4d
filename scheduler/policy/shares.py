"""Chooses whom to preempt, so that no tenant keeps more than its weighted share of rows, pages or adapter memory.

Spare capacity goes to whoever wants it. These rules take it back, but only while the victim's tenant keeps a larger
share than the preemptor's gets, or to let in a tenant that has nothing.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from lorakeet.scheduler.policy.request import Request

# Memory in use keeps changing, so without a margin, tenants near their shares would preempt each other all the time.
MEMORY_MARGIN = 1.05
MAX_ROW_PREEMPTIONS = 16  # in one step


class Preemption(NamedTuple):
    """Running requests that should go back to the queue, to make room for a waiting one."""

    preemptor: Request
    victims: list[Request]


class TenantUsage:
    """How much of one resource each tenant's running requests hold. A tenant's share is that amount over its weight."""

    def __init__(self, running: Sequence[Request], measure: Callable[[Request], int]) -> None:
        self.held: Counter[str] = Counter()  # by tenant
        self._measure = measure
        self._requests: defaultdict[str, list[Request]] = defaultdict(list)  # by tenant, oldest first
        for request in running:
            self.held[request.tenant] += measure(request)
            self._requests[request.tenant].append(request)

    def share(self, request: Request, change: int = 0) -> float:
        """Returns the share of a request's tenant, if what it holds changed by `change`."""
        return (self.held[request.tenant] + change) / request.weight

    def newest_of_heaviest_tenant(self) -> Request | None:
        """Returns the newest request of the tenant with the largest share, among the tenants that have several."""
        newest = (requests[-1] for requests in self._requests.values() if len(requests) > 1)
        return max(newest, key=self.share, default=None)

    def pop_victim(self, preemptor: Request, need: int, margin: float) -> Request | None:
        """Returns a request that may fairly be preempted for one that needs `need`, and stops counting it."""
        victim = self.newest_of_heaviest_tenant()
        if victim is None or victim.tenant == preemptor.tenant:
            return None
        freed = self._measure(victim)
        victim_keeps = self.held[victim.tenant] - freed
        is_starved = self.held[preemptor.tenant] == 0 and victim_keeps >= need
        victim_stays_ahead = self.share(victim, change=-freed) >= margin * self.share(preemptor, change=need)
        if not (is_starved or victim_stays_ahead):
            return None
        self.held[victim.tenant] = victim_keeps
        return self._requests[victim.tenant].pop()


def page_usage(running: Sequence[Request]) -> TenantUsage:
    return TenantUsage(running, _count_pages)


def preemptions_for_rows(running: Sequence[Request], waiting: Mapping[str, Sequence[Request]]) -> list[Preemption]:
    """With every row taken, pairs waiting requests, which are given by tenant, with those whose rows they deserve."""
    usage = TenantUsage(running, measure=lambda _: 1)
    served: Counter[str] = Counter()  # by tenant: how many of its waiting requests have a victim
    preemptions: list[Preemption] = []
    while len(preemptions) < MAX_ROW_PREEMPTIONS:
        if usage.newest_of_heaviest_tenant() is None:
            break
        next_in_line = (queue[served[tenant]] for tenant, queue in waiting.items() if served[tenant] < len(queue))
        preemptor = min(next_in_line, key=usage.share, default=None)
        if preemptor is None:
            break
        victim = usage.pop_victim(preemptor, need=1, margin=1)
        if victim is None:
            break
        preemptions.append(Preemption(preemptor, [victim]))
        served[preemptor.tenant] += 1
        usage.held[preemptor.tenant] += 1
    return preemptions


def victims_for_pages(running: Sequence[Request], preemptor: Request, need: int, shortfall: int) -> list[Request]:
    """Returns requests that hold `shortfall` pages between them, or none if it is not fair to take that many."""
    usage = page_usage(running)
    victims = []
    while shortfall > 0:
        victim = usage.pop_victim(preemptor, need, MEMORY_MARGIN)
        if victim is None:
            return []
        victims.append(victim)
        shortfall -= _count_pages(victim)
    return victims


def victims_for_adapter(running: Sequence[Request], preemptor: Request, draining: Collection[str]) -> list[Request]:
    """Returns all users of the draining adapters, or none if preempting any one of them is not fair."""
    assert preemptor.adapter
    victims = []
    kept: defaultdict[str, dict[str, int]] = defaultdict(dict)  # by tenant and digest: the other adapters' sizes
    for request in running:
        if request.adapter is None:
            continue
        if request.adapter.digest in draining:
            victims.append(request)
        else:
            kept[request.tenant][request.adapter.digest] = request.adapter.size

    preemptor_holds = sum(kept[preemptor.tenant].values())
    share_to_match = MEMORY_MARGIN * (preemptor_holds + preemptor.adapter.size) / preemptor.weight
    for victim in victims:
        kept_sizes = kept[victim.tenant].values()
        is_starved = preemptor_holds == 0 and len(kept_sizes) > 0
        victim_stays_ahead = sum(kept_sizes) / victim.weight >= share_to_match
        if not (is_starved or victim_stays_ahead):
            return []
    return victims


def adapters_of_heaviest_tenant(running: Sequence[Request]) -> set[str]:
    """Returns the digests of the tenant with the largest share of the pool, among those that use several adapters."""
    shares: defaultdict[str, dict[str, float]] = defaultdict(dict)  # by tenant and digest
    for request in running:
        if request.adapter:
            shares[request.tenant][request.adapter.digest] = request.adapter.size / request.weight
    candidates = [by_digest for by_digest in shares.values() if len(by_digest) > 1]
    if not candidates:
        return set()
    heaviest = max(candidates, key=lambda by_digest: sum(by_digest.values()))
    return set(heaviest)


def _count_pages(request: Request) -> int:
    assert request.seat is not None
    return sum(len(table.pages) for table in request.seat.tables)
