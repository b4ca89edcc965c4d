"""`lorakeet chat`."""

import contextlib
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lorakeet.cli import options

if TYPE_CHECKING:
    from lorakeet.clients import Client

BASE = "base"
HELP = f"""\
/adapter NAME      switches, and keeps the conversation. The model itself is `{BASE}`
/compare NAME ...  answers with several, side by side
/adapters          lists the names
/image FILE        adds an image to the next message
/reset             forgets the conversation
/quit              ends, as does Ctrl-D. Ctrl-C stops an answer"""


class Conversation:
    """While adapters are compared, each sees its own earlier answers."""

    def __init__(
        self, client: "Client", connection: dict[str, Any], system: str | None, sampling: dict[str, Any]
    ) -> None:
        self._client, self._connection, self._sampling = client, connection, sampling
        self._opening = [{"role": "system", "content": system}] if system else []
        self._histories: dict[str, list[dict[str, Any]]] = {"": list(self._opening)}
        self._images: list[dict[str, bytes]] = []

    @property
    def prompt(self) -> str:
        return f"{', '.join(name or BASE for name in self._histories)}> "

    def choose(self, names: list[str]) -> None:
        adapters = ["" if name == BASE else name for name in names]
        for adapter in adapters:
            self._client.tokenize([0], adapter=adapter)  # An unknown or a broken one is refused now.
        first = next(iter(self._histories.values()))
        self._histories = {adapter: list(self._histories.get(adapter, first)) for adapter in adapters}

    def obey(self, command: list[str]) -> None:
        match command:
            case ["/adapter" | "/compare", *names] if names:
                self.choose(names)
            case ["/adapters"]:
                click.echo(" ".join([BASE, *(adapter.name for adapter in self._client.list_adapters())]))
            case ["/image", file]:
                self._images.append({"image": Path(file).expanduser().read_bytes()})
            case ["/reset"]:
                self._histories, self._images = {name: list(self._opening) for name in self._histories}, []
            case _:
                click.echo(HELP)

    def say(self, text: str) -> None:
        """A message that fails or is interrupted leaves no trace."""
        message, self._images = {"role": "user", "content": [*self._images, text]}, []
        chats = {name: [*history, message] for name, history in self._histories.items()}
        replies = self._side_by_side(chats) if len(chats) > 1 else [self._alone(*next(iter(chats.items())))]
        for (name, messages), reply in zip(chats.items(), replies, strict=True):
            self._histories[name] = [*messages, {"role": "assistant", "content": reply}]

    def _alone(self, adapter: str, messages: list[dict[str, Any]]) -> str:
        reply = ""
        for response in self._client.chat(messages, adapter=adapter, **self._sampling):
            click.echo(response.text, nl=False)
            reply += response.text
        click.echo("\n")
        return reply

    def _side_by_side(self, chats: dict[str, list[dict[str, Any]]]) -> list[str]:
        import asyncio

        from lorakeet.cli.columns import stream_columns
        from lorakeet.clients import AsyncClient

        async def ask_all() -> list[str]:
            async with AsyncClient(**self._connection) as client:
                answers = await stream_columns(
                    [*chats], lambda name: client.chat(chats[name], adapter=name, **self._sampling)
                )
            return [answer.text for answer in answers]

        return asyncio.run(ask_all())


@click.command(epilog=f"\b\n{HELP}")
@options.server
@click.option("--adapter", "names", multiple=True, help="Repeat it to compare several. Default: the base model.")
@click.option("--system", help="A system message.")
@click.option("--max-tokens", type=options.COUNT, metavar="N", default=512, show_default=True)
@click.option("--temperature", type=float, help="0 is greedy. Default: the model's.")
def chat(names: tuple[str, ...], system: str | None, **settings: Any) -> None:
    """Chats with a running server in the terminal.

    Example: lorakeet chat --adapter base --adapter pirate
    """
    from lorakeet.clients import ServerError

    with options.connect(connection := options.take_connection(settings)) as client:
        (conversation := Conversation(client, connection, system, settings)).choose(list(names) or [BASE])
        if sys.stdin.isatty():
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  It gives input() editing and history.
            click.echo("/help lists the commands.")
        with contextlib.suppress(EOFError):
            while (line := input(conversation.prompt).strip()) not in ("/quit", "/exit"):
                try:
                    if line.startswith("/"):
                        conversation.obey(shlex.split(line))
                    elif line:
                        conversation.say(line)
                except KeyboardInterrupt:
                    click.echo()
                except (ServerError, OSError, ValueError) as error:
                    click.echo(f"Error: {error}", err=True)
