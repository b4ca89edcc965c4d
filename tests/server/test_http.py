"""--http: the gateway as the server's own child."""

import http.client
import json
import signal
import socket
import ssl
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import openai
import psutil
import pytest

from lorakeet.clients import Client
from lorakeet.common.config import SchedulerConfig
from lorakeet.common.errors import StartupError
from lorakeet.scheduler.services import addresses
from scripts.server import STOP_SECONDS, Process, Server
from tests.support.calls import GREEDY, eventually, join
from tests.support.commands import certificate, failure, is_gone, run
from tests.support.gateway import PATIENCE, answer_on

KEY = "guest-key-0123456789abcdef"
KEYS = f"""
[[keys]]
key = "{KEY}"
tenant = "guest"
adapters = ["r4"]
"""
ORIGIN = "https://app.example"
PROMPT = "the fox"
REPLY_TOKENS = 20


class Http:
    """Calls the gateway of a running command, at the address that its log gives."""

    def __init__(self, command, tls=None):
        self.url = command.wait_for(r"The gateway is starting at (\S+)\.\n")[1]
        self._command = command
        self._tls = tls

    def child(self):
        children = psutil.Process(self._command.process.pid).children()
        (gateway,) = [child for child in children if "lorakeet.clients.gateway" in child.cmdline()]
        return gateway

    def start(self, method, path, body=None, **headers):
        if self.url.startswith("unix:"):
            connection = http.client.HTTPConnection("localhost")
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(PATIENCE)
            connection.sock.connect(self.url.removeprefix("unix:"))
        elif self._tls:
            connection = http.client.HTTPSConnection(urlsplit(self.url).netloc, timeout=PATIENCE, context=self._tls)
        else:
            connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=PATIENCE)
        connection.request(method, path, body and json.dumps(body), {"content-type": "application/json"} | headers)
        return connection

    def health(self, **headers):
        return answer_on(self.start("GET", "/health", **headers))

    def complete(self, **fields):
        return self.start("POST", "/v1/completions", {"model": "base", "prompt": PROMPT} | GREEDY | fields)

    def sdk(self, key):
        without_proxy = openai.DefaultHttpxClient(trust_env=False, verify=self._tls or True)
        return openai.OpenAI(base_url=self.url, api_key=key, max_retries=0, http_client=without_proxy)


def trusting(server_cert, own_cert_and_key=None):
    context = ssl.create_default_context(cafile=server_cert)
    if own_cert_and_key:
        context.load_cert_chain(*own_cert_and_key)
    return context


@pytest.fixture(scope="module")
def guarded(tied, plain_adapters, tmp_path_factory):
    """It asks for a key and a client certificate."""
    folder = tmp_path_factory.mktemp("http")
    (folder / "keys.toml").write_text(KEYS)
    cert, key = certificate(folder, "server")
    client_cert, client_key = certificate(folder, "client")
    access = "--api-keys", folder / "keys.toml", "--tls-cert", cert, "--tls-key", key, "--tls-client-ca", client_cert
    gateway = "--http", "127.0.0.1:0", "--allow-origin", ORIGIN.upper(), "--served-model-name", "parrot"
    with Server(tied, "--adapter-dir", plain_adapters, *access, *gateway) as server:
        server.files = {"ca_cert": cert, "client_cert": client_cert, "client_key": client_key}
        server.http = Http(server, trusting(cert, (client_cert, client_key)))
        yield server
        assert "Traceback" not in server.log


@pytest.mark.parametrize("model", ["parrot", "base", "r4"])
def test_http_answers_as_grpc_does(guarded, model):
    with Client(guarded.address, api_key=KEY, **guarded.files) as client:
        expected = join(client.generate(PROMPT, adapter=model, max_tokens=8, temperature=0, logprobs=0))
    with guarded.http.sdk(KEY) as api:
        (choice,) = api.completions.create(model=model, prompt=PROMPT, max_tokens=8, temperature=0, logprobs=0).choices
    assert choice.text == expected.text
    assert choice.logprobs.token_logprobs[0] == pytest.approx(expected.logprobs[0].logprob, abs=1e-5)


