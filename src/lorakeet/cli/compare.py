"""`lorakeet adapters compare`."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lorakeet.cli import options
from lorakeet.cli.completion import adapter_names
from lorakeet.cli.connecting import connect, connection_options
from lorakeet.common.text_files import read_text_file

if TYPE_CHECKING:
    from lorakeet.cli.divergence import Comparison, Prompt

PROMPTS_AT_ONCE = 8


@click.command()
@click.argument("first", metavar="A", shell_complete=adapter_names)
@click.argument("second", metavar="B", shell_complete=adapter_names)
@click.option(
    "--prompts",
    "prompts_file",
    required=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help='One prompt on each line. In a .jsonl file, each line is an object with "prompt" or "messages".',
)
@click.option("--raw", is_flag=True, help="Continues each text as it stands, without the chat template.")
@click.option("--max-tokens", type=options.COUNT, default=128, show_default=True, metavar="N")
@connection_options
def compare(first: str, second: str, prompts_file: Path, raw: bool, max_tokens: int, **connection: Any) -> None:
    """Shows the greedy answers of A and B side by side, with their agreement and KL divergence.

    Each is a name, NAME@VERSION, or base. Example: lorakeet adapters compare sql@1 sql@2 --prompts prompts.txt
    """
    from lorakeet.cli.divergence import compare_on
    from lorakeet.clients import BadRequestError

    with connect(connection) as client:
        prompts = read_prompts(prompts_file, raw)

        def compare_line(line: int) -> "Comparison":
            try:
                return compare_on(client, prompts[line], first, second, max_tokens)
            except BadRequestError as error:
                raise ValueError(f"{prompts_file}, line {line}: {error}") from error

        comparisons = []
        with ThreadPoolExecutor(PROMPTS_AT_ONCE) as threads:
            for prompt, comparison in zip(prompts.values(), threads.map(compare_line, prompts), strict=True):
                _print_answers(prompt, comparison)
                comparisons.append(comparison)
    same = sum(comparison.first.text == comparison.second.text for comparison in comparisons)
    click.echo(f"Identical answers: {same} of {len(comparisons)}. {_describe_scores(comparisons)}")


def read_prompts(file: Path, raw: bool) -> dict[int, "Prompt"]:
    """Returns the prompts by the numbers of their lines. Blank lines are passed over."""
    try:
        lines = read_text_file(file).replace("\r", "\n").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not in UTF-8, -16 or -32: {error}") from error
    prompts: dict[int, Prompt] = {}
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        prompt = _parse_json_line(line, f"{file}, line {number}") if file.suffix.lower() == ".jsonl" else line
        if isinstance(prompt, str) and not raw:
            prompt = [{"role": "user", "content": prompt}]
        prompts[number] = prompt
    if not prompts:
        raise ValueError(f"{file} has no prompts")
    return prompts


def _parse_json_line(line: str, where: str) -> "Prompt":
    try:
        entry = json.loads(line)
    except ValueError as error:
        raise ValueError(f"{where} is not JSON: {error}") from error
    match entry:
        case {"prompt": str(text), **others} if not others:
            return text
        case {"messages": [{}, *_] as messages, **others} if not others and all(map(_is_message, messages)):
            return list(messages)
    raise ValueError(f'{where} must have only "prompt" with a text, or only "messages" with a role and a text each')


def _is_message(entry: object) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("role"), str) and isinstance(entry.get("content"), str)


def _print_answers(prompt: "Prompt", comparison: "Comparison") -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    # Everything is wrapped in Text, so that rich does not read square brackets in it as markup.
    question = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    table = Table(title=Text(question, "bold"), title_justify="left", expand=True)
    answers = (comparison.first, comparison.second)
    for answer in answers:
        table.add_column(Text(answer.label), ratio=1, overflow="fold")
    table.add_row(*(Text(answer.text) for answer in answers))
    Console().print(table)
    click.echo(f"{_describe_scores([comparison])}\n")


def _describe_scores(comparisons: Sequence["Comparison"]) -> str:
    tokens = sum(len(comparison.divergences) for comparison in comparisons)
    agreed = sum(comparison.agreed for comparison in comparisons)
    divergence = sum(sum(comparison.divergences) for comparison in comparisons)
    return (
        f"Agreement: {agreed / tokens:.1%} of {tokens} tokens. KL divergence: {divergence / tokens:.4g} nats a token."
    )
