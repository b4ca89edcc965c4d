"""The server's state at one moment, as GetServerInfo reports it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil

from lorakeet import __version__
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.engine.engine import Engine
from lorakeet.scheduler.engine.replica import Replica
from lorakeet.scheduler.engine.stats import Stats
from lorakeet.scheduler.services.gate import Gate
from lorakeet.scheduler.services.tracing import Tracing


@dataclass(frozen=True)
class Overview:
    model: str
    served_names: Sequence[str]
    engine: Engine
    gate: Gate
    stats: Stats
    tracing: Tracing | None = None
    dtype: str = ""
    processed_logprobs: bool = False  # by default

    def describe(self) -> pb.GetServerInfoResponse:
        info = pb.GetServerInfoResponse(
            version=__version__,
            model=self.model,
            served_model_names=self.served_names or [self.model],
            prompt_tokens=self.stats.prompt_tokens.total(),
            generated_tokens=self.stats.generated_tokens.total(),
            executor_restarts=self.stats.events["executor_restarts"],
            dtype=self.dtype,
            processed_logprobs=self.processed_logprobs,
            paused=self.engine.is_paused,
        )
        for index, replica in enumerate(self.engine.replicas):
            for executor in replica.executors:
                info.executors.append(executor)  # It appends a copy.
                info.executors[-1].replica = index
            info.replicas.append(_describe_replica(replica))
            info.max_context_tokens = max(info.max_context_tokens, replica.planner.capacity.max_context)
            info.running_requests += len(replica.planner.running)
        # A request also waits outside the planners, for its adapter or its prompt.
        info.waiting_requests = max(0, self.gate.open - info.running_requests)
        return info

    def describe_adapters(self, may_use: Callable[[str], bool]) -> pb.GetAdapterStatsResponse:
        response = pb.GetAdapterStatsResponse()
        for label, counts in sorted(self.stats.adapters.snapshot().items()):
            if all(map(may_use, counts.names)):
                response.adapters.add(
                    adapter=label.adapter,
                    version=label.version,
                    requests=counts.requests,
                    errors=counts.errors,
                    prompt_tokens=counts.prompt_tokens,
                    generated_tokens=counts.generated_tokens,
                    cold_loads=counts.cold_loads,
                    mean_first_token_seconds=counts.first_token.mean,
                )
        return response


def _describe_replica(replica: Replica) -> pb.ReplicaInfo:
    planner = replica.planner
    memory = planner.memory
    groups = planner.capacity.groups  # To users a page is that of every layer, so it counts one from each group.
    return pb.ReplicaInfo(
        running_requests=len(planner.running),
        waiting_requests=len(planner.waiting),
        kv_pages=ceil(memory.pages.total / groups),
        kv_pages_in_use=ceil(memory.pages.in_use / groups),
        resident_adapters=len(memory.lora.tier),
        adapters_in_use=len(memory.lora.in_use()),
        draining=replica.draining,
    )
