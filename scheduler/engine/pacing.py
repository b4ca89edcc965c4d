"""Decides when each stream sends its next message.

A message costs several times what a token does. So when tokens come too fast, streams wait in line, and each sends all
that it has when its turn comes. Each step gives only some of them a turn, which also keeps the next plan from waiting.
"""

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from itertools import takewhile
from math import ceil

from lorakeet.scheduler.engine.streams import Stream

FREE_RATE = 4000  # messages a second. While tokens come no faster than this, each is sent at once.
FREE_BURST = 400  # messages
ROUND_SECONDS = 0.028  # Past that rate, turns come so that every stream has one in about this time.
# A round takes at least this many steps. Otherwise a scheduler that fell behind would send a message for every token,
# and so stay behind.
ROUND_STEPS = 4
QUIET_SECONDS = 0.01  # Turns are given after each step, and after this long without one.


class Pacer:
    def __init__(self, flush: Callable[[Stream], None]) -> None:
        self._flush = flush
        # The streams that have outputs, oldest first, each with the last time that turns were given before it lined up.
        self._line: OrderedDict[Stream, float] = OrderedDict()
        self._free_turns: float = FREE_BURST
        self._turn_times = deque([time.monotonic()] * ROUND_STEPS, maxlen=ROUND_STEPS)
        self._timer: asyncio.TimerHandle | None = None

    def line_up(self, stream: Stream) -> None:
        """Has a stream wait for its turn. One that is waiting keeps its place."""
        self._line.setdefault(stream, self._turn_times[-1])

    def send_now(self, stream: Stream) -> None:
        self._line.pop(stream, None)
        if stream.held:
            self._flush(stream)

    def give_turns(self, running: int) -> None:
        """Flushes the streams whose turn has come. `running` counts the requests that share a round."""
        now = time.monotonic()
        for _turn in range(self._take_turns(now, running)):
            stream, _ = self._line.popitem(last=False)
            self._flush(stream)
        self._turn_times.append(now)

        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._line:
            self._timer = asyncio.get_running_loop().call_later(QUIET_SECONDS, self.give_turns, running)

    def _take_turns(self, now: float, running: int) -> int:
        elapsed = now - self._turn_times[-1]
        waiting = len(self._line)

        free_turns = min(self._free_turns + FREE_RATE * elapsed, FREE_BURST)
        share = min(elapsed / ROUND_SECONDS, 1 / ROUND_STEPS)
        due_turns = ceil(share * max(running, waiting))
        turns = min(waiting, max(int(free_turns), due_turns, self._count_overdue(now)))
        self._free_turns = max(0, free_turns - turns)
        return turns

    def _count_overdue(self, now: float) -> int:
        """Counts the streams that have waited a whole round. Shares alone leave some, as steps and streams vary."""
        round_start = min(self._turn_times[0], now - ROUND_SECONDS)
        return sum(1 for _ in takewhile(lambda since: since <= round_start, self._line.values()))
