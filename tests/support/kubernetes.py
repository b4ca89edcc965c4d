"""A real Kubernetes API server on loopback. It has no nodes, so it checks and stores objects and runs none."""

import json
import secrets
import shutil
import ssl
import subprocess
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager

from scripts.backing import free_ports
from scripts.server import Process
from tests.support.calls import eventually
from tests.support.commands import certificate
from tests.support.tools import need

START_SECONDS = 180


class Cluster:
    def __init__(self, home, port, cert):
        self.token = secrets.token_hex(16)
        self._home = home
        self._url = f"https://127.0.0.1:{port}"
        self._cert = cert
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=cert))
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)

    def call(self, path, body=None):
        headers = {"authorization": f"Bearer {self.token}", "content-type": "application/json"}
        request = urllib.request.Request(self._url + path, body and json.dumps(body).encode(), headers)
        try:
            with self._opener.open(request, timeout=60) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            raise OSError(error.read().decode()) from None

    def is_ready(self):
        try:
            return self.call("/api/v1/namespaces/default")
        except OSError:
            return False

    def helm(self, *arguments):
        flags = f"--kube-apiserver={self._url}", f"--kube-token={self.token}", f"--kube-ca-file={self._cert}"
        own_settings = {"HOME": str(self._home), "KUBECONFIG": str(self._home / "none")}
        command = [shutil.which("helm"), *map(str, arguments), *flags]
        return subprocess.run(command, env=own_settings, capture_output=True, text=True)


@contextmanager
def api_server(home):
    need("etcd", "kube-apiserver", "helm", "openssl")
    port, etcd_port, peer_port = free_ports(3)
    cert, key = certificate(home, "api")
    cluster = Cluster(home, port, cert)
    (home / "tokens.csv").write_text(f"{cluster.token},test,test,system:masters\n")
    etcd_url = f"http://127.0.0.1:{etcd_port}"
    etcd_flags = {
        "data-dir": home / "etcd",
        "listen-client-urls": etcd_url,
        "advertise-client-urls": etcd_url,
        "listen-peer-urls": f"http://127.0.0.1:{peer_port}",
    }
    api_flags = {
        "etcd-servers": etcd_url,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "tls-cert-file": cert,
        "tls-private-key-file": key,
        "token-auth-file": home / "tokens.csv",
        "service-cluster-ip-range": "10.96.0.0/24",
        "service-account-issuer": "test",
        "service-account-key-file": cert,
        "service-account-signing-key-file": key,
        "disable-admission-plugins": "ServiceAccount",  # No controller makes any.
    }
    with ExitStack() as stack:
        for program, flags in (("etcd", etcd_flags), ("kube-apiserver", api_flags)):
            arguments = [f"--{name}={value}" for name, value in flags.items()]
            process = stack.enter_context(Process(*arguments, program=[program]))
            stack.callback(process.process.kill)
        eventually(lambda: cluster.is_ready() or process.process.poll() is not None, START_SECONDS)
        assert cluster.is_ready(), process.log
        yield cluster
