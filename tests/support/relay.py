"""Relays on loopback, which break a stream or a connection at a chosen moment."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import pytest

from lorakeet.clients import Client
from lorakeet.clients.messages import generate_request
from lorakeet.protos import inference_pb2 as pb
from lorakeet.protos import inference_pb2_grpc as services
from tests.support.calls import TOLERANCE, ask, join


class BrittleRelay(services.InferenceServiceServicer):
    """Passes Generate on to a real server, and breaks each stream after its first message."""

    def __init__(self, server):
        self.requests = []
        self._channel = grpc.insecure_channel(server.address)
        self._server = grpc.server(ThreadPoolExecutor(4))
        services.add_InferenceServiceServicer_to_server(self, self._server)
        self.addresses = [f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}" for _ in range(2)]

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()
        self._channel.close()

    def GetServerInfo(self, request, context):
        return services.InferenceServiceStub(self._channel).GetServerInfo(request)

    def Generate(self, request, context):
        self.requests.append(request)
        call = services.InferenceServiceStub(self._channel).Generate(request)
        try:
            yield next(call)
        except grpc.RpcError as error:
            context.abort(error.code(), error.details())
        call.cancel()
        context.abort(grpc.StatusCode.UNAVAILABLE, "the relay broke the stream")


def resumed(server, prompt, options, header, token_ids, scores=0):
    point = pb.ResumePoint(header=header, token_ids=token_ids, prompt_logprobs=scores)
    request = generate_request(prompt, options | {"resume": point})
    with grpc.insecure_channel(server.address) as channel:
        return join(services.InferenceServiceStub(channel).Generate(request))


def assert_survives_every_break(server, prompt, **options):
    """Returns an answer that broke after each message, having compared it with an undisturbed one of its seed."""
    with BrittleRelay(server) as relay, Client(relay.addresses, timeout=200) as client:
        broken = join(client.generate(prompt, **options))
    assert len(relay.requests) > 2
    assert_same_answer(broken, ask(server, prompt, **options | {"seed": broken.header.seed}))
    return broken


def assert_same_answer(answer, expected):
    for field in ("logprobs", "prompt_logprobs"):
        scores, expected_scores = ([entry.logprob for entry in getattr(one, field)] for one in (answer, expected))
        assert scores == pytest.approx(expected_scores, abs=TOLERANCE)
    assert _lasting_part(answer) == _lasting_part(expected)


def _lasting_part(answer):
    """Leaves out what differs between any two runs."""
    part = pb.GenerateResponse()
    part.CopyFrom(answer)
    part.ClearField("timing")
    part.header.request_id = ""
    part.usage.cached_prompt_tokens = 0
    for call in part.tool_calls:
        call.id = ""
    for entry in (*part.logprobs, *part.prompt_logprobs):
        entry.logprob = 0
        entry.ClearField("top")
    return part


class Link:
    """Carries TCP to a port. It can be cut, or frozen so that connections stay open and nothing arrives."""

    def __init__(self, target_port):
        self.is_cut = False
        self.is_frozen = False
        self._target = ("127.0.0.1", target_port)
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def cut(self):
        self.is_cut = True
        for end in list(self._sockets):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def mend(self):
        self.is_cut = False
        self.is_frozen = False

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                if self.is_cut:
                    near.close()
                    continue
                far = socket.create_connection(self._target)
                self._sockets += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target):
        with suppress(OSError), source:
            while data := source.recv(1 << 16):
                if not self.is_frozen:
                    target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)