def test_keys_hold(guarded):
    with guarded.http.sdk("wrong") as api, pytest.raises(openai.AuthenticationError):
        api.models.list()
    with guarded.http.sdk(KEY) as api, pytest.raises(openai.PermissionDeniedError):
        api.completions.create(model="r17", prompt=PROMPT)
    assert answer_on(guarded.http.complete()).status == 401


def test_mutual_tls_holds(guarded, tmp_path):
    assert guarded.wait_for(r"OpenAI's API is at (\S+)\.\n")[1] == guarded.http.url
    assert guarded.http.url.startswith("https://")
    assert guarded.http.health().status == 200

    server_cert = guarded.files["ca_cert"]
    for tls in (None, trusting(server_cert), trusting(server_cert, certificate(tmp_path, "stranger"))):
        with pytest.raises((ssl.SSLError, ConnectionError)):
            Http(guarded, tls).health()


def test_only_the_allowed_origin_may_read(guarded):
    assert guarded.http.health(origin=ORIGIN).headers["access-control-allow-origin"] == ORIGIN
    assert "access-control-allow-origin" not in guarded.http.health(origin="https://other.example").headers


def test_a_dead_gateway_is_replaced_on_its_port_and_callers_wait(guarded):
    first = guarded.http.child()
    first.kill()
    eventually(lambda: is_gone(first.pid))
    assert guarded.http.health().status == 200
    assert f"Gateway {first.pid} exited with status -9" in guarded.log

    second = guarded.http.child()
    second.send_signal(signal.SIGHUP)
    assert guarded.http.health().status == 200
    assert guarded.http.child() == second


def accepts_connections(path):
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


def test_a_scheduler_alone_on_unix_sockets(tied, tmp_path):
    """Its gateway says 503 until an executor joins, and ends with it however it ends."""
    http_socket = tmp_path / "http"
    with socket.socket(socket.AF_UNIX) as abandoned:
        abandoned.bind(str(http_socket))
    config = tmp_path / "config.toml"
    config.write_text(f'http = "unix:{http_socket}"\nlisten = "unix:{tmp_path}/grpc"\nallow_origin = ["*"]')
    link = f"unix:{tmp_path}/link"
    flags = "--model", tied, "--config", config, "--executor-listen", link, "--state-dir", tmp_path / "state"
    with Process("scheduler", *flags) as scheduler:
        gateway = Http(scheduler)
        assert gateway.health().status == 503
        scheduler.wait_for("State folder")
        assert gateway.health().status == 503

        with Process("executor", "--scheduler", link):
            eventually(lambda: gateway.health().status == 200, seconds=PATIENCE)
            reply = json.loads(answer_on(gateway.complete(max_tokens=3)).body)
            assert reply["usage"]["completion_tokens"] == 3

        child = gateway.child()
        child.suspend()  # So that it cannot notice anything for itself.
        scheduler.process.kill()
        eventually(lambda: is_gone(child.pid))
        eventually(lambda: not accepts_connections(http_socket))


@pytest.mark.parametrize("signals", [1, 2])
def test_a_drain_lets_streams_finish_and_a_second_signal_ends_them(tied, tmp_path, signals):
    cert, key = certificate(tmp_path, "server")
    flags = "--http", "127.0.0.1:0", "--tls-cert", cert, "--tls-key", key
    patience = "--executor-timeout", 200, "--grace-period", 200
    with (
        Server(tied, *flags, *patience) as server,
        Client(server.address, ca_cert=cert) as client,
        closing(Http(server, trusting(cert)).start("GET", "/health")) as idle,  # It must not hold up the stop.
    ):
        assert idle.getresponse().status == 200
        gateway = Http(server, trusting(cert))
        child = gateway.child()
        executor = psutil.Process(client.server_info().executors[0].pid)
        options = {"stream": True, "stream_options": {"include_usage": True}}
        executor.suspend()  # So that the request is surely open when the signal comes.
        with closing(gateway.complete(max_tokens=REPLY_TOKENS, **options)) as connection:
            eventually(lambda: client.server_info().running_requests)
            server.process.terminate()
            eventually(lambda: gateway.health().status == 503)
            assert answer_on(gateway.complete()).status == 503

            if signals == 1:
                child.suspend()  # So that the reply ends in the scheduler well before the gateway has passed it on.
                executor.resume()
                server.wait_for("ended OK", seconds=PATIENCE)
                with pytest.raises(psutil.TimeoutExpired):
                    psutil.Process(server.process.pid).wait(timeout=2)
                child.resume()
                *_, last, done = connection.getresponse().read().decode().strip().split("\n\n")
                assert json.loads(last.removeprefix("data: "))["usage"]["completion_tokens"] == REPLY_TOKENS
                assert done == "data: [DONE]"
            else:
                server.process.terminate()
                answer = answer_on(connection)
                assert answer.status == 503
                assert "stopping" in answer.error["message"]

        assert server.process.wait(STOP_SECONDS) == 0
        assert is_gone(child.pid)
        assert "Another starts" not in server.log
        assert "Traceback" not in server.log


