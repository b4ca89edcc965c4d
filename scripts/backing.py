"""A real PostgreSQL and a real S3 server on loopback, with test keys, for tests, soaks and benchmarks."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import obstore
import psycopg
from obstore.exceptions import BaseError
from obstore.store import S3Store

from scripts.server import Process

PASSWORD = "pg-test-password"
S3_KEYS = {"access_key_id": "test-access-key", "secret_access_key": "s3-test-secret"}
BUCKET = "adapters"
START_SECONDS = 120


def free_ports(count: int) -> list[int]:
    """They lie below those that the kernel hands out, so none is taken while its server is down."""
    ports = set()
    while len(ports) < count:
        port = 20_000 + secrets.randbelow(10_000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        ports.add(port)
    return list(ports)


def query(url: str, statement: str, *arguments: object) -> list[tuple] | None:
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, arguments or None)
        return cursor.fetchall() if cursor.description else None


def initdb_program() -> str:
    """Debian keeps PostgreSQL's programs off the path."""
    return str(max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default="initdb"))


class Postgres:
    def __enter__(self) -> Self:
        self._bin = Path(shutil.which(initdb_program()) or "initdb").resolve().parent
        self._user = "nobody" if os.getuid() == 0 else None  # PostgreSQL refuses to run as root.
        self._home = Path(tempfile.mkdtemp(prefix="postgres-"))
        (self._home / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(self._home, self._user)
        self.data = self._home / "data"
        (self.port,) = free_ports(1)
        self.url = f"postgresql://lorakeet:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        settings = "--username=lorakeet", "--auth=scram-sha-256", "--pwfile=password", "--encoding=UTF8", "--no-locale"
        self._run("initdb", "--no-sync", *settings)
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        if (self.data / "postmaster.pid").exists():
            self.crash()
        shutil.rmtree(self._home)

    def start(self) -> None:
        settings = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories=''"
        self._run("pg_ctl", "start", "--wait", "--log=log", f"--options={settings}")

    def crash(self) -> None:
        self._run("pg_ctl", "stop", "--mode=immediate")

    def new_registry(self) -> str:
        """Returns the URL of an empty schema."""
        name = f"test_{secrets.token_hex(6)}"
        query(self.url, f"CREATE SCHEMA {name}")
        return f"{self.url}?options=-csearch_path%3D{name}"

    def _run(self, program: str, *arguments: str) -> None:
        command = [self._bin / program, f"--pgdata={self.data}", *arguments]
        if self._user:  # subprocess's own `user` forks in a way that gRPC's threads may not survive.
            command = ["setpriv", f"--reuid={self._user}", *command]
        done = subprocess.run(command, cwd=self._home, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


class S3:
    """SeaweedFS. `variables` give a client its keys, so that it looks for none anywhere else."""

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="s3-")))
            credentials = {"accessKey": S3_KEYS["access_key_id"], "secretKey": S3_KEYS["secret_access_key"]}
            identity = {"name": "test", "credentials": [credentials], "actions": ["Admin", "Read", "Write", "List"]}
            (home / "keys.json").write_text(json.dumps({"identities": [identity]}))
            names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
            ports = dict(zip(names, free_ports(len(names)), strict=True))
            flags = [f"-{name}={port}" for name, port in ports.items()]
            flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
            flags += [f"-dir={home}", f"-s3.config={home}/keys.json", "-master.volumeSizeLimitMB=64", "-volume.max=32"]
            flags += ["-master.peers=none", "-volume.minFreeSpace=0"]
            self.weed = stack.enter_context(Process("server", "-s3", *flags, program=["weed"]))
            stack.callback(self.weed.process.kill)  # It would take many seconds to stop.
            self.port = ports["s3.port"]
            self._wait_until_writable()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def variables(self, port: int | None = None) -> dict[str, str]:
        endpoint = f"http://127.0.0.1:{port or self.port}"
        settings = S3_KEYS | {"endpoint_url": endpoint, "metadata_endpoint": endpoint}
        return {f"AWS_{name.upper()}": value for name, value in settings.items()} | {"NO_PROXY": "127.0.0.1"}

    def new_store(self) -> str:
        return f"s3://{BUCKET}/fleet/{secrets.token_hex(6)}"

    def client(self, store: str) -> S3Store:
        endpoint = f"http://127.0.0.1:{self.port}"
        options = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
        return S3Store.from_url(store, endpoint=endpoint, metadata_endpoint=endpoint, **S3_KEYS, **options)

    def _wait_until_writable(self) -> None:
        """An admin's first write makes the bucket."""
        deadline = time.monotonic() + START_SECONDS
        while True:
            try:
                obstore.put(self.client(f"s3://{BUCKET}"), "ready", b"x" * 4096)
                return
            except (BaseError, OSError):
                assert self.weed.process.poll() is None, self.weed.log
                assert time.monotonic() < deadline, self.weed.log
                time.sleep(0.2)
