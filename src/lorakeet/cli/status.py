"""`lorakeet status`."""

import time
from typing import TYPE_CHECKING, Any

import click

from lorakeet.cli.connecting import connect, connection_options

if TYPE_CHECKING:
    from rich.console import Console, Group, RenderableType
    from rich.table import Table

    from lorakeet.clients import Client
    from lorakeet.protos.inference_pb2 import GetServerInfoResponse

REFRESH_SECONDS = 1


@click.command()
@connection_options
@click.option("--watch", is_flag=True, help="Refreshes every second, with rates, until Ctrl-C.")
def status(watch: bool, **connection: Any) -> None:
    """Shows a running server's replicas, queues and memory.

    Example: lorakeet status --watch
    """
    from rich.console import Console

    console = Console()
    with connect(connection) as client:
        if watch:
            _watch(client, console)
        else:
            console.print(_render(client.server_info()))


def _watch(client: "Client", console: "Console") -> None:
    from rich.live import Live

    from lorakeet.clients import ServerError

    previous = client.server_info()
    previous_time = time.monotonic()

    with Live(_render(previous), console=console, auto_refresh=False) as live:

        def show(view: "RenderableType") -> None:
            if console.is_terminal:
                live.update(view, refresh=True)
            else:
                console.print(view)  # A file or a pipe cannot be redrawn.

        show(_render(previous))
        while True:
            time.sleep(REFRESH_SECONDS)
            try:
                info = client.server_info()
            except ServerError as error:
                show(f"No answer: {error.code.name}")
                continue
            now = time.monotonic()
            new_tokens = max(0, info.generated_tokens - previous.generated_tokens)  # A restart resets the count.
            show(_render(info, tokens_per_second=new_tokens / (now - previous_time)))
            previous = info
            previous_time = now


def _render(info: "GetServerInfoResponse", tokens_per_second: float | None = None) -> "Group":
    from rich.console import Group
    from rich.text import Text

    summary = (
        f"Lorakeet {info.version}: {_model_label(info)}, context {info.max_context_tokens}\n"
        f"Requests: {info.running_requests} running, {info.waiting_requests} waiting. "
        f"Restarts: {info.executor_restarts}\n"
        f"Tokens: {info.prompt_tokens} in prompts, {info.generated_tokens} generated"
    )
    if tokens_per_second is not None:
        summary += f", {tokens_per_second:.0f} a second"
    if not info.replicas:
        return Group(Text(summary), Text("No executor is ready."))
    return Group(Text(summary), _replica_table(info))


def _model_label(info: "GetServerInfoResponse") -> str:
    other_names = [name for name in info.served_model_names if name != info.model]
    if not other_names:
        return info.model
    return f"{', '.join(other_names)} ({info.model})"


def _replica_table(info: "GetServerInfoResponse") -> "Table":
    from rich.table import Table
    from rich.text import Text

    table = Table("replica", "executors", "running", "waiting", "KV pages", "adapters in use", box=None)
    for index, replica in enumerate(info.replicas):
        label = str(index)
        if replica.draining:
            label += " (draining)"
        executors = [
            f"{executor.host} pid {executor.pid} {executor.device} {executor.kernels}"
            for executor in info.executors
            if executor.replica == index
        ]
        table.add_row(
            label,
            Text("\n".join(executors)),
            str(replica.running_requests),
            str(replica.waiting_requests),
            f"{replica.kv_pages_in_use}/{replica.kv_pages}",
            f"{replica.adapters_in_use}/{replica.resident_adapters}",
        )
    return table
