"""The gauges by which Kubernetes' inference gateway chooses a server. Their names and labels are vLLM's."""

import time
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client.core import GaugeMetricFamily, Metric

from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.engine.replica import Replica
from lorakeet.scheduler.services.overview import Overview


def load_gauges(info: pb.GetServerInfoResponse, replicas: Sequence[Replica]) -> Iterator[Metric]:
    """The gateway reads one series of each, so these are sums over the replicas."""
    labels = {"model_name": info.served_model_names[0], "engine": "0"}
    pages = sum(replica.kv_pages for replica in info.replicas)
    pages_in_use = sum(replica.kv_pages_in_use for replica in info.replicas)
    usage = pages_in_use / pages if pages else 1  # A server without a replica has no room.

    yield _gauge("num_requests_running", "Requests that have a row.", labels, info.running_requests)
    yield _gauge("num_requests_waiting", "Open requests that have none.", labels, info.waiting_requests)
    yield _gauge("kv_cache_usage_perc", "The fraction of KV pages that requests hold.", labels, usage)
    if replicas:
        cache = {"block_size": str(replicas[0].planner.capacity.kv_page_tokens), "num_gpu_blocks": str(pages)}
        yield _gauge("cache_config_info", "The tokens in a KV page, and the pages.", cache, 1)


def adapter_gauge(overview: Overview) -> Metric:
    engine = overview.engine
    resident, waiting = overview.stats.presence.resident_and_waiting(engine.is_resident)
    labels = {
        "max_lora": str(sum(map(_adapters_that_fit, engine.replicas))),
        "running_lora_adapters": _listed(resident),
        "waiting_lora_adapters": _listed(waiting),
    }
    return _gauge("lora_requests_info", "The adapters in the pools, and those waited for.", labels, time.time())


def _adapters_that_fit(replica: Replica) -> int:
    """A pool is limited by bytes, so this goes by the mean size of the adapters that it has."""
    slots = replica.planner.capacity.adapter_slots
    pool = replica.planner.memory.lora.tier
    if not pool.used:
        return slots
    return min(slots, len(pool) * pool.capacity // pool.used)


def _listed(names: Sequence[str]) -> str:
    """The list has no way to escape a comma, so such a name would be read as others."""
    return ",".join(name for name in names if "," not in name)


def _gauge(name: str, meaning: str, labels: Mapping[str, str], value: float) -> Metric:
    gauge = GaugeMetricFamily(f"vllm:{name}", meaning, labels=list(labels))
    gauge.add_metric(list(labels.values()), value)
    return gauge
