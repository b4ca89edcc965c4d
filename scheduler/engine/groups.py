"""Gathers executors into replicas. A replica lives and dies whole."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from lorakeet.common.config import SchedulerConfig
from lorakeet.common.errors import RefusedExecutorError
from lorakeet.link import wire
from lorakeet.link.plan import Plan, Result
from lorakeet.protos import executor_pb2 as pb
from lorakeet.protos.inference_pb2 import ExecutorInfo
from lorakeet.scheduler.engine.engine import Engine
from lorakeet.scheduler.engine.replica import Replica
from lorakeet.scheduler.engine.stats import Stats

log = logging.getLogger(__name__)

LOADING_PATIENCE = 6  # times --executor-timeout: a library may hold the interpreter while it loads


@dataclass(eq=False)
class Member:
    join: pb.Join
    outbox: asyncio.Queue[Plan | pb.AttachResponse] = field(default_factory=asyncio.Queue)
    dismissed: asyncio.Event = field(default_factory=asyncio.Event)
    group: "Group | None" = None
    rank: int = 0
    report: pb.Capacity | None = None
    silence: float = 0  # seconds


@dataclass(eq=False)
class Group:
    members: list[Member]
    replica: Replica | None = None
    answers: defaultdict[int, dict[int, Result]] = field(default_factory=lambda: defaultdict(dict))  # by step and rank
    stalled: float = 0  # seconds without an answer to a plan

    def send(self, message: Plan | pb.AttachResponse) -> None:
        for member in self.members:
            member.outbox.put_nowait(message)

    def dismiss(self) -> None:
        for member in self.members:
            member.dismissed.set()


class Groups:
    def __init__(self, config: SchedulerConfig, engine: Engine, stats: Stats) -> None:
        self.on_hang: Callable[[pb.Join], None] = lambda _: None
        self._config, self._engine, self._stats = config, engine, stats
        self._size = config.tensor_parallel * config.pipeline_parallel
        self._members: list[Member] = []
        self._is_open = self._is_stopping = False

    def join(self, join: pb.Join) -> Member:
        peers = [peer for peer in self._members if not peer.group and peer.join.group == join.group]
        if join.rank >= self._size:
            raise RefusedExecutorError(f"its rank is {join.rank}, and a replica has {self._size} executors")
        for stale in [peer for peer in peers if join.group and peer.join.rank == join.rank]:  # It has started again.
            peers.remove(stale)
            self.leave(stale)
        self._members.append(member := Member(join))
        if len(members := [*peers, member]) < self._size:
            log.info("Executor %d on %r waits for %d more.", join.pid, join.host, self._size - len(members))
            return member
        # Ranks of one stage talk the most, so those of one host go together.
        group = Group(sorted(members, key=lambda peer: (peer.join.rank, peer.join.host)))
        for rank, peer in enumerate(group.members):
            peer.group, peer.rank = group, rank
            neighbours = sum(other.join.host == peer.join.host for other in members)
            neighbours *= self._config.replicas if peer.join.shares_memory else 1
            assignment = pb.Assignment(rank=rank, rendezvous=group.members[0].join.rendezvous, neighbours=neighbours)
            peer.outbox.put_nowait(pb.AttachResponse(assignment=assignment))
        return member

    def receive(self, member: Member, message: pb.AttachRequest) -> None:
        member.silence = 0
        if (group := member.group) is None or member.dismissed.is_set():
            return
        if message.HasField("capacity"):
            member.report = message.capacity
            if all(peer.report for peer in group.members):
                self._start(group)
        elif message.leave and group.replica:
            log.info("Executor %d is leaving once its replica's requests have finished.", member.join.pid)
            self._engine.drain(group.replica)
        elif message.leave:
            group.dismiss()
        elif message.HasField("result") and group.replica:
            # Every rank answers, since each may still be reading the plan's shared memory.
            (answers := group.answers[step := message.result.step])[member.rank] = wire.decode_result(message.result)
            if len(answers) == self._size:
                group.stalled = 0
                self._engine.receive(group.replica, group.answers.pop(step)[self._size - self._config.tensor_parallel])

    def leave(self, member: Member) -> None:
        if member not in self._members:
            return
        group = member.group or Group([member])
        self._members = [peer for peer in self._members if peer not in group.members]
        expected = self._is_stopping or member.dismissed.is_set()
        group.dismiss()
        if replica := group.replica:
            if not expected:
                log.error(
                    "Executor %d on %r was lost. Its requests will be replayed.", member.join.pid, member.join.host
                )
                self._stats.events["executor_restarts"] += 1
            group.replica = None
            self._engine.detach(replica)

    def open(self) -> None:
        """Tells the executors that requests can now reach them."""
        self._is_open = True
        for member in self._members:
            if member.group and member.group.replica:
                member.outbox.put_nowait(pb.AttachResponse(serving=True))

    def stop(self) -> None:
        self._is_stopping = True
        for member in self._members[:]:
            self.leave(member)

    def tick(self, seconds: float) -> None:
        """Time is counted in ticks, so that a pause of the scheduler's own is not held against anyone."""
        for member in self._members[:]:
            group, member.silence = member.group, member.silence + seconds
            if group and group.replica and member.rank == 0:
                group.stalled = group.stalled + seconds if group.replica.planner.flights else 0
            if member.silence > self._config.executor_timeout * (1 if member.report else LOADING_PATIENCE):
                self._give_up_on([member], "has been silent past --executor-timeout")
            elif group and group.stalled > self._config.step_timeout:
                self._give_up_on(group.members, "has run one step past --step-timeout")

    def _give_up_on(self, members: list[Member], cause: str) -> None:
        if members[0] in self._members:
            log.error("Executor %d %s.", members[0].join.pid, cause)
            self.leave(members[0])
            for member in members:
                self.on_hang(member.join)

    def _start(self, group: Group) -> None:
        infos = []
        for member in group.members:
            assert member.report
            where = {"host": member.join.host, "pid": member.join.pid, "rank": member.rank}
            infos.append(info := ExecutorInfo(**where, device=member.report.device, kernels=member.report.kernels))  # type: ignore[arg-type]
            route = "" if member.join.shares_memory else " It gets tensors over gRPC, since it shares no memory."
            log.info("Executor %d is ready on %s, with the %s kernels.%s", info.pid, info.device, info.kernels, route)
            capacity = wire.decode_capacity(member.report)
        group.replica = self._engine.attach(infos, capacity, group.send, group.dismiss)
        if self._is_open:
            group.send(pb.AttachResponse(serving=True))
