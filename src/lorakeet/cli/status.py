"""`lorakeet status`."""

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from lorakeet.cli import options

if TYPE_CHECKING:
    from rich.console import Group

    from lorakeet.protos.inference_pb2 import GetServerInfoResponse


@click.command()
@options.server
@click.option("--watch", is_flag=True, help="Refreshes every second, with rates, until Ctrl-C.")
def status(watch: bool, **connection: Any) -> None:
    """Shows a running server's replicas, queues and memory.

    Example: lorakeet status --watch
    """
    from rich.console import Console
    from rich.live import Live

    from lorakeet.clients import ServerError

    console = Console()
    with options.connect(connection) as client:
        before, then = client.server_info(), time.monotonic()
        if not watch:
            console.print(_render(before, ""))
            return
        with Live(_render(before, ""), console=console, auto_refresh=False) as live:
            show: Callable[[Any], object] = partial(live.update, refresh=True) if console.is_terminal else console.print
            show(_render(before, ""))
            while True:
                time.sleep(1)
                try:
                    info, now = client.server_info(), time.monotonic()
                except ServerError as error:
                    show(f"No answer: {error.code.name}")
                    continue
                rate = max(0, info.generated_tokens - before.generated_tokens) / (now - then)
                show(_render(info, f", {rate:.0f} a second"))
                before, then = info, now


def _render(info: "GetServerInfoResponse", rate: str) -> "Group":
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    table = Table("replica", "executors", "running", "waiting", "KV pages", "adapters in use", box=None)
    for index, replica in enumerate(info.replicas):
        executors = [f"{e.host} pid {e.pid} {e.device} {e.kernels}" for e in info.executors if e.replica == index]
        table.add_row(
            f"{index}{' (draining)' * replica.draining}",
            Text("\n".join(executors)),
            *map(str, (replica.running_requests, replica.waiting_requests)),
            f"{replica.kv_pages_in_use}/{replica.kv_pages}",
            f"{replica.adapters_in_use}/{replica.resident_adapters}",
        )
    summary = (
        f"Lorakeet {info.version}: {info.model}, context {info.max_context_tokens}\n"
        f"Requests: {info.running_requests} running, {info.waiting_requests} waiting. "
        f"Restarts: {info.executor_restarts}\n"
        f"Tokens: {info.prompt_tokens} in prompts, {info.generated_tokens} generated{rate}"
    )
    return Group(Text(summary), table if info.replicas else Text("No executor is ready."))
