"""`lorakeet classify`."""

import json
import sys
from typing import Any

import click

from lorakeet.cli.completion import adapter_names
from lorakeet.cli.connecting import connect, connection_options


@click.command()
@click.argument("texts", nargs=-1, required=True, metavar="TEXT...")
@click.option(
    "--adapter",
    required=True,
    metavar="NAME[@VERSION]",
    shell_complete=adapter_names,
    help="A classifier or a reward model.",
)
@connection_options
def classify(texts: tuple[str, ...], adapter: str, **connection: Any) -> None:
    """Prints a line of JSON for each TEXT, with its label and scores. A TEXT of - is standard input.

    Example: lorakeet classify "I loved it" --adapter sentiment
    """
    inputs = [sys.stdin.read() if text == "-" else text for text in texts]
    with connect(connection) as client:
        response = client.classify(inputs, adapter=adapter)
    for result in response.results:
        scores = {"labels": response.labels[:], "probabilities": result.probabilities[:], "logits": result.logits[:]}
        click.echo(json.dumps({"label": result.label, **scores}, ensure_ascii=False))
