"""The scheduler process, as a load balancer sees it."""

import signal

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from lorakeet.clients import Client
from scripts.server import Server
from tests.support.calls import GREEDY


def test_health_changes_as_soon_as_a_drain_begins(tied):
    # The executor must not count as hung meanwhile, because that changes the health too.
    with (
        Server(tied, "--executor-timeout", 200, "--grace-period", 200) as server,
        Client(server.address) as client,
        grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        executor = psutil.Process(client.server_info().executors[0].pid)
        reports = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=20)
        assert next(reports).status == health_pb2.HealthCheckResponse.SERVING

        stream = client.generate([5], max_tokens=2000, **GREEDY)
        next(stream)
        executor.suspend()  # So that the request is surely still open.
        server.process.send_signal(signal.SIGTERM)
        try:
            assert next(reports).status == health_pb2.HealthCheckResponse.NOT_SERVING
            assert "Stopping." not in server.log
        finally:
            executor.resume()
