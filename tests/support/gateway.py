"""A gateway, its clients, and a stand-in for the server that shows what the gateway sends."""

import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple
from urllib.parse import urlsplit

import grpc
import openai
from grpc_health.v1 import health, health_pb2_grpc

from lorakeet.protos import inference_pb2 as pb
from lorakeet.protos import inference_pb2_grpc as services
from scripts.server import Process

PATIENCE = 120  # seconds


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def error(self):
        return json.loads(self.body)["error"]


class Gateway(Process):
    def __init__(self, server_address, *flags):
        super().__init__("gateway", "--server", server_address, "--listen", "127.0.0.1:0", *flags)
        self.url = self.wait_for(r"is at (\S+)\.\n")[1]

    def sdk(self, key="good"):
        without_proxy = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=self.url, api_key=key, max_retries=0, http_client=without_proxy)

    def connect(self):
        return http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=PATIENCE)

    def start(self, path, body=None, key="good", method="POST", headers=None):
        """Sends a request, and returns the connection on which its answer will come."""
        if isinstance(body, dict):
            body = json.dumps(body)
        connection = self.connect()
        usual_headers = {"authorization": f"Bearer {key}", "content-type": "application/json", "connection": "close"}
        connection.request(method, path, body, usual_headers | (headers or {}))
        return connection

    def ask(self, *arguments, **options):
        return answer_on(self.start(*arguments, **options))


def answer_on(connection):
    with closing(connection):
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read())


class StandIn(services.InferenceServiceServicer):
    """Takes the keys that start with "good".

    A call for the adapter "held" waits for `release`. While `is_behind`, so does GetServerInfo for a key that has
    generated.
    """

    def __init__(self):
        self.calls = []
        self.peers = {}  # the connections that each key's Generate calls came on
        self.release = threading.Event()
        self.is_behind = False
        self.health = health.HealthServicer()
        self._server = grpc.server(ThreadPoolExecutor(64), options=[("grpc.max_receive_message_length", -1)])
        services.add_InferenceServiceServicer_to_server(self, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self.health, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self.release.set()
        self._server.stop(None).wait()

    def GetServerInfo(self, request, context):
        if not _key(context).startswith("good"):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "the API key is not valid")
        if self.is_behind and _key(context) in self.peers:
            self.release.wait(PATIENCE)
        return pb.GetServerInfoResponse(model="base")

    def Generate(self, request, context):
        self.peers.setdefault(_key(context), set()).add(context.peer())
        self.calls.append(request)
        if request.adapter == "held":
            self.release.wait(PATIENCE)
        yield pb.GenerateResponse(text="hi", finish_reason=pb.FINISH_REASON_LENGTH)


def _key(context):
    return dict(context.invocation_metadata()).get("authorization", "").removeprefix("Bearer ")