def test_the_server_is_not_ready_without_its_gateway(tied):
    with Process("serve", "--model", tied, "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0") as server:
        gateway = Http(server)
        assert gateway.health().status == 503
        child = gateway.child()
        child.suspend()
        server.wait_for("Executor .* is ready")
        with pytest.raises(psutil.TimeoutExpired):
            psutil.Process(server.process.pid).wait(timeout=1)
        assert "Serving" not in server.log

        child.kill()
        assert server.process.wait(PATIENCE) == 1
        assert "Error: the gateway of --http exited with status -9" in server.log


def test_a_stream_that_began_before_the_gateway_was_up_is_drained_too(tied, tmp_path):
    address = f"unix:{tmp_path}/public"
    with Process("serve", "--model", tied, "--listen", address, "--http", "127.0.0.1:0") as command:
        Http(command).child().suspend()
        command.wait_for("is ready on cpu")
        with grpc.insecure_channel(address) as channel:
            grpc.channel_ready_future(channel).result(PATIENCE)
        with Client(address, timeout=PATIENCE) as client:
            responses = client.generate(PROMPT, max_tokens=1000, **GREEDY)
            first = next(responses)
            client.pause()
            command.process.terminate()
            assert len(join([first, *responses]).token_ids) == 1000
        assert command.process.wait(STOP_SECONDS) == 0


def test_a_bad_address_fails_before_the_model_is_looked_for(tmp_path):
    def cause(*flags):
        return failure("serve", "--model", tmp_path / "absent", "--listen", "127.0.0.1:0", *flags)

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in cause("--http", f"127.0.0.1:{taken.getsockname()[1]}")
    assert "--http 8000 is not HOST:PORT" in cause("--http", "8000")
    assert "--http 0.0.0.0:0 is beyond loopback" in cause("--http", "0.0.0.0:0")
    assert "needs --http" in cause("--allow-origin", ORIGIN)

    notes = tmp_path / "notes"
    notes.write_text("kept")
    assert "cannot listen" in cause("--http", f"unix:{notes}")
    assert "must be PEM" in cause("--http", "127.0.0.1:0", "--tls-cert", notes, "--tls-key", notes)
    assert notes.read_text() == "kept"


@pytest.mark.parametrize(
    "guard", [{"api_keys": Path("keys.toml")}, {"tls_client_ca": Path("ca.pem")}, {"allow_unauthenticated": True}]
)
def test_each_guard_opens_the_way_beyond_loopback(monkeypatch, guard):
    """The probe is replaced, so that no test listens there."""
    monkeypatch.setattr(addresses, "probe_address", lambda *_: addresses.Reach.NETWORK)
    config = SchedulerConfig(model="m", state_dir=Path(), tls_cert=Path("cert.pem"))
    with pytest.raises(StartupError, match="beyond loopback"):
        addresses.check_public_address("--http", "host:8000", config)
    addresses.check_public_address("--http", "host:8000", replace(config, **guard))


def test_without_the_extra_the_install_command_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install 'lorakeet[gateway]'" in run("gateway").output

    without_uvicorn = "import sys; sys.modules['uvicorn'] = None; from lorakeet.cli import main; main()"
    flags = "--model", "absent/", "--http", "127.0.0.1:0"
    with Process("serve", *flags, program=[sys.executable, "-c", without_uvicorn]) as server:
        assert server.process.wait(PATIENCE) == 1
        assert server.log == "Error: the gateway needs uvicorn; run: pip install 'lorakeet[gateway]'\n"
