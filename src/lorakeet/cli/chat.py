"""`lorakeet chat`."""

import contextlib
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lorakeet.cli import options
from lorakeet.cli.completion import adapter_names
from lorakeet.cli.connecting import connect, connection_options, take_connection
from lorakeet.common.config import BASE_NAME

if TYPE_CHECKING:
    from lorakeet.clients import Client

HELP = f"""\
/adapter NAME      switches, and keeps the conversation. The model itself is `{BASE_NAME}`
/compare NAME ...  answers with several, side by side
/adapters          lists the names
/image FILE        adds an image to the next message
/reset             forgets the conversation
/quit              ends, as does Ctrl-D. Ctrl-C stops an answer"""

History = list[dict[str, Any]]


class Conversation:
    """A chat with one adapter, or with several side by side. Each adapter sees only its own earlier answers."""

    def __init__(
        self, client: "Client", connection: dict[str, Any], system: str | None, sampling: dict[str, Any]
    ) -> None:
        self._client = client
        self._connection = connection
        self._sampling = sampling
        self._opening: History = []
        if system:
            self._opening.append({"role": "system", "content": system})
        self._histories = {"": list(self._opening)}  # by chosen adapter
        self._images: list[dict[str, bytes]] = []  # for the next message

    @property
    def prompt(self) -> str:
        """The text in front of the user's cursor, which names the chosen adapters."""
        names = [adapter or BASE_NAME for adapter in self._histories]
        return ", ".join(names) + "> "

    def choose(self, adapters: list[str]) -> None:
        """Lets these adapters answer from now on. A newcomer takes over the history of the first earlier one."""
        for adapter in adapters:
            self._client.tokenize([0], adapter=adapter)  # The server refuses an unknown or a broken adapter here.
        inherited = next(iter(self._histories.values()))
        self._histories = {adapter: list(self._histories.get(adapter, inherited)) for adapter in adapters}

    def run_command(self, words: list[str]) -> None:
        match words:
            case ["/adapter" | "/compare", *names] if names:
                self.choose(names)
            case ["/adapters"]:
                names = [adapter.name for adapter in self._client.list_adapters()]
                click.echo(" ".join(names if BASE_NAME in names else [BASE_NAME, *names]))
            case ["/image", file]:
                self._images.append({"image": Path(file).expanduser().read_bytes()})
            case ["/reset"]:
                self._histories = {adapter: list(self._opening) for adapter in self._histories}
                self._images = []
            case _:
                click.echo(HELP)

    def say(self, text: str) -> None:
        """Sends a message and prints the replies. If that fails or is interrupted, the histories stay as they were."""
        message = {"role": "user", "content": [*self._images, text]}
        self._images = []
        chats = {adapter: [*history, message] for adapter, history in self._histories.items()}

        if len(chats) == 1:
            (adapter,) = chats
            replies = {adapter: self._ask_one(adapter, chats[adapter])}
        else:
            replies = self._ask_side_by_side(chats)

        for adapter, reply in replies.items():
            self._histories[adapter] = [*chats[adapter], {"role": "assistant", "content": reply}]

    def _ask_one(self, adapter: str, chat: History) -> str:
        reply = ""
        for response in self._client.chat(chat, adapter=adapter, **self._sampling):
            click.echo(response.text, nl=False)
            reply += response.text
        click.echo("\n")
        return reply

    def _ask_side_by_side(self, chats: dict[str, History]) -> dict[str, str]:
        import asyncio

        from lorakeet.cli.columns import stream_columns
        from lorakeet.clients import AsyncClient

        async def ask_all() -> dict[str, str]:
            async with AsyncClient(**self._connection) as client:
                answers = await stream_columns(
                    adapters=list(chats),
                    ask=lambda adapter: client.chat(chats[adapter], adapter=adapter, **self._sampling),
                )
            return {answer.adapter: answer.text for answer in answers}

        if not sys.stdin.isatty():
            click.echo()  # No typed line has ended the prompt's, and the table needs the whole width.
        return asyncio.run(ask_all())


@click.command(epilog=f"\b\n{HELP}")
@connection_options
@click.option(
    "--adapter",
    "names",
    multiple=True,
    shell_complete=adapter_names,
    help="Repeat it to compare several. Default: the base model.",
)
@click.option("--system", help="A system message.")
@click.option("--max-tokens", type=options.COUNT, metavar="N", default=512, show_default=True)
@click.option("--temperature", type=float, help="0 is greedy. Default: the model's.")
def chat(names: tuple[str, ...], system: str | None, **settings: Any) -> None:
    """Chats with a running server in the terminal.

    Example: lorakeet chat --adapter base --adapter pirate
    """
    connection = take_connection(settings)
    with connect(connection) as client:
        conversation = Conversation(client, connection, system, sampling=settings)
        conversation.choose(list(names) or [""])
        if sys.stdin.isatty():
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  Importing it gives input() editing and history.
            click.echo("/help lists the commands.")

        while True:
            try:
                line = input(conversation.prompt).strip()
            except EOFError:
                return
            if line in ("/quit", "/exit"):
                return
            _handle_line(conversation, line)


def _handle_line(conversation: Conversation, line: str) -> None:
    """Runs a command or sends a message. Neither a failure nor Ctrl-C ends the chat."""
    from lorakeet.clients import ServerError

    try:
        if line.startswith("/"):
            conversation.run_command(shlex.split(line))
        elif line:
            conversation.say(line)
    except KeyboardInterrupt:
        click.echo()
    except (ServerError, OSError, ValueError) as error:
        click.echo(f"Error: {error}", err=True)
