"""The program of a fork server, which prepares one vocabulary for llguidance and forks a process for each request.

Its input is a socket. The vocabulary comes first, and then one connection for each request. A rule comes over such a
connection, and then each step's tokens. Each is answered with a mask or a refusal.
"""

import gc
import os
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from llguidance import LLTokenizer

from lorakeet.common.errors import InvalidArgumentError
from lorakeet.common.sandbox import address_space_in_use, memory_limit, time_limit
from lorakeet.scheduler.decoding.grammar_tokenizer import grammar_tokenizer
from lorakeet.scheduler.decoding.matcher import Matcher
from lorakeet.scheduler.decoding.messages import COMPILE_SECONDS, MASK_SECONDS, MATCHER_MEMORY, Mask, Refusal

VOCABULARY_SECONDS = 30


def main() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Threads do not survive a fork.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the children.
    scheduler = socket.socket(fileno=sys.stdin.fileno())
    with Connection(os.dup(scheduler.fileno())) as setup, time_limit(VOCABULARY_SECONDS):
        tokenizer = grammar_tokenizer(*setup.recv())
        setup.send("ready")
    gc.freeze()  # A child's collections would copy every page that they visit.

    while True:
        _, descriptors, _, _ = socket.recv_fds(scheduler, bufsize=1, maxfds=1)
        if not descriptors:
            return
        with Connection(descriptors[0]) as connection:
            if os.fork() == 0:
                scheduler.close()
                with suppress(EOFError, ConnectionError, MemoryError):
                    _serve_request(connection, tokenizer)
                os._exit(0)


def _serve_request(connection: Connection, tokenizer: LLTokenizer) -> None:
    threading.Thread(target=_exit_on_hangup, args=[connection], daemon=True).start()
    size_at_start = address_space_in_use()

    def mask_of(matcher: Matcher) -> Mask:
        bits = matcher.compute_mask()
        return Mask(bits, matcher.is_finished, memory=address_space_in_use() - size_at_start)

    with memory_limit(MATCHER_MEMORY):
        try:
            rule = connection.recv()
            with time_limit(COMPILE_SECONDS):
                matcher = Matcher(rule, tokenizer)
                mask = mask_of(matcher)
            while True:
                connection.send(mask)
                tokens = connection.recv()
                with time_limit(MASK_SECONDS):
                    matcher.consume(tokens)
                    mask = mask_of(matcher)
        except InvalidArgumentError as error:
            connection.send(Refusal(str(error)))


def _exit_on_hangup(connection: Connection) -> None:
    """Stops the work of a request that has gone. llguidance lets this thread run while it works."""
    hangup = select.poll()
    hangup.register(connection, select.POLLRDHUP)
    hangup.poll()
    os._exit(0)


if __name__ == "__main__":
    main()
