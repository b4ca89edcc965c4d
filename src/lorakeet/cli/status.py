"""`lorakeet status`."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from lorakeet.cli.connecting import connect, connection_options
from lorakeet.cli.json_output import json_option, print_json

if TYPE_CHECKING:
    from rich.console import Console, Group, RenderableType
    from rich.table import Table

    from lorakeet.clients import Client
    from lorakeet.protos.inference_pb2 import AdapterStats, GetServerInfoResponse

REFRESH_SECONDS = 1
WATCHED_ADAPTERS = 20  # the busiest, so that they fit a screen


@click.command()
@connection_options
@click.option("--watch", is_flag=True, help="Refreshes every second, with rates, until Ctrl-C.")
@json_option
def status(watch: bool, as_json: bool, **connection: Any) -> None:
    """Shows a running server's replicas, queues and memory, and what each adapter has served.

    Example: lorakeet status --watch
    """
    from rich.console import Console

    if watch and as_json:
        raise click.UsageError("--watch redraws a screen, so it cannot go with --json")
    console = Console()
    with connect(connection) as client:
        if as_json:
            print_json({"server": client.server_info(), "adapters": client.adapter_stats()})
        elif watch:
            _watch(client, console)
        else:
            console.print(_render(client.server_info(), client.adapter_stats()))


def _watch(client: "Client", console: "Console") -> None:
    from rich.live import Live

    from lorakeet.clients import ServerError

    previous = client.server_info()
    previous_time = time.monotonic()

    first_view = _render(previous, _busiest(client))

    with Live(first_view, console=console, auto_refresh=False) as live:

        def show(view: "RenderableType") -> None:
            if console.is_terminal:
                live.update(view, refresh=True)
            else:
                console.print(view)  # A file or a pipe cannot be redrawn.

        show(first_view)
        while True:
            time.sleep(REFRESH_SECONDS)
            try:
                info = client.server_info()
                adapters = _busiest(client)
            except ServerError as error:
                show(f"No answer: {error.code.name}")
                continue
            now = time.monotonic()
            new_tokens = max(0, info.generated_tokens - previous.generated_tokens)  # A restart resets the count.
            show(_render(info, adapters, tokens_per_second=new_tokens / (now - previous_time)))
            previous = info
            previous_time = now


def _busiest(client: "Client") -> list["AdapterStats"]:
    return sorted(client.adapter_stats(), key=lambda stats: -stats.requests)[:WATCHED_ADAPTERS]


def _render(
    info: "GetServerInfoResponse", adapters: Sequence["AdapterStats"], tokens_per_second: float | None = None
) -> "Group":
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
    if info.paused:
        summary += "\nPaused: no request runs until `lorakeet resume`."
    replicas = _replica_table(info) if info.replicas else Text("No executor is ready.")
    if not adapters:
        return Group(Text(summary), replicas)
    return Group(Text(summary), replicas, Text(), _adapter_table(adapters))


def _adapter_table(adapters: Sequence["AdapterStats"]) -> "Table":
    from rich.table import Column, Table
    from rich.text import Text

    titles = ("version", "requests", "errors", "tokens\nin", "tokens\nout", "first\ntoken", "cold\nloads")
    table = Table(Column("adapter", overflow="fold"), *(Column(title, justify="right") for title in titles), box=None)
    for stats in adapters:
        counts = (stats.requests, stats.errors, stats.prompt_tokens, stats.generated_tokens)
        first_token = f"{1000 * stats.mean_first_token_seconds:.0f} ms" if stats.mean_first_token_seconds else "-"
        table.add_row(Text(stats.adapter), stats.version or "-", *map(str, counts), first_token, str(stats.cold_loads))
    return table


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
