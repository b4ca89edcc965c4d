"""`lorakeet generate`."""

import sys
from pathlib import Path
from typing import Any

import click

from lorakeet.cli import options


@click.command()
@click.argument("prompt")
@options.server
@click.option("--adapter", help="Default: the base model.")
@click.option("--blend", multiple=True, callback=options.pairs, metavar="NAME=WEIGHT", help="Repeatable.")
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
def generate(prompt: str, blend: dict[str, str], raw: bool, system: str | None, **settings: Any) -> None:
    """Streams a running server's answer to PROMPT, or to standard input if PROMPT is -.

    Example: lorakeet generate "Why is the sky blue?" --adapter pirate
    """
    if raw and system is not None:
        raise click.UsageError("--system is part of a chat, so it cannot go with --raw")
    text = sys.stdin.read() if prompt == "-" else prompt
    chat = [
        {"role": role, "content": content}
        for role, content in (("system", system), ("user", text))
        if content is not None
    ]
    with options.connect(options.take_connection(settings)) as client:
        if (schema := settings["json_schema"]) and not schema.lstrip().startswith("{"):
            settings["json_schema"] = Path(schema).read_text("utf-8-sig")
        settings["choices"] = settings["choices"] or None
        weights = {name: float(weight) for name, weight in blend.items()}
        for response in client.generate(text if raw else chat, blend=weights, **settings):
            click.echo(response.text, nl=False)
    click.echo()
