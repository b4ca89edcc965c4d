"""`lorakeet batch`."""

import asyncio
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast

import click

from lorakeet.cli import options
from lorakeet.cli.connecting import connect, connection_options, take_connection
from lorakeet.common.errors import one_line
from lorakeet.common.extras import require_extra
from lorakeet.common.scratch import scratch_folder

if TYPE_CHECKING:
    from lorakeet.clients.batch_files.backlog import Backlog
    from lorakeet.clients.batch_files.lines import Job
    from lorakeet.clients.connection import ConnectionOptions

UNSEEN_PROGRESS_SECONDS = 10  # between the lines of progress, where they do not go to a terminal


@click.command()
@click.argument("source", metavar="IN", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("target", metavar="OUT", type=click.Path(dir_okay=False, path_type=Path))
@connection_options
@click.option("--concurrency", type=options.COUNT, default=256, show_default=True, metavar="N", help="Open requests.")
@click.option("--model", help="Starts a server of its own for this model, in place of --server.")
@click.option("--adapter", multiple=True, metavar="NAME=SOURCE", help="For that server. Repeatable.")
@click.option("--adapter-dir", multiple=True, type=options.FOLDER, help="For that server. Repeatable.")
@click.option("--state-dir", type=options.FOLDER, help="For that server.")
@options.file("--config", "For that server: a TOML file of any settings of `lorakeet serve`.")
def batch(source: Path, target: Path, concurrency: int, model: str | None, **settings: Any) -> None:
    """Runs the requests of IN, a file in OpenAI's batch format, and adds their results to OUT.

    Run it again to resume. Needs lorakeet[gateway]. Example: lorakeet batch requests.jsonl results.jsonl
    """
    connection = take_connection(settings)
    if not model and any(settings.values()):
        raise click.UsageError("--adapter, --adapter-dir, --state-dir and --config go with --model")
    if model and click.get_current_context().get_parameter_source("server") is click.core.ParameterSource.COMMANDLINE:
        raise click.UsageError("give --server or --model, not both")
    require_extra("gateway", "a batch")
    from lorakeet.clients import ServerError
    from lorakeet.clients.batch_files.backlog import Backlog
    from lorakeet.clients.batch_files.lines import read_jobs
    from lorakeet.clients.batch_files.results import open_results
    from lorakeet.clients.local import local_server

    try:
        with ExitStack() as stack:
            backlog = stack.enter_context(closing(Backlog(stack.enter_context(scratch_folder()) / "backlog")))
            backlog.add(read_jobs(source))
            total = len(backlog)
            results = stack.enter_context(open_results(target, backlog))
            if model and len(backlog):
                connection["server"] = stack.enter_context(local_server(model, settings))
            _run(backlog, total, results, connection, concurrency)
    except (ServerError, OSError, ValueError) as error:
        raise click.ClickException(str(error)) from error


def _run(backlog: "Backlog", total: int, results: BinaryIO, connection: dict[str, Any], concurrency: int) -> None:
    from tqdm import tqdm

    from lorakeet.clients.batch_files.runner import run_backlog
    from lorakeet.clients.connection import Connection

    count = len(backlog)
    if count:
        with connect(connection) as client:
            client.server_info()  # A wrong address or key then fails at once.
    server = Connection(connection.pop("server"), cast("ConnectionOptions", connection))
    failures = 0
    interval = 0.1 if sys.stderr.isatty() else UNSEEN_PROGRESS_SECONDS
    with tqdm(total=total, initial=total - count, unit=" lines", mininterval=interval) as progress:

        def on_result(job: "Job", complaint: str) -> None:
            nonlocal failures
            progress.update()
            if complaint:
                failures += 1
                progress.write(f"Line {job.line}: {one_line(complaint)}", file=sys.stderr)

        asyncio.run(run_backlog(backlog, results, server, concurrency, on_result))
    click.echo(f"Answered: {count - failures}. Failed: {failures}. Already in the output: {total - count}.", err=True)
