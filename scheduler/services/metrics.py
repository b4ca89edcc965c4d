"""Prometheus metrics over HTTP."""

import asyncio
from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from lorakeet.common.errors import StartupError
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.engine.stats import BUCKETS, Histogram, Stats
from lorakeet.scheduler.services.overview import Overview

COLLECT_TIMEOUT = 10  # seconds
# The counters in `Stats.events`, with their help texts.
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
    "late_compiles": "Kernels compiled and graphs captured while serving, over all executors.",
}


class Metrics(Collector):
    """Serves the metrics from a thread of its own."""

    def __init__(self, address: str, overview: Overview) -> None:
        self._overview = overview
        self._loop = asyncio.get_running_loop()
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        host, _, port = address.rpartition(":")
        bare_host = host.strip("[]") or "127.0.0.1"
        try:
            self._server, _ = start_http_server(int(port), bare_host, registry)
        except (OSError, ValueError, OverflowError) as error:
            raise StartupError(f"--metrics-listen {address}: {error}") from error
        self.address = f"{host}:{self._server.server_port}"

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def collect(self) -> list[Metric]:
        """Is called in the HTTP server's thread, and reads the state on the event loop, which owns it."""
        reading = asyncio.run_coroutine_threadsafe(self._read(), self._loop)
        return reading.result(timeout=COLLECT_TIMEOUT)

    async def _read(self) -> list[Metric]:
        stats = self._overview.stats
        return [*_counters(stats), *_histograms(stats), *_gauges(self._overview.describe())]


def _counters(stats: Stats) -> Iterator[Metric]:
    yield _labelled_counter("requests", "Generate and Embed calls that ended.", "status", stats.statuses)
    yield _labelled_counter("prompt_tokens", "Prompt tokens, cached ones too.", "tenant", stats.prompt_tokens)
    yield _labelled_counter("generated_tokens", "Generated tokens.", "tenant", stats.generated_tokens)
    for name, meaning in EVENTS.items():
        yield CounterMetricFamily(f"lorakeet_{name}", meaning, stats.events[name])


def _histograms(stats: Stats) -> Iterator[Metric]:
    yield _histogram("time_to_first_token", "From a request's arrival to its first token.", stats.first_token)
    yield _histogram("time_between_tokens", "From one token of a request to its next.", stats.between_tokens)
    yield _histogram("request_duration", "From a request's arrival to its last token.", stats.whole_request)


def _gauges(info: pb.GetServerInfoResponse) -> Iterator[Metric]:
    serving = [replica for replica in info.replicas if not replica.draining]
    kv_pages = sum(replica.kv_pages for replica in info.replicas)
    kv_pages_in_use = sum(replica.kv_pages_in_use for replica in info.replicas)
    resident_adapters = sum(replica.resident_adapters for replica in info.replicas)
    adapters_in_use = sum(replica.adapters_in_use for replica in info.replicas)

    yield _gauge("running_requests", "Requests that have a row.", info.running_requests)
    yield _gauge("waiting_requests", "Open requests that have none.", info.waiting_requests)
    yield _gauge("replicas", "Replicas that take requests.", len(serving))
    yield _gauge("kv_pages", "KV pages, over all replicas.", kv_pages)
    yield _gauge("kv_pages_in_use", "KV pages that requests hold.", kv_pages_in_use)
    yield _gauge("resident_adapters", "Adapters in the pools.", resident_adapters)
    yield _gauge("adapters_in_use", "Adapters that requests hold there.", adapters_in_use)


def _labelled_counter(name: str, meaning: str, label: str, counts: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(f"lorakeet_{name}", meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family


def _histogram(name: str, meaning: str, histogram: Histogram) -> Metric:
    upper_bounds = [str(seconds) for seconds in BUCKETS] + ["+Inf"]
    cumulative_counts = accumulate(histogram.counts)
    buckets = list(zip(upper_bounds, cumulative_counts, strict=True))
    return HistogramMetricFamily(f"lorakeet_{name}_seconds", meaning, buckets, histogram.total)


def _gauge(name: str, meaning: str, value: int) -> Metric:
    return GaugeMetricFamily(f"lorakeet_{name}", meaning, value)
