"""`lorakeet registry`: moves adapters into and out of the registry that a fleet shares."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from lorakeet.cli.options import FOLDER, together
from lorakeet.common.extras import require_extra

if TYPE_CHECKING:
    from lorakeet.scheduler.adapters.catalog.record import Record
    from lorakeet.scheduler.adapters.shared.opening import SharedRegistry

DEADLINE_SECONDS = 600  # for one query, which may read every name
EXISTING_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
REGISTRY_HELP = "A PostgreSQL database for the names. Safer as LORAKEET_REGISTRY, which `ps` does not show."
STORE_HELP = "Where the registry's files are: s3://BUCKET/PREFIX, or a folder that all servers share."

registry_options = together(
    click.option("--registry", "url", required=True, envvar="LORAKEET_REGISTRY", metavar="URL", help=REGISTRY_HELP),
    click.option(
        "--adapter-store", "store", required=True, envvar="LORAKEET_ADAPTER_STORE", metavar="PLACE", help=STORE_HELP
    ),
)


@click.group()
def registry() -> None:
    """Fills, backs up and restores a shared registry, while its servers run. Needs lorakeet[fleet].

    Example: lorakeet registry backup ./backup
    """


@registry.command("import")
@click.argument("folder", type=EXISTING_FOLDER)
@registry_options
def import_folder(folder: Path, url: str, store: str) -> None:
    """Copies a state folder's adapters in, with their versions, splits and pins. The folder stays as it is.

    Example: lorakeet registry import ./state
    """
    _copy_in(folder, url, store)


@registry.command()
@click.argument("folder", type=FOLDER)
@registry_options
def backup(folder: Path, url: str, store: str) -> None:
    """Writes every name and its files to a new folder, which can also be served as a --state-dir.

    Example: lorakeet registry backup ./backup
    """
    with _opened(url, store, may_be_new=False) as shared:
        from lorakeet.scheduler.adapters.shared.transfer import back_up

        click.echo(f"{folder} has {_count(back_up(shared, folder.absolute()))}.")


@registry.command()
@click.argument("folder", type=EXISTING_FOLDER)
@registry_options
def restore(folder: Path, url: str, store: str) -> None:
    """Copies a backup into a new registry, or mends one whose store has lost files.

    Example: lorakeet registry restore ./backup
    """
    _copy_in(folder, url, store)


def _copy_in(folder: Path, url: str, store: str) -> None:
    with _opened(url, store, may_be_new=True) as shared:
        from lorakeet.scheduler.adapters.shared.transfer import copy_in

        click.echo(f"The registry has the folder's {_count(copy_in(folder, shared))}.")


@contextmanager
def _opened(url: str, store: str, may_be_new: bool) -> Iterator["SharedRegistry"]:
    require_extra("fleet", "--registry")
    from lorakeet.scheduler.adapters.shared.database import Database
    from lorakeet.scheduler.adapters.shared.opening import open_registry
    from lorakeet.scheduler.adapters.shared.schema import has_tables

    with closing(Database(url, DEADLINE_SECONDS)) as database:
        with database.reading() as connection:
            if not may_be_new and not has_tables(connection):
                raise click.ClickException("the database of --registry holds no registry")
        try:
            yield open_registry(database, store)
        except OSError as error:
            raise click.ClickException(str(error)) from error


def _count(records: Sequence["Record"]) -> str:
    versions = sum(len(record.versions) for record in records)
    return f"adapters (names: {len(records)}, versions: {versions})"
