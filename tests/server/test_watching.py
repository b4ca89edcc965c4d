"""Seeing each adapter: its counts, each reply's times, logs as JSON, and traces."""

import json
import os
import queue
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import openai
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from prometheus_client.parser import text_string_to_metric_families

from lorakeet.clients import Client
from lorakeet.common.errors import StartupError
from lorakeet.scheduler.engine.timeline import Stages
from lorakeet.scheduler.services.accounting import Account
from lorakeet.scheduler.services.tracing import open_tracing
from scripts.server import Process
from tests.support.calls import GREEDY, eventually, join, refused
from tests.support.commands import run

ADMIN, GUEST = (f"{name}-key-0123456789abcdef" for name in ("admin", "guest"))
KEYS = f"""
[[keys]]
key = "{ADMIN}"
tenant = "ops"
manage = true

[[keys]]
key = "{GUEST}"
tenant = "guest"
adapters = ["qv"]
"""
AWKWARD = 'say "hi" \\ [b]'
PATIENCE = 60  # seconds
STAGES = ["load", "queue", "prompt", "decode"]
TRACE = "0af7651916cd43dd8448eb211c80319c"
PARENT = "b7ad6b7169203331"


@contextmanager
def http_collector():
    """Yields its address, and the list of the spans that have come."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            export = otlp.ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            spans.extend(span for group in export.resource_spans for span in group.scope_spans[0].spans)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


@pytest.fixture(scope="module")
def served(tied, plain_adapters, tmp_path_factory):
    keys = tmp_path_factory.mktemp("watching") / "keys.toml"
    keys.write_text(KEYS)
    flags = "--model", tied, "--adapter-dir", plain_adapters, "--api-keys", keys, "--log-format", "json"
    addresses = [part for flag in ("--listen", "--http", "--metrics-listen") for part in (flag, "127.0.0.1:0")]
    with http_collector() as (endpoint, spans):
        tracing = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_BSP_SCHEDULE_DELAY": "50", "no_proxy": "127.0.0.1"}
        with Process("serve", *flags, *addresses, env=os.environ | tracing) as server:
            server.address = server.wait_for(r'Serving \S+ on (\S+)\."')[1]
            server.url = server.wait_for(r'API is at (\S+)\."')[1]
            server.spans = spans
            yield server


@pytest.fixture
def client(served):
    with Client(served.address, api_key=ADMIN) as client:
        yield client


@pytest.fixture
def http(served):
    with openai.OpenAI(
        base_url=served.url, api_key=ADMIN, http_client=openai.DefaultHttpxClient(trust_env=False)
    ) as http:
        yield http


def metrics_of(server, adapter):
    address = server.wait_for(r'Metrics are at (\S+)\."')[1]
    page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address).read().decode()
    return {
        (sample.name.removeprefix("lorakeet_adapter_"), sample.labels["version"]): sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
        if sample.labels.get("adapter") == adapter and "le" not in sample.labels
    }


def test_counts_by_adapter_and_version(served, client):
    for source in ("r4", "r4b"):
        client.load_adapter(AWKWARD, source)
    for adapter, tokens in [(f"{AWKWARD}@1", 2), (AWKWARD, 3), (AWKWARD, 4), ("qv", 1)]:
        join(client.generate([5, 6, 7], adapter=adapter, max_tokens=tokens, **GREEDY))
    with refused("INVALID_ARGUMENT"):
        join(client.generate([5], adapter=AWKWARD, top_p=7))
    for number in range(3):
        with refused("NOT_FOUND"):
            join(client.generate([5], adapter=f"made up {number}"))

    metrics = metrics_of(served, AWKWARD)
    names = "requests", "errors", "prompt_tokens", "generated_tokens", "cold_loads"
    assert [metrics[f"{name}_total", "1"] for name in names] == [1, 0, 3, 2, 1]
    assert [metrics[f"{name}_total", "2"] for name in names] == [3, 1, 6, 7, 1]
    assert metrics["time_to_first_token_seconds_count", "2"] == 2
    assert metrics_of(served, "(unknown)")["errors_total", ""] == 3

    status = run("status", "--server", served.address, "--api-key", ADMIN, env={"COLUMNS": "200"}).output
    rows = [line.replace(AWKWARD, "").split() for line in status.splitlines() if AWKWARD in line]
    assert [row[:5] for row in rows] == [["1", "1", "0", "3", "2"], ["2", "3", "1", "6", "7"]]
    with Client(served.address, api_key=GUEST) as guest:
        assert {stats.adapter for stats in guest.adapter_stats()} - {"(base)"} == {"qv", "(unknown)"}


def test_a_replys_times_add_up_to_no_more_than_the_call(client):
    timings = []
    for tokens in (200, 1):
        started = time.monotonic()
        timing = join(client.generate([5, 6], adapter="r17", max_tokens=tokens, **GREEDY)).timing
        parts = [getattr(timing, f"{stage}_seconds") for stage in STAGES]
        assert min(parts) > 0
        assert sum(parts) < time.monotonic() - started
        timings.append(timing)
    cold_and_long, warm_and_short = timings
    assert cold_and_long.load_seconds > warm_and_short.load_seconds
    assert cold_and_long.decode_seconds > warm_and_short.decode_seconds


def test_every_kind_of_http_reply_has_its_times(http):
    replies = [
        http.completions.create(model="qv", prompt="x", max_tokens=2, n=2),
        list(http.completions.create(model="qv", prompt="x", max_tokens=2, stream=True))[-1],
        http.responses.create(model="qv", input="x", max_output_tokens=2),
        http.embeddings.create(model="qv", input=["x", "y"]),
    ]
    for reply in replies:
        assert list(reply.timing) == [f"{stage}_seconds" for stage in STAGES]
        assert reply.timing["prompt_seconds"] > 0


def test_a_trace_continues_the_callers_and_the_log_names_it(served, http):
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "x-request-id": "traced"}
    http.completions.create(model="qv", prompt="a secret", max_tokens=3, extra_headers=headers)
    eventually(lambda: sum(span.trace_id.hex() == TRACE for span in served.spans) == 1 + len(STAGES))
    *stages, call = (span for span in served.spans if span.trace_id.hex() == TRACE)
    assert (call.name, call.parent_span_id.hex()) == ("lorakeet.v1.InferenceService/Generate", PARENT)
    assert [(span.name, span.parent_span_id) for span in stages] == [(stage, call.span_id) for stage in STAGES]
    assert stages[-1].end_time_unix_nano == call.end_time_unix_nano == pytest.approx(time.time_ns(), abs=300e9)
    assert {pair.key: pair.value.string_value for pair in call.attributes}["gen_ai.request.model"] == "qv"
    assert "secret" not in str(call)

    lines = [json.loads(line) for line in served.log.splitlines()]
    assert {line["process"] for line in lines} >= {"scheduler", "executor"}
    (line,) = (line for line in lines if line.get("request_id") == "traced")
    assert line.items() >= {"trace_id": TRACE, "adapter": "qv", "tenant": "ops", "status": "OK"}.items()


@pytest.fixture
def no_otel_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


def test_a_failed_call_goes_out_over_grpc_under_the_given_service_name(no_otel_variables, monkeypatch):
    exports = queue.SimpleQueue()

    class Collector(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            exports.put(request)
            return otlp.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "aviary")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server.start()
    texts = dict.fromkeys(["method", "request_id", "tenant", "adapter", "status"], "NOT_FOUND")
    counts = dict.fromkeys(["prompt_tokens", "generated_tokens", "cold_loads", "tiles", "encoded_tiles"], 0)
    tracing = open_tracing("a model")
    tracing.record(Account(**texts, **counts, answerers=None, stages=Stages(0, 1, 0, 0), first_token_seconds=None), ())
    tracing.close()
    (group,) = exports.get(timeout=PATIENCE).resource_spans
    server.stop(None)
    assert {pair.key: pair.value.string_value for pair in group.resource.attributes}["service.name"] == "aviary"
    assert group.scope_spans[0].spans[-1].status.message == "NOT_FOUND"


def test_tracing_is_off_unless_it_is_asked_for_and_refuses_what_it_cannot_do(no_otel_variables, monkeypatch):
    assert open_tracing("a model") is None
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "zipkin")
    with pytest.raises(StartupError, match="not 'zipkin'"):
        open_tracing("a model")
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    assert open_tracing("a model") is None
