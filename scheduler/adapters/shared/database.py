"""A server's one connection to PostgreSQL, which comes back by itself and never waits without a limit."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psycopg
from psycopg.conninfo import conninfo_to_dict

from lorakeet.common.errors import StartupError, UnavailableError, first_line

Connection = psycopg.Connection[psycopg.rows.TupleRow]

SCHEMES = ("postgresql://", "postgres://")
DEADLINE_SECONDS = 10  # for one use of the connection
DEFAULTS = {"connect_timeout": "3", "application_name": "lorakeet"}
# It never quotes the URL, of which any part may be a piece of the password.
BAD_URL = (
    "--registry must be like postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
    "with any @, /, ? or % in a name or a password percent-encoded"
)
BEGIN_CHANGE = """
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    -- A server that freezes while it has the writers' lock loses it.
    SET LOCAL idle_in_transaction_session_timeout = '5s';
    -- A reply means stored, whatever the database's default is.
    SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'
"""


class Database:
    """Threads take turns at it. Any failure raises UnavailableError."""

    def __init__(self, url: str, deadline: float = DEADLINE_SECONDS) -> None:
        self._settings = DEFAULTS | _parse(url) | {"client_encoding": "UTF8"}
        self._deadline = deadline
        self._connection: Connection | None = None
        self._turn = threading.Lock()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """Lends the connection, on which each statement is a transaction of its own."""
        if not self._turn.acquire(timeout=self._deadline):
            raise UnavailableError("the registry's database does not answer; retry later")
        try:
            connection = self._connect()
            with _cut_off_after(self._deadline, connection):
                yield connection
        except psycopg.Error as error:
            self._disconnect()
            raise UnavailableError(f"the registry's database cannot be used: {first_line(error)}") from None
        finally:
            self._turn.release()

    @contextmanager
    def changing(self) -> Iterator[Connection]:
        """Lends the connection for one transaction, which is durable once the block has ended."""
        with self.reading() as connection, connection.transaction():
            connection.execute(BEGIN_CHANGE)
            yield connection

    def close(self) -> None:
        with self._turn:
            self._disconnect()

    def _connect(self) -> Connection:
        if self._connection is None or self._connection.closed:
            # Without prepared statements, it also works through a pooler.
            conninfo = psycopg.conninfo.make_conninfo("", **self._settings)
            self._connection = psycopg.connect(conninfo, autocommit=True, prepare_threshold=None)
        return self._connection

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None


def _parse(url: str) -> dict[str, str]:
    """Refuses a URL in which libpq would take a piece of the password for a host, and quote it in its errors."""
    _, _, rest = url.partition("://")
    credentials, _, _ = rest.rpartition("@")
    if not url.startswith(SCHEMES) or any(character in credentials for character in "@/?"):
        raise StartupError(BAD_URL)
    try:
        return {name: str(value) for name, value in conninfo_to_dict(url).items()}
    except (psycopg.Error, UnicodeError):
        raise StartupError(BAD_URL) from None


@contextmanager
def _cut_off_after(seconds: float, connection: Connection) -> Iterator[None]:
    """libpq has no timeout for a database that is connected but frozen, so this shuts its socket down."""
    with socket.socket(fileno=os.dup(connection.fileno())) as own_socket:

        def cut_off() -> None:
            with suppress(OSError):
                own_socket.shutdown(socket.SHUT_RDWR)

        timer = threading.Timer(seconds, cut_off)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
