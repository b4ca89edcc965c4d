"""Prometheus metrics over HTTP."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from lorakeet.common.errors import StartupError
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.engine.adapter_stats import AdapterCounts, Label
from lorakeet.scheduler.engine.histogram import BUCKETS, Histogram
from lorakeet.scheduler.engine.stats import Stats
from lorakeet.scheduler.services.overview import Overview
from lorakeet.scheduler.services.routing_gauges import adapter_gauge, load_gauges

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
# The fields of `AdapterCounts`, likewise.
ADAPTER_COUNTS = {
    "requests": "Calls that ended.",
    "errors": "Calls that failed, but not those that were cancelled.",
    "prompt_tokens": "Prompt tokens of the calls that ended.",
    "generated_tokens": "Generated tokens of the calls that ended.",
    "cold_loads": "Copies into a replica's pool that those calls caused.",
}


class Metrics(Collector):
    """Serves the metrics from a thread of its own."""

    def __init__(
        self, address: str, overview: Overview, reaches_registry: Callable[[], bool], shows_resident_names: bool
    ) -> None:
        self._reaches_registry = reaches_registry
        self._overview = overview
        self._shows_resident_names = shows_resident_names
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
        totals, by_adapter = reading.result(timeout=COLLECT_TIMEOUT)
        return [*totals, *_adapter_metrics(by_adapter)]  # They are thousands, so the event loop only copies them.

    async def _read(self) -> tuple[list[Metric], dict[Label, AdapterCounts]]:
        stats = self._overview.stats
        info = self._overview.describe()
        totals = [*_counters(stats), *_histograms(stats), *_gauges(info)]
        totals.append(
            _gauge("registry_reachable", "0 while a shared registry's database is away.", self._reaches_registry())
        )
        totals += load_gauges(info, self._overview.engine.replicas)
        if self._shows_resident_names:
            totals.append(adapter_gauge(self._overview))
        return totals, stats.adapters.snapshot()


def _adapter_metrics(by_adapter: Mapping[Label, AdapterCounts]) -> Iterator[Metric]:
    for name, meaning in ADAPTER_COUNTS.items():
        counter = CounterMetricFamily(f"lorakeet_adapter_{name}", meaning, labels=Label._fields)
        for label, counts in by_adapter.items():
            counter.add_metric(label, getattr(counts, name))
        yield counter

    name = "lorakeet_adapter_time_to_first_token_seconds"
    histogram = HistogramMetricFamily(name, "From a call's arrival to its first token.", labels=Label._fields)
    for label, counts in by_adapter.items():
        histogram.add_metric(label, _buckets(counts.first_token), counts.first_token.total)
    yield histogram


def _counters(stats: Stats) -> Iterator[Metric]:
    yield _labelled_counter("requests", "Generate, Embed and Classify calls that ended.", "status", stats.statuses)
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
    return HistogramMetricFamily(f"lorakeet_{name}_seconds", meaning, _buckets(histogram), histogram.total)


def _buckets(histogram: Histogram) -> list[tuple[str, float]]:
    upper_bounds = [str(seconds) for seconds in BUCKETS] + ["+Inf"]
    return list(zip(upper_bounds, accumulate(histogram.counts), strict=True))


def _gauge(name: str, meaning: str, value: int) -> Metric:
    return GaugeMetricFamily(f"lorakeet_{name}", meaning, value)
