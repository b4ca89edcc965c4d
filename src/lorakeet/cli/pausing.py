"""`lorakeet pause` and `lorakeet resume`."""

from typing import Any

import click

from lorakeet.cli.connecting import connect, connection_options


@click.command()
@connection_options
def pause(**connection: Any) -> None:
    """Freezes a running server's requests until it is resumed. Adapters can still change.

    Example: lorakeet pause
    """
    with connect(connection) as client:
        client.pause()


@click.command()
@connection_options
def resume(**connection: Any) -> None:
    """Lets a paused server's requests go on.

    Example: lorakeet resume
    """
    with connect(connection) as client:
        client.resume()
