"""Finds the request that kills executors, by giving each suspect steps of its own."""

from collections.abc import Sequence

from lorakeet.scheduler.policy.request import Request

SUSPECT_AFTER = 2  # crashes that it was part of
GUILTY_AFTER = 2  # crashes that it had to itself
CLEARED_AFTER = 8  # steps that went well, since its last crash


def blame(present: Sequence[Request]) -> list[Request]:
    """Takes the requests in the unanswered plans of an executor that was lost, and returns those that must fail."""
    for request in present:
        request.lone_crashes += is_suspect(request) and len(present) == 1
        request.crashes, request.probation = request.crashes + 1, CLEARED_AFTER
    return [request for request in present if request.lone_crashes >= GUILTY_AFTER]


def is_suspect(request: Request) -> bool:
    return request.crashes >= SUSPECT_AFTER


def credit(request: Request) -> None:
    """For a new token. Running again what it had already run proves nothing."""
    request.probation -= 1
    if not request.probation:
        request.crashes = request.lone_crashes = 0
