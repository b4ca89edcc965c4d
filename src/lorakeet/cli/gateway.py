"""`lorakeet gateway`."""

import re
from typing import TYPE_CHECKING, Any, cast

import click

from lorakeet.cli import options
from lorakeet.cli.connecting import DEFAULT_SERVER, tls_options
from lorakeet.common.extras import require_extra
from lorakeet.common.logs import set_up_logging

if TYPE_CHECKING:
    from lorakeet.clients.connection import ConnectionOptions

ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/?#@*,\s]+")
DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def _read_origins(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> list[str]:
    """Spells each origin as a browser does, because no other spelling would ever match."""
    origins = []
    for text in given:
        origin = text.lower().removesuffix("/")
        if not ORIGIN.fullmatch(origin):
            raise click.BadParameter(f"{text!r} is not an origin, such as https://example.com:8443, or * for any")
        scheme, _, _ = origin.partition(":")
        origins.append(origin.removesuffix(DEFAULT_PORTS.get(scheme, "")))
    return origins


origin_option = click.option(
    "--allow-origin",
    "allowed_origins",
    multiple=True,
    metavar="ORIGIN",
    callback=_read_origins,
    help="Lets web pages from this origin call the gateway. It can be repeated.",
)


@click.command()
@click.option(
    "--server",
    "servers",
    multiple=True,
    default=[DEFAULT_SERVER],
    show_default=True,
    metavar="HOST:PORT",
    envvar="LORAKEET_SERVER",
    help="Repeatable, and a DNS name stands for all of its addresses. A stream then outlives its server.",
)
@tls_options
@click.option("--listen", default="127.0.0.1:8000", show_default=True, metavar="HOST:PORT")
@click.option("--allow-unauthenticated", is_flag=True, help="Listens beyond loopback for a server without API keys.")
@origin_option
@options.log_format
def gateway(
    servers: tuple[str, ...],
    listen: str,
    allow_unauthenticated: bool,
    allowed_origins: list[str],
    log_format: str,
    **tls: Any,
) -> None:
    """Serves OpenAI's HTTP API in front of running servers. Needs lorakeet[gateway].

    `lorakeet serve --http` runs a server and its gateway together.

    Example: lorakeet gateway --server 127.0.0.1:50051 --listen 127.0.0.1:8000
    """
    set_up_logging("gateway", log_format=log_format)
    require_extra("gateway", "the gateway")
    from lorakeet.clients.gateway.app import run_gateway

    run_gateway(servers, cast("ConnectionOptions", tls), listen, allow_unauthenticated, allowed_origins)
