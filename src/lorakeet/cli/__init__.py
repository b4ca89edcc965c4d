"""The `lorakeet` command. Each subcommand imports what it needs only when it runs, so that --help is quick."""

from typing import Any

import click

from lorakeet import __version__
from lorakeet.cli import (
    adapters,
    batch,
    chat,
    classify,
    completion,
    demo,
    doctor,
    gateway,
    generate,
    pausing,
    registry,
    servers,
    status,
)
from lorakeet.common.errors import LorakeetError, one_line


class Commands(click.Group):
    """A group of commands that reports Lorakeet's own errors as one line, without a traceback."""

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except LorakeetError as error:
            raise click.ClickException(one_line(str(error))) from error


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
def main() -> None:
    """Serves many LoRA fine-tunes of one model from one copy of its weights.

    Example: lorakeet demo
    """


# These run a server, or a part of one.
main.add_command(demo.demo)
main.add_command(servers.serve)
main.add_command(servers.scheduler)
main.add_command(servers.executor)

# These are clients of a running server.
main.add_command(adapters.adapters)
main.add_command(batch.batch)
main.add_command(chat.chat)
main.add_command(classify.classify)
main.add_command(gateway.gateway)
main.add_command(generate.generate)
main.add_command(pausing.pause)
main.add_command(pausing.resume)
main.add_command(status.status)

# This works on a fleet's database and store.
main.add_command(registry.registry)

# These need no server.
main.add_command(completion.completion)
main.add_command(doctor.doctor)
