"""The server's state at one moment, as GetServerInfo reports it."""

from dataclasses import dataclass

from lorakeet import __version__
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.engine.engine import Engine
from lorakeet.scheduler.engine.stats import Stats
from lorakeet.scheduler.services.gate import Gate


@dataclass(frozen=True)
class Overview:
    model: str
    engine: Engine
    gate: Gate
    stats: Stats

    def describe(self) -> pb.GetServerInfoResponse:
        info = pb.GetServerInfoResponse(version=__version__, model=self.model)
        for index, replica in enumerate(self.engine.replicas):
            planner = replica.planner
            for executor in replica.executors:
                info.executors.append(executor)
                info.executors[-1].replica = index
            info.replicas.add(
                running_requests=len(planner.running),
                waiting_requests=len(planner.waiting),
                kv_pages=planner.pages.total,
                kv_pages_in_use=planner.pages.total - planner.pages.available,
                resident_adapters=len(planner.lora.tier),
                adapters_in_use=len(planner.lora.in_use()),
                draining=replica.draining,
            )
            info.max_context_tokens = max(info.max_context_tokens, planner.capacity.max_context)
            info.running_requests += len(planner.running)
        info.waiting_requests = max(0, self.gate.open - info.running_requests)
        info.prompt_tokens, info.generated_tokens = (
            self.stats.prompt_tokens.total(),
            self.stats.generated_tokens.total(),
        )
        info.executor_restarts = self.stats.events["executor_restarts"]
        return info
