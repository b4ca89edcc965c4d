"""`lorakeet adapters` and its subcommands."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from lorakeet.cli import compare, options, versions
from lorakeet.cli.completion import adapter_names
from lorakeet.cli.connecting import connect, connection_options
from lorakeet.cli.json_output import json_option, print_json
from lorakeet.cli.versions import DIGEST_WIDTH
from lorakeet.common.logs import set_up_logging
from lorakeet.common.sizes import format_size

if TYPE_CHECKING:
    from lorakeet.protos.inference_pb2 import Adapter

version_options = options.together(
    click.option("--pin", "pinned", is_flag=True, help="Keeps it in device memory."),
    click.option("--hold", is_flag=True, help="Stores the version without making it live."),
    click.option("--note", default="", help="A line to keep with the version, which `history` shows."),
)


@click.group()
def adapters() -> None:
    """Manages a running server's adapters, or checks one without a server.

    Example: lorakeet adapters upload sql ./sql-adapter
    """


for command in (versions.history, versions.promote, versions.rollback, versions.split, compare.compare):
    adapters.add_command(command)


@adapters.command("list")
@json_option
@connection_options
def list_adapters(as_json: bool, **connection: Any) -> None:
    """Lists every adapter, with its warnings or the reason for its refusal.

    Example: lorakeet adapters list
    """
    with connect(connection) as client:
        listed = client.list_adapters()
    if as_json:
        print_json(listed)
    else:
        _print_table(listed)


@adapters.command()
@click.argument("name", shell_complete=adapter_names)
@click.argument("source")
@version_options
@connection_options
def load(name: str, source: str, pinned: bool, hold: bool, note: str, **connection: Any) -> None:
    """Stores NAME's next version from SOURCE, a folder under the server's --adapter-dir.

    Example: lorakeet adapters load sql runs/sql/checkpoint-500
    """
    with connect(connection) as client:
        adapter = client.load_adapter(name, source, pinned=pinned, hold=hold, note=note)
    _print_table([adapter])


@adapters.command()
@click.argument("name", shell_complete=adapter_names)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@version_options
@connection_options
def upload(name: str, folder: Path, pinned: bool, hold: bool, note: str, **connection: Any) -> None:
    """Stores NAME's next version from FOLDER, on this machine.

    Example: lorakeet adapters upload sql ./sql-adapter
    """
    from tqdm import tqdm

    with connect(connection) as client, tqdm(unit="B", unit_scale=True, leave=False, disable=None) as bar:

        def show_progress(sent: int, total: int) -> None:
            bar.total = total
            bar.update(sent - bar.n)

        adapter = client.upload_adapter(name, folder, pinned=pinned, hold=hold, note=note, progress=show_progress)
    _print_table([adapter])


@adapters.command()
@click.argument("name", shell_complete=adapter_names)
@connection_options
def unload(name: str, **connection: Any) -> None:
    """Removes NAME with all its versions, or only NAME@VERSION. Its running requests finish.

    Example: lorakeet adapters unload sql
    """
    with connect(connection) as client:
        client.unload_adapter(name)


@adapters.command()
@click.argument("name", shell_complete=adapter_names)
@click.option("--off", is_flag=True, help="Unpins it.")
@connection_options
def pin(name: str, off: bool, **connection: Any) -> None:
    """Keeps NAME in device memory, also after a restart.

    Example: lorakeet adapters pin sql
    """
    with connect(connection) as client:
        adapter = client.pin_adapter(name, pinned=not off)
    _print_table([adapter])


@adapters.command()
@click.argument("source")
@options.model
@options.dtype
@click.option("--against-peft", is_flag=True, help="Measures the difference from PEFT. Needs lorakeet[peft].")
def check(source: str, model: str, dtype: str, against_peft: bool) -> None:
    """Says what the adapter at SOURCE changes, or why a server would refuse it.

    Example: lorakeet adapters check ./sql-adapter --model HuggingFaceTB/SmolLM2-135M-Instruct
    """
    set_up_logging("check")
    from lorakeet.cli.check import check_adapter

    for line in check_adapter(source, model, dtype, against_peft):
        click.echo(line)


class _Row(NamedTuple):
    """One line of the table of adapters."""

    name: str
    state: str
    pinned: str
    rank: str = "-"
    size: str = "-"
    digest: str = "-"
    version: str = "-"

    def render(self, name_width: int) -> str:
        return (
            f"{self.name:<{name_width}}  {self.state:<14}  {self.pinned:<6}  "
            f"{self.rank:>4}  {self.size:>9}  {self.digest:<{DIGEST_WIDTH}}  {self.version}"
        )


def _print_table(listed: Sequence["Adapter"]) -> None:
    header = _Row("NAME", "STATE", "PINNED", "RANK", "SIZE", "DIGEST", "VERSION")
    names = [header.name] + [adapter.name for adapter in listed]
    name_width = max(len(name) for name in names)

    click.echo(header.render(name_width))
    for adapter in listed:
        click.echo(_row_of(adapter).render(name_width))
        if adapter.error:
            click.echo(f"  {adapter.error}")
        else:
            for warning in adapter.warnings:
                click.echo(f"  warning: {warning}")


def _row_of(adapter: "Adapter") -> _Row:
    from lorakeet.protos.inference_pb2 import AdapterState

    state = AdapterState.Name(adapter.state).removeprefix("ADAPTER_STATE_").lower()
    pinned = "yes" if adapter.pinned else "no"
    if not adapter.digest:  # The server has not read the adapter, or has refused it.
        return _Row(name=adapter.name, state=state, pinned=pinned)
    return _Row(
        name=adapter.name,
        state=state,
        pinned=pinned,
        rank=str(adapter.rank),
        size=format_size(adapter.size_bytes),
        digest=adapter.digest[:DIGEST_WIDTH],
        version=f"{adapter.version} (held)" if adapter.held else str(adapter.version or "-"),
    )
