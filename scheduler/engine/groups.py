"""Gathers executors into groups, each of which runs one replica. The loss of one member ends its whole group."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from lorakeet.common.config import SchedulerConfig
from lorakeet.common.errors import RefusedExecutorError
from lorakeet.link import wire
from lorakeet.link.plan import Copied, Masks, Plan, Result
from lorakeet.protos import executor_pb2 as pb
from lorakeet.protos.inference_pb2 import ExecutorInfo
from lorakeet.scheduler.engine.engine import Engine
from lorakeet.scheduler.engine.replica import Replica
from lorakeet.scheduler.engine.stats import Stats

log = logging.getLogger(__name__)

# An executor that is loading gets this many times --executor-timeout, since a library may hold its interpreter.
LOADING_TIMEOUT_FACTOR = 6


@dataclass(eq=False)
class Member:
    """An executor that has joined."""

    join: pb.Join
    outbox: asyncio.Queue[Plan | Masks | pb.AttachResponse] = field(default_factory=asyncio.Queue)
    dismissed: asyncio.Event = field(default_factory=asyncio.Event)
    group: "Group | None" = None  # None until enough peers have joined
    rank: int = 0
    capacity: pb.Capacity | None = None  # None until it has loaded the model
    silent_seconds: float = 0


@dataclass(eq=False)
class Group:
    members: list[Member]  # by rank
    replica: Replica | None = None  # None until every member has loaded the model
    results: defaultdict[int, dict[int, Result]] = field(default_factory=lambda: defaultdict(dict))  # by step and rank
    copies: defaultdict[int, list[Copied]] = field(default_factory=lambda: defaultdict(list))  # answers, by slot
    stalled_seconds: float = 0  # without an answer to a plan
    copy_seconds: float = 0  # without the end of a copy

    def send(self, message: Plan | Masks | pb.AttachResponse) -> None:
        for member in self.members:
            member.outbox.put_nowait(message)

    def dismiss(self) -> None:
        for member in self.members:
            member.dismissed.set()


class Groups:
    def __init__(self, config: SchedulerConfig, engine: Engine, stats: Stats) -> None:
        self.on_hang: Callable[[pb.Join], None] = lambda _: None  # called for each executor that is given up on
        self._config = config
        self._engine = engine
        self._stats = stats
        self._group_size = config.tensor_parallel * config.pipeline_parallel
        self._members: list[Member] = []
        self._is_open = False
        self._is_stopping = False

    def join(self, join: pb.Join) -> Member:
        """Takes in an executor. The one that completes a group makes all its members start loading."""
        if join.rank >= self._group_size:
            raise RefusedExecutorError(f"its rank is {join.rank}, and a replica has {self._group_size} executors")
        if join.group:
            for peer in self._ungrouped(join.group):
                if peer.join.rank == join.rank:  # The newcomer is this executor, started again.
                    self.leave(peer)
        member = Member(join)
        self._members.append(member)

        members = self._ungrouped(join.group)
        missing = self._group_size - len(members)
        if missing > 0:
            log.info("Executor %d on %r waits for %d more.", join.pid, join.host, missing)
        else:
            self._form_group(members)
        return member

    def receive(self, member: Member, message: pb.AttachRequest) -> None:
        member.silent_seconds = 0
        group = member.group
        if group is None or member.dismissed.is_set():
            return
        if message.HasField("capacity"):
            member.capacity = message.capacity
            if all(peer.capacity for peer in group.members):
                self._start_replica(group)
        elif message.leave:
            self._drain(group, member)
        elif message.HasField("result"):
            self._collect_result(group, member, wire.decode_result(message.result))
        elif message.HasField("copied"):
            self._collect_copy(group, wire.decode_copied(message.copied))

    def leave(self, member: Member) -> None:
        """Forgets an executor whose link has ended, and dismisses the rest of its group."""
        if member not in self._members:
            return
        was_expected = self._is_stopping or member.dismissed.is_set()
        group = member.group or Group([member])
        self._members = [peer for peer in self._members if peer not in group.members]
        group.dismiss()

        replica = group.replica
        if replica is None:
            return
        if not was_expected:
            log.error("Executor %d on %r was lost. Its requests will be replayed.", member.join.pid, member.join.host)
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
        for member in self._members.copy():
            self.leave(member)

    def tick(self, seconds: float) -> None:
        """Gives up on executors that hang. Time is counted in ticks, so the scheduler's own pauses do not count."""
        for member in self._members.copy():
            group = member.group
            member.silent_seconds += seconds
            if group and group.replica and member.rank == 0:
                if group.replica.planner.pending_plans:
                    group.stalled_seconds += seconds
                else:
                    group.stalled_seconds = 0
                if group.replica.planner.memory.lora.copying:
                    group.copy_seconds += seconds

            if member.silent_seconds > self._silence_limit(member):
                self._give_up_on([member], "has been silent past --executor-timeout")
            elif group and group.stalled_seconds > self._config.step_timeout:
                self._give_up_on(group.members, "has run one step past --step-timeout")
            elif group and group.copy_seconds > self._config.step_timeout:
                self._give_up_on(group.members, "has copied one adapter past --step-timeout")

    def _ungrouped(self, group_name: str) -> list[Member]:
        """Returns the members that wait to form a group of this name."""
        return [member for member in self._members if member.group is None and member.join.group == group_name]

    def _form_group(self, members: list[Member]) -> None:
        # Ranks of one stage talk the most, so those of one host go together.
        group = Group(sorted(members, key=lambda member: (member.join.rank, member.join.host)))
        rendezvous = group.members[0].join.rendezvous
        for rank, member in enumerate(group.members):
            member.group = group
            member.rank = rank
            neighbours = self._count_neighbours(member, group)
            assignment = pb.Assignment(rank=rank, rendezvous=rendezvous, neighbours=neighbours)
            member.outbox.put_nowait(pb.AttachResponse(assignment=assignment))

    def _count_neighbours(self, member: Member, group: Group) -> int:
        """Counts the executors that are expected on a member's host, itself included."""
        on_its_host = [peer for peer in group.members if peer.join.host == member.join.host]
        if member.join.shares_memory:  # It is on the scheduler's host, and so are the other replicas.
            return len(on_its_host) * self._config.replicas
        return len(on_its_host)

    def _start_replica(self, group: Group) -> None:
        infos = []
        for member in group.members:
            info = _describe(member)
            infos.append(info)
            note = "" if member.join.shares_memory else " It gets tensors over gRPC, since it shares no memory."
            log.info("Executor %d is ready on %s, with the %s kernels.%s", info.pid, info.device, info.kernels, note)
        last_member = group.members[-1]
        assert last_member.capacity
        capacity = wire.decode_capacity(last_member.capacity)
        group.replica = self._engine.attach(infos, capacity, send=group.send, dismiss=group.dismiss)
        if self._is_open:
            group.send(pb.AttachResponse(serving=True))

    def _drain(self, group: Group, member: Member) -> None:
        """Lets a group go at the wish of one member, once it has no requests."""
        if group.replica is None:
            group.dismiss()
            return
        log.info("Executor %d is leaving once its replica's requests have finished.", member.join.pid)
        self._engine.drain(group.replica)

    def _collect_result(self, group: Group, member: Member, result: Result) -> None:
        """Passes a step's result on once every rank has answered, since each may be reading its shared memory."""
        if group.replica is None:
            return
        self._stats.events["late_compiles"] += result.late_compiles
        by_rank = group.results[result.step]
        by_rank[member.rank] = result
        if len(by_rank) < self._group_size:
            return
        del group.results[result.step]
        group.stalled_seconds = 0
        sampling_rank = self._group_size - self._config.tensor_parallel  # the first of the last stage
        self._engine.receive(group.replica, by_rank[sampling_rank])

    def _collect_copy(self, group: Group, copied: Copied) -> None:
        """Passes the end of a copy on once every rank has reported it. It has failed if it failed on any."""
        if group.replica is None:
            return
        answers = group.copies[copied.slot]
        answers.append(copied)
        if len(answers) < self._group_size:
            return
        del group.copies[copied.slot]
        group.copy_seconds = 0
        first_failure = next((answer for answer in answers if answer.failure), None)
        self._engine.end_copy(group.replica, first_failure or copied)

    def _silence_limit(self, member: Member) -> float:
        if member.capacity is None:
            return self._config.executor_timeout * LOADING_TIMEOUT_FACTOR
        return self._config.executor_timeout

    def _give_up_on(self, members: list[Member], cause: str) -> None:
        first = members[0]
        if first not in self._members:  # Its group has just been given up on.
            return
        log.error("Executor %d %s.", first.join.pid, cause)
        self.leave(first)
        for member in members:
            self.on_hang(member.join)


def _describe(member: Member) -> ExecutorInfo:
    assert member.capacity
    return ExecutorInfo(
        host=member.join.host,
        pid=member.join.pid,
        rank=member.rank,
        device=member.capacity.device,
        kernels=member.capacity.kernels,
    )
