"""`lorakeet generate`."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lorakeet.cli import options
from lorakeet.cli.completion import adapter_names
from lorakeet.cli.connecting import connect, connection_options, take_connection
from lorakeet.common.text_files import read_text_file

if TYPE_CHECKING:
    from lorakeet.protos.inference_pb2 import GenerateResponse, ToolCall


@click.command()
@click.argument("prompt")
@connection_options
@click.option("--adapter", metavar="NAME[@VERSION]", shell_complete=adapter_names, help="Default: the base model.")
@click.option("--user", help="Under a split, one user always gets the same version.")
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
@options.file("--tools", "A JSON list of tools in OpenAI's form. Each call is printed as a line of JSON.")
@click.option("--tool-choice", metavar="auto|none|required|NAME", help="Whether the model must call a tool.")
def generate(
    prompt: str,
    blend: dict[str, str],
    raw: bool,
    system: str | None,
    json_schema: str | None,
    choices: tuple[str, ...],
    tools: Path | None,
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
            tools=_read_tools(tools) if tools else None,
            **settings,
        )
        _print_reply(responses)


def _print_reply(responses: Iterable["GenerateResponse"]) -> None:
    """Prints the text as it comes, and then the calls. Reasoning that comes apart goes to standard error."""
    is_thinking = False
    has_text = False
    calls: list[ToolCall] = []
    for response in responses:
        if response.reasoning:
            click.echo(response.reasoning, nl=False, err=True)
            is_thinking = True
        if is_thinking and (response.text or response.finish_reason):
            click.echo(err=True)
            is_thinking = False
        click.echo(response.text, nl=False)
        has_text = has_text or bool(response.text)
        calls.extend(response.tool_calls)
    if has_text or not calls:
        click.echo()
    for call in calls:
        click.echo(json.dumps({"name": call.name, "arguments": json.loads(call.arguments)}, ensure_ascii=False))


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


def _read_tools(path: Path) -> list[dict[str, Any]]:
    try:
        tools = json.loads(read_text_file(path))
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f"{path} must hold a list of tools, each a JSON object")
    return tools
