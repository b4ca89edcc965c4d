"""`lorakeet generate`."""

import sys
from pathlib import Path
from typing import Any

import click

from lorakeet.cli import options
from lorakeet.cli.connecting import connect, connection_options, take_connection
from lorakeet.common.text_files import read_text_file


@click.command()
@click.argument("prompt")
@connection_options
@click.option("--adapter", help="Default: the base model.")
@click.option("--blend", multiple=True, callback=options.parse_pairs, metavar="NAME=WEIGHT", help="Repeatable.")
@click.option("--raw", is_flag=True, help="Continues the text as it stands, without the chat template.")
@click.option(
    "--image",
    "images",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False),
    help="Goes before the prompt, or with --raw in place of an <image> in it. Repeatable.",
)
@click.option("--system", help="A system message.")
@click.option("--max-tokens", type=options.COUNT, metavar="N", help="Default: until the model stops.")
@click.option("--temperature", type=float, help="0 is greedy. Default: the model's.")
@click.option("--top-p", type=float)
@click.option("--top-k", type=int)
@click.option("--seed", type=int)
@click.option("--json-schema", metavar="JSON|FILE", help="Makes the answer fit this schema.")
@click.option("--regex", help="Makes the answer match this.")
@click.option("--choice", "choices", multiple=True, help="Makes the answer one of these. Repeatable.")
@click.option("--stop", multiple=True, help="Ends the text before this string. Repeatable.")
def generate(
    prompt: str,
    blend: dict[str, str],
    raw: bool,
    system: str | None,
    json_schema: str | None,
    choices: tuple[str, ...],
    **settings: Any,
) -> None:
    """Streams a running server's answer to PROMPT, or to standard input if PROMPT is -.

    Example: lorakeet generate "Why is the sky blue?" --adapter pirate
    """
    if raw and system is not None:
        raise click.UsageError("--system is part of a chat, so it cannot go with --raw")
    text = sys.stdin.read() if prompt == "-" else prompt
    connection = take_connection(settings)

    with connect(connection) as client:
        # The remaining settings have the names of the client's options.
        responses = client.generate(
            text if raw else _as_chat(text, system),
            json_schema=_read_schema(json_schema),
            choices=choices or None,
            blend={name: float(weight) for name, weight in blend.items()},
            **settings,
        )
        for response in responses:
            click.echo(response.text, nl=False)
    click.echo()


def _as_chat(text: str, system: str | None) -> list[dict[str, str]]:
    messages = []
    if system is not None:
        messages.append({"role": "system", "content": system})
    messages.append({"role": "user", "content": text})
    return messages


def _read_schema(json_or_path: str | None) -> str | None:
    if not json_or_path or json_or_path.lstrip().startswith("{"):
        return json_or_path
    return read_text_file(Path(json_or_path))
