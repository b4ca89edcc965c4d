"""Whom to preempt, so that no tenant keeps more than its weighted share of rows, pages or adapter memory.

Spare capacity goes to whoever wants it. These rules take it back, and only while the loser stays ahead of the gainer.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from lorakeet.scheduler.policy.request import Request

MARGIN = 1.05  # Memory in use keeps changing, so without one, tenants near their shares would trade all the time.
ROWS_AT_ONCE = 16


class TenantUsage:
    """What each tenant's running requests hold, by one measure."""

    def __init__(self, running: Sequence[Request], measure: Callable[[Request], int]) -> None:
        self.held: Counter[str] = Counter()
        self._measure = measure
        self._requests: defaultdict[str, list[Request]] = defaultdict(list)  # oldest first
        for request in running:
            self.held[request.tenant] += measure(request)
            self._requests[request.tenant].append(request)

    def share(self, request: Request, more: int = 0) -> float:
        return (self.held[request.tenant] + more) / request.weight

    def heaviest(self) -> Request | None:
        """The newest request of the tenant with the largest share, among those that would keep one."""
        newest = (requests[-1] for requests in self._requests.values() if len(requests) > 1)
        return max(newest, key=self.share, default=None)

    def take_for(self, claimant: Request, need: int, margin: float = MARGIN) -> Request | None:
        """A request that should give way to one that needs `need`. It is no longer counted."""
        victim = self.heaviest()
        if victim is None or victim.tenant == claimant.tenant:
            return None
        amount = self._measure(victim)
        shut_out = not self.held[claimant.tenant] and self.held[victim.tenant] - amount >= need
        if not shut_out and self.share(victim, -amount) < margin * self.share(claimant, need):
            return None
        self.held[victim.tenant] -= amount
        return self._requests[victim.tenant].pop()


def trade_rows(running: Sequence[Request], lanes: Mapping[str, Sequence[Request]]) -> list[tuple[Request, Request]]:
    """With every row taken: pairs of a waiting request and the running one that gives its row up."""
    rows, trades, claimed = TenantUsage(running, lambda _: 1), list[tuple[Request, Request]](), Counter[str]()
    while len(trades) < ROWS_AT_ONCE and rows.heaviest():
        heads = (lane[claimed[tenant]] for tenant, lane in lanes.items() if claimed[tenant] < len(lane))
        claimant = min(heads, key=rows.share, default=None)
        if claimant is None or (victim := rows.take_for(claimant, 1, margin=1)) is None:
            break
        trades.append((claimant, victim))
        claimed[claimant.tenant] += 1
        rows.held[claimant.tenant] += 1
    return trades


def yield_pages(pages: TenantUsage, claimant: Request, need: int, short: int) -> list[Request]:
    """Enough requests to free `short` pages, or none."""
    victims: list[Request] = []
    while short > 0 and (victim := pages.take_for(claimant, need)):
        victims.append(victim)
        short -= len(victim.pages)
    return victims if short <= 0 else []


def hoarded_adapters(running: Sequence[Request]) -> set[str]:
    """Those of the tenant whose adapters take the most of the pool, for its weight."""
    sizes: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for request in running:
        if request.adapter:
            sizes[request.tenant][request.adapter.digest] = request.adapter.size / request.weight
    return set(max((own for own in sizes.values() if len(own) > 1), key=lambda own: sum(own.values()), default=()))


def yield_adapters(running: Sequence[Request], claimant: Request, draining: Collection[str]) -> list[Request]:
    """All users of the adapters that must leave for the claimant's, or none."""
    assert claimant.adapter
    victims, kept = [], defaultdict[str, dict[str, int]](dict)
    for request in running:
        if request.adapter and request.adapter.digest in draining:
            victims.append(request)
        elif request.adapter:
            kept[request.tenant][request.adapter.digest] = request.adapter.size

    def is_fair(victim: Request) -> bool:
        theirs, ours = (sum(kept[request.tenant].values()) for request in (victim, claimant))
        shut_out = not ours and len(kept[victim.tenant]) > 0
        return shut_out or theirs / victim.weight >= MARGIN * (ours + size) / claimant.weight

    size = claimant.adapter.size
    return victims if all(map(is_fair, victims)) else []
