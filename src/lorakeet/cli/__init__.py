"""The `lorakeet` command. Each subcommand imports what it needs only when it runs, so that --help is quick."""

from typing import Any

import click

from lorakeet import __version__
from lorakeet.cli import adapters, chat, gateway, generate, servers, status
from lorakeet.common.errors import LorakeetError


class Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except LorakeetError as error:
            raise click.ClickException(" ".join(str(error).split())) from error


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
def main() -> None:
    """Serves many LoRA fine-tunes of one model from one copy of its weights.

    Example: lorakeet demo
    """


for command in (servers.demo, servers.serve, servers.scheduler, servers.executor, gateway.gateway):
    main.add_command(command)
for command in (generate.generate, chat.chat, adapters.adapters, status.status):
    main.add_command(command)
