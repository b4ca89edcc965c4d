"""Finds a request that crashes executors.

A request that was part of several crashes is quarantined: it runs only in steps of its own. If those crash too, it
fails. If they go well for long enough, its crashes are forgotten.
"""

from collections.abc import Collection

from lorakeet.scheduler.policy.request import Crashes, Request

QUARANTINE_AFTER = 2  # crashes that it was part of
FAIL_AFTER = 2  # crashes in steps that it had to itself
CLEAR_AFTER = 8  # steps that went well, since its last crash


def is_quarantined(request: Request) -> bool:
    return request.crashes.total >= QUARANTINE_AFTER


def record_crash(requests: Collection[Request]) -> list[Request]:
    """Takes the requests in the pending plans of an executor that was lost, and returns those that must fail."""
    for request in requests:
        if len(requests) == 1 and is_quarantined(request):
            request.crashes.solo += 1
        request.crashes.total += 1
        request.crashes.steps_until_cleared = CLEAR_AFTER
    return [request for request in requests if request.crashes.solo >= FAIL_AFTER]


def record_clean_step(request: Request) -> None:
    """Counts a step that gave the request a new token. Running again what it had already run proves nothing."""
    request.crashes.steps_until_cleared -= 1
    if request.crashes.steps_until_cleared == 0:
        request.crashes = Crashes()
