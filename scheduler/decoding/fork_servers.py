"""Starts the processes in which grammars are matched. A fork shares its server's vocabulary, so it starts at once."""

import socket
import subprocess
import sys
import threading
import weakref
from multiprocessing.connection import Connection, Pipe

from lorakeet.common.errors import UnavailableError, first_line
from lorakeet.scheduler.decoding.messages import Rule
from lorakeet.scheduler.text.vocabulary import Vocabulary

COMMAND = (sys.executable, "-P", "-m", "lorakeet.scheduler.decoding.matcher_process")


class ForkServer:
    """Serves one vocabulary. Its process starts with the first request, and ends when this object is dropped."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int, marker_ids: frozenset[int] = frozenset()) -> None:
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._marker_ids = marker_ids
        self._running: _Process | None = None
        self._lock = threading.Lock()

    def start_matcher(self, rule: Rule) -> Connection:
        """Gives the rule to a new process, which lives until the connection is closed. This blocks."""
        try:
            ours, theirs = Pipe()
            with theirs, self._lock:
                if self._running is None or self._running.has_ended:
                    self._running = _Process(self._vocabulary, self._vocab_size, self._marker_ids)
                self._running.fork(theirs)
            ours.send(rule)
        except (OSError, EOFError) as error:
            raise UnavailableError(f"no process could start for the {rule.field}: {first_line(error)}") from error
        return ours


class _Process:
    def __init__(self, vocabulary: Vocabulary, vocab_size: int, marker_ids: frozenset[int]) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(COMMAND, stdin=theirs.fileno(), start_new_session=True)
        stop = weakref.finalize(self, _stop, self._process, self._socket)
        stop.atexit = False  # The socket closes by itself then.
        with Connection(self._socket.dup().detach()) as setup:
            setup.send((vocabulary, vocab_size, marker_ids))
            setup.recv()

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def fork(self, connection: Connection) -> None:
        socket.send_fds(self._socket, [b"."], [connection.fileno()])


def _stop(process: subprocess.Popen[bytes], channel: socket.socket) -> None:
    """The server forks for the connections that it has been sent, and then ends. Its forks live on."""
    channel.close()
    threading.Thread(target=process.wait, daemon=True).start()
