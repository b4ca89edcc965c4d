"""When a request reached each stage, and how its time divides among them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(slots=True)
class Timeline:
    """The times are those of `time.monotonic`."""

    opened_at: float = field(default_factory=time.monotonic)
    started_at: float | None = None  # when it first had a seat, with its adapter on the device
    first_token_at: float | None = None
    last_token_at: float | None = None
    copy_seconds: float = 0  # that it waited, before it started, for its adapter to reach a GPU
    cold_loads: int = 0  # copies of its adapter into a pool that it caused

    def note_seat(self) -> None:
        if self.started_at is None:
            self.started_at = time.monotonic()

    def note_copy_end(self) -> None:
        if self.started_at is not None and self.first_token_at is None:
            now = time.monotonic()
            self.copy_seconds += now - self.started_at
            self.started_at = now


class Stages(NamedTuple):
    """Seconds, which add up to a call's whole time."""

    load: float
    queue: float
    prompt: float
    decode: float


def divide(timelines: Sequence[Timeline], opened_at: float, read_seconds: float) -> Stages:
    """Divides a call's time until now. `read_seconds` is how long it waited for its adapter to be in host memory."""
    now = time.monotonic()
    started_at = min((timeline.started_at or now for timeline in timelines), default=now)
    first_token_at = max((timeline.first_token_at or now for timeline in timelines), default=now)
    load = read_seconds + max((timeline.copy_seconds for timeline in timelines), default=0)
    return Stages(
        load=load,
        queue=max(0, started_at - opened_at - load),
        prompt=first_token_at - started_at,
        decode=now - first_token_at,
    )
