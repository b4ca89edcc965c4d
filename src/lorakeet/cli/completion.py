"""`lorakeet completion`, and the names that a shell asks for."""

import os
import re

import click
from click.shell_completion import get_completion_class

from lorakeet.cli.connecting import DEFAULT_SERVER

PROGRAM = "lorakeet"
VARIABLE = "_LORAKEET_COMPLETE"  # Click answers a shell when this is set.
SERVER_SECONDS = 1
PLAIN_WORD = re.compile(r"[\w@%+=:./-]+")  # A shell would put any other name on its command line unquoted.


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Prints the script with which a shell completes commands, flags and adapters' names.

    Example: lorakeet completion bash >> ~/.bashrc
    """
    completer = get_completion_class(shell)
    assert completer
    click.echo(completer(context.find_root().command, {}, PROGRAM, VARIABLE).source())


def adapter_names(context: click.Context, _parameter: click.Parameter, start: str) -> list[str]:
    """Asks the server that the command would call. If it does not answer at once, there is nothing to offer."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from lorakeet.clients import Client, ServerError

    settings = context.params
    tls = {name: settings[name] for name in ("tls", "ca_cert", "client_cert", "client_key") if settings.get(name)}
    server = settings.get("server") or DEFAULT_SERVER
    try:
        with Client(server, api_key=settings.get("api_key"), timeout=SERVER_SECONDS, **tls) as client:
            names = [adapter.name for adapter in client.list_adapters()]
    except (ServerError, OSError, ValueError):
        return []
    return [name for name in names if name.startswith(start) and PLAIN_WORD.fullmatch(name)]
