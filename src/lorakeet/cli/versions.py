"""The subcommands of `lorakeet adapters` that show a name's versions and choose among them."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import click

from lorakeet.cli.completion import adapter_names
from lorakeet.cli.connecting import connect, connection_options
from lorakeet.cli.json_output import json_option, print_json

if TYPE_CHECKING:
    from lorakeet.protos.inference_pb2 import AdapterVersion

DIGEST_WIDTH = 12
TITLES = ("VERSION", "STATE", "REQUESTS", "CREATED", "DIGEST", "NOTE")


@click.command()
@click.argument("name", shell_complete=adapter_names)
@json_option
@connection_options
def history(name: str, as_json: bool, **connection: Any) -> None:
    """Lists NAME's versions, oldest first.

    Example: lorakeet adapters history sql
    """
    with connect(connection) as client:
        versions = client.list_versions(name)
    if as_json:
        print_json(versions)
    else:
        _print_versions(versions)


@click.command()
@click.argument("name", shell_complete=adapter_names)
@click.argument("version")
@connection_options
def promote(name: str, version: str, **connection: Any) -> None:
    """Makes VERSION live, and ends any split. It is a number, or the start of a digest.

    Example: lorakeet adapters promote sql 2
    """
    with connect(connection) as client:
        _print_versions(client.promote_version(name, version))


@click.command()
@click.argument("name", shell_complete=adapter_names)
@connection_options
def rollback(name: str, **connection: Any) -> None:
    """Goes back to the version that was live before. It also ends a split.

    Example: lorakeet adapters rollback sql
    """
    with connect(connection) as client:
        _print_versions(client.roll_back_adapter(name))


@click.command()
@click.argument("name", shell_complete=adapter_names)
@click.argument("weights", nargs=-1, required=True, metavar="VERSION=WEIGHT...")
@connection_options
def split(name: str, weights: Sequence[str], **connection: Any) -> None:
    """Shares NAME's requests among versions. Each `user` keeps to one of them.

    Example: lorakeet adapters split sql 1=90 2=10
    """
    by_version = _parse_weights(weights)
    with connect(connection) as client:
        _print_versions(client.split_adapter(name, by_version))


def _parse_weights(pairs: Sequence[str]) -> dict[str, float]:
    weights = {}
    for pair in pairs:
        version, _, weight = pair.partition("=")
        if version in weights:
            raise click.UsageError(f"version {version} is given twice")
        try:
            weights[version] = float(weight.removesuffix("%"))
        except ValueError:
            raise click.UsageError(f"{pair!r} is not VERSION=WEIGHT, such as 2=10") from None
    return weights


def _print_versions(versions: Sequence["AdapterVersion"]) -> None:
    rows = [TITLES, *map(_row_of, versions)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        click.echo("  ".join(cells).rstrip())


def _row_of(version: "AdapterVersion") -> tuple[str, ...]:
    marks = {"live": version.live, "held": version.held, "pinned": version.pinned}
    state = ",".join(mark for mark, applies in marks.items() if applies)
    share = f"{100 * version.share:.4g}%" if version.share else "-"
    created = datetime.fromtimestamp(version.created_seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return str(version.number), state or "-", share, created, version.digest[:DIGEST_WIDTH], version.note
