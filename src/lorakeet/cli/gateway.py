"""`lorakeet gateway`."""

from typing import TYPE_CHECKING, Any, cast

import click

from lorakeet.cli.connecting import address_option, tls_options
from lorakeet.common.logs import set_up_logging

if TYPE_CHECKING:
    from lorakeet.clients.connection import ConnectionOptions


@click.command()
@address_option
@tls_options
@click.option("--listen", default="127.0.0.1:8000", show_default=True, metavar="HOST:PORT")
@click.option("--allow-unauthenticated", is_flag=True, help="Listens beyond loopback for a server without API keys.")
def gateway(server: str, listen: str, allow_unauthenticated: bool, **tls: Any) -> None:
    """Serves OpenAI's HTTP API in front of a running server. Needs lorakeet[gateway].

    Example: lorakeet gateway --server 127.0.0.1:50051 --listen 127.0.0.1:8000
    """
    set_up_logging("gateway")
    try:
        from lorakeet.clients.gateway.app import run_gateway
    except ModuleNotFoundError as error:
        raise click.ClickException(f"the gateway needs the extra lorakeet[gateway]: {error}") from error

    run_gateway(server, cast("ConnectionOptions", tls), listen, allow_unauthenticated)
