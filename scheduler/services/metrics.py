"""Prometheus metrics over HTTP."""

import asyncio
from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from lorakeet.common.errors import StartupError
from lorakeet.scheduler.engine.stats import BUCKETS, Histogram
from lorakeet.scheduler.services.overview import Overview

EVENTS = {
    "cached_prompt_tokens": "Prompt tokens that came from the prefix cache.",
    "encoded_image_tiles": "Image tiles that went through the tower.",
    "cached_image_tiles": "Image tiles whose features were cached.",
    "adapter_loads": "Adapters copied into a replica's pool.",
    "adapter_evictions": "Adapters evicted from a replica's pool.",
    "preemptions": "Requests that gave up their row for a while.",
    "executor_restarts": "Replicas that were lost, and had to start again.",
    "replays": "Running requests that moved because their replica was lost.",
    "drafted_tokens": "Speculated tokens that were checked.",
    "accepted_draft_tokens": "Speculated tokens that were kept.",
}


class Metrics(Collector):
    def __init__(self, address: str, overview: Overview) -> None:
        self._overview, self._loop = overview, asyncio.get_running_loop()
        registry, (host, _, port) = CollectorRegistry(), address.rpartition(":")
        registry.register(self)
        ProcessCollector(registry=registry)
        try:
            self._server, _ = start_http_server(int(port), host.strip("[]") or "127.0.0.1", registry)
        except (OSError, ValueError, OverflowError) as error:
            raise StartupError(f"--metrics-listen {address}: {error}") from error
        self.address = f"{host}:{self._server.server_port}"

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def collect(self) -> list[Metric]:
        async def on_the_loop() -> list[Metric]:
            return list(self._families())

        return asyncio.run_coroutine_threadsafe(on_the_loop(), self._loop).result(timeout=10)

    def _families(self) -> Iterator[Metric]:
        info, stats = self._overview.describe(), self._overview.stats
        yield _labelled("requests", "Generate and Embed calls that ended.", "status", stats.statuses)
        yield _labelled("prompt_tokens", "Prompt tokens, cached ones too.", "tenant", stats.prompt_tokens)
        yield _labelled("generated_tokens", "Generated tokens.", "tenant", stats.generated_tokens)
        for name, meaning in EVENTS.items():
            yield CounterMetricFamily(f"lorakeet_{name}", meaning, stats.events[name])
        yield _histogram("time_to_first_token", "From a request's arrival to its first token.", stats.first_token)
        yield _histogram("time_between_tokens", "From one token of a request to its next.", stats.between_tokens)
        yield _histogram("request_duration", "From a request's arrival to its last token.", stats.whole_request)
        gauges = {
            "running_requests": ("Requests that have a row.", info.running_requests),
            "waiting_requests": ("Open requests that have none.", info.waiting_requests),
            "replicas": ("Replicas that take requests.", sum(not replica.draining for replica in info.replicas)),
            "kv_pages": ("KV pages, over all replicas.", sum(replica.kv_pages for replica in info.replicas)),
            "kv_pages_in_use": ("KV pages that requests hold.", sum(r.kv_pages_in_use for r in info.replicas)),
            "resident_adapters": ("Adapters in the pools.", sum(r.resident_adapters for r in info.replicas)),
            "adapters_in_use": ("Adapters that requests hold there.", sum(r.adapters_in_use for r in info.replicas)),
        }
        for name, (meaning, value) in gauges.items():
            yield GaugeMetricFamily(f"lorakeet_{name}", meaning, value)


def _labelled(name: str, meaning: str, label: str, counts: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(f"lorakeet_{name}", meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family


def _histogram(name: str, meaning: str, histogram: Histogram) -> Metric:
    buckets = list(zip([*map(str, BUCKETS), "+Inf"], accumulate(histogram.counts), strict=True))
    return HistogramMetricFamily(f"lorakeet_{name}_seconds", meaning, buckets, histogram.total)
