"""How a command reaches a running server: the options that name the server, and the client that they open."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from lorakeet.cli.options import file, together

if TYPE_CHECKING:
    from lorakeet.clients import Client

DEFAULT_SERVER = "127.0.0.1:50051"

address_option = click.option(
    "--server",
    default=DEFAULT_SERVER,
    show_default=True,
    metavar="HOST:PORT",
    envvar="LORAKEET_SERVER",
)
api_key_option = click.option(
    "--api-key",
    envvar="LORAKEET_API_KEY",
    help="Safer as LORAKEET_API_KEY, which `ps` does not show.",
)
tls_options = together(
    click.option("--tls", is_flag=True, help="Uses TLS, trusting the usual authorities."),
    file("--ca-cert", "Uses TLS, trusting this one."),
    file("--client-cert", "For mutual TLS."),
    file("--client-key", "Its private key."),
)
connection_options = together(address_option, api_key_option, tls_options)

# A client's arguments have the same names as the options above.
CONNECTION_SETTINGS = ("server", "api_key", "tls", "ca_cert", "client_cert", "client_key")


def take_connection(settings: dict[str, Any]) -> dict[str, Any]:
    """Removes the values of `connection_options` from a command's settings, and returns them."""
    return {name: settings.pop(name) for name in CONNECTION_SETTINGS}


@contextmanager
def connect(connection: dict[str, Any]) -> Iterator["Client"]:
    """Opens a client. A failed call or a bad input inside the block ends the command with a one-line message."""
    from lorakeet.clients import Client, ServerError, UnavailableError

    try:
        with Client(**connection) as client:
            yield client
    except UnavailableError as error:
        raise click.ClickException(f"{error} (is `lorakeet serve` ready at {connection['server']}?)") from error
    except BrokenPipeError:
        raise  # The reader of our output has gone, and click then ends quietly.
    except (ServerError, OSError, ValueError) as error:
        raise click.ClickException(str(error)) from error
