"""As much of the Hugging Face Hub as its client needs to download, on loopback."""

import hashlib
import json
import logging
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from logging.handlers import BufferingHandler
from urllib.parse import unquote, urlsplit

API = re.compile(r"/api/models/(?P<name>[^/]+/[^/]+)(/(?P<action>revision|tree)/(?P<revision>[^/]+))?(?P<folder>/.+)?")
FILE = re.compile(r"/(?P<name>[^/]+/[^/]+)/(?P<action>resolve)/(?P<revision>[^/]+)/(?P<path>.+)")
RANGE = re.compile(r"bytes=(?P<first>\d+)-(?P<last>\d+)")


@dataclass
class Repository:
    commits: dict = field(default_factory=dict)  # each one's files, by path
    branches: dict = field(default_factory=dict)
    refusal: tuple | None = None  # the status and the headers with which its files are refused
    outage: str | None = None  # "silent" or "dropped"
    requests: int = 0
    downloads: list = field(default_factory=list)  # of whole files
    bytes_in_ranges: int = 0

    def push(self, files, branch="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = {path: data.encode() if isinstance(data, str) else data for path, data in files.items()}
        self.branches[branch] = commit
        return commit


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories = {}
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.server_port}"

    def server_close(self):
        self.closing.set()
        self.shutdown()
        super().server_close()


def with_warnings(function, *arguments, **options):
    """Returns the function's result, and what Lorakeet logged meanwhile. It is for calls in another process."""
    handler = BufferingHandler(capacity=100)
    logger = logging.getLogger("lorakeet")
    logger.addHandler(handler)
    try:
        return function(*arguments, **options), "\n".join(record.getMessage() for record in handler.buffer)
    finally:
        logger.removeHandler(handler)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        route = API.fullmatch(path) or FILE.fullmatch(path)
        repository = self.server.repositories.get(route["name"]) if route else None
        if repository is None:
            return self._answer(401, {"X-Error-Code": "RepoNotFound"})
        repository.requests += 1
        if repository.outage == "silent":
            self.server.closing.wait()
        if repository.outage:
            return None

        revision = unquote(route["revision"] or "main")
        commit = repository.branches.get(revision, revision)
        if commit not in repository.commits:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = repository.commits[commit]
        if route["action"] == "resolve":
            return self._send_file(repository, commit, unquote(route["path"]))
        if route["action"] == "tree":
            folder = unquote(route["folder"] or "").removeprefix("/")
            inside = {path: data for path, data in files.items() if path.startswith(folder)}
            body = [
                {"type": "file", "path": path, "size": len(data), "oid": _oid(data)} for path, data in inside.items()
            ]
        else:
            body = {"id": route["name"], "sha": commit, "siblings": [{"rfilename": path} for path in files]}
        return self._answer(200, {}, json.dumps(body).encode())

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass

    def _send_file(self, repository, commit, path):
        if repository.refusal:
            return self._answer(*repository.refusal)
        data = repository.commits[commit].get(path)
        if data is None:
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_oid(data)}"'}
        if asked := RANGE.fullmatch(self.headers.get("Range", "")):
            part = data[int(asked["first"]) : int(asked["last"]) + 1]
            repository.bytes_in_ranges += len(part)
            return self._answer(206, headers, part)
        if self.command == "GET":
            repository.downloads.append(path)
        return self._answer(200, headers, data)

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _oid(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
