"""`lorakeet adapters`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lorakeet.cli import options
from lorakeet.common.logs import set_up_logging
from lorakeet.common.sizes import format_size

if TYPE_CHECKING:
    from lorakeet.protos.inference_pb2 import Adapter

pin_flag = click.option("--pin", "pinned", is_flag=True, help="Keeps it in device memory.")


@click.group()
def adapters() -> None:
    """Manages a running server's adapters, or checks one without a server.

    Example: lorakeet adapters upload sql ./sql-adapter
    """


@adapters.command("list")
@options.server
def list_adapters(**connection: Any) -> None:
    """Lists every adapter, with its warnings or the reason for its refusal.

    Example: lorakeet adapters list
    """
    with options.connect(connection) as client:
        _print(client.list_adapters())


@adapters.command()
@click.argument("name")
@click.argument("source")
@options.together(pin_flag, options.server)
def load(name: str, source: str, pinned: bool, **connection: Any) -> None:
    """Registers or replaces NAME from SOURCE, a folder under the server's --adapter-dir.

    Example: lorakeet adapters load sql runs/sql/checkpoint-500
    """
    with options.connect(connection) as client:
        _print([client.load_adapter(name, source, pinned=pinned)])


@adapters.command()
@click.argument("name")
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@options.together(pin_flag, options.server)
def upload(name: str, folder: Path, pinned: bool, **connection: Any) -> None:
    """Registers or replaces NAME from FOLDER, on this machine.

    Example: lorakeet adapters upload sql ./sql-adapter
    """
    from tqdm import tqdm

    with options.connect(connection) as client, tqdm(unit="B", unit_scale=True, leave=False, disable=None) as bar:

        def show(sent: int, total: int) -> None:
            bar.total = total
            bar.update(sent - bar.n)

        adapter = client.upload_adapter(name, folder, pinned=pinned, progress=show)
    _print([adapter])


@adapters.command()
@click.argument("name")
@options.server
def unload(name: str, **connection: Any) -> None:
    """Removes NAME. Its running requests finish.

    Example: lorakeet adapters unload sql
    """
    with options.connect(connection) as client:
        client.unload_adapter(name)


@adapters.command()
@click.argument("name")
@click.option("--off", is_flag=True, help="Unpins it.")
@options.server
def pin(name: str, off: bool, **connection: Any) -> None:
    """Keeps NAME in device memory, also after a restart.

    Example: lorakeet adapters pin sql
    """
    with options.connect(connection) as client:
        _print([client.pin_adapter(name, pinned=not off)])


@adapters.command()
@click.argument("source")
@options.together(options.model, options.dtype)
@click.option("--against-peft", is_flag=True, help="Measures the difference from PEFT. Needs lorakeet[peft].")
def check(source: str, model: str, dtype: str, against_peft: bool) -> None:
    """Says what the adapter at SOURCE changes, or why a server would refuse it.

    Example: lorakeet adapters check ./sql-adapter --model HuggingFaceTB/SmolLM2-135M-Instruct
    """
    set_up_logging("check")
    from lorakeet.cli.check import check_adapter

    for line in check_adapter(source, model, dtype, against_peft):
        click.echo(line)


def _print(listed: Sequence["Adapter"]) -> None:
    from lorakeet.protos.inference_pb2 import AdapterState

    width = max((len(adapter.name) for adapter in listed), default=0)
    row = f"{{:<{max(4, width)}}}  {{:<14}}  {{:<6}}  {{:>4}}  {{:>9}}  {{}}".format
    click.echo(row("NAME", "STATE", "PINNED", "RANK", "SIZE", "DIGEST"))
    for adapter in listed:
        state = AdapterState.Name(adapter.state).removeprefix("ADAPTER_STATE_").lower()
        details = (adapter.rank, format_size(adapter.size_bytes), adapter.digest[:12]) if adapter.digest else ("-",) * 3
        click.echo(row(adapter.name, state, "yes" if adapter.pinned else "no", *details))
        for note in [adapter.error] if adapter.error else [f"warning: {warning}" for warning in adapter.warnings]:
            click.echo(f"  {note}")
