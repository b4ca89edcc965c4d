"""Measures the tool-calling adapter through a server, on tools, wordings and values that it was not trained on.

usage: python -m scripts.demo_adapters.tools.evaluate [--adapter FOLDER] [--scenes N] [--temperature T] [--failures]

No tool is strict and no call is required, so no grammar helps with a call. Only "as JSON" has a schema.
"""

import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import click

from lorakeet.cli.demo import ADAPTERS, MODEL
from lorakeet.clients import Client
from scripts.demo_adapters.tools.scenes import Conversation, Scenes
from scripts.server import Server

CONCURRENCY = 32
MAX_TOKENS = 128


class Reply(NamedTuple):
    text: str
    calls: list[dict[str, Any]]


def ask(client: Client, conversation: Conversation, **options: Any) -> Reply:
    """Asks for a conversation's last message."""
    asked = conversation.messages[:-1]
    responses = list(client.chat(asked, adapter="tools", json_schema=conversation.schema, **options))
    calls = [call for response in responses for call in response.tool_calls]
    return Reply(
        text="".join(response.text for response in responses),
        calls=[{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls],
    )


def json_or_none(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return None  # MAX_TOKENS cut it short.


def is_right(reply: Reply, conversation: Conversation) -> bool:
    """Calls and JSON must be exact. Words must have no call among them, and must contain each value of the results."""
    expected = [call["function"] for call in conversation.messages[-1].get("tool_calls", [])]
    if reply.calls != expected or "<tool" in reply.text:
        return False
    if conversation.schema:
        return json_or_none(reply.text) == json.loads(conversation.messages[-1]["content"])
    return all(value.lower() in reply.text.lower() for value in conversation.stated)


@click.command(help=__doc__)
@click.option("--adapter", default=ADAPTERS["tools"])
@click.option("--scenes", "count", default=100)
@click.option("--temperature", default=0.0)
@click.option("--failures", is_flag=True, help="Prints each wrong reply.")
def main(adapter: str, count: int, temperature: float, failures: bool) -> None:
    scenes = Scenes(seed=1, held_out=True)
    drawn = [scenes.draw() for _ in range(count)]
    cases = [(scene.tools, conversation) for scene in drawn for conversation in scene.conversations]

    with Server(MODEL, f"--adapter=tools={adapter}") as server, Client(server.address) as client:

        def run_case(index: int) -> Reply:
            tools, conversation = cases[index]
            return ask(client, conversation, tools=tools, temperature=temperature, seed=index, max_tokens=MAX_TOKENS)

        with ThreadPoolExecutor(CONCURRENCY) as threads:
            replies = list(threads.map(run_case, range(len(cases))))

    verdicts = defaultdict(list)
    for (_, conversation), reply in zip(cases, replies, strict=True):
        right = is_right(reply, conversation)
        verdicts[conversation.skill].append(right)
        if failures and not right:
            *_, asked, expected = conversation.messages
            print(f"{asked['content']!r}\n  wanted {expected.get('tool_calls') or expected['content']}\n  got {reply}")
    for skill, rights in sorted(verdicts.items()):
        print(f"{skill:26}{sum(rights):4} of {len(rights):<4}{sum(rights) / len(rights):5.0%}")


if __name__ == "__main__":
    main()
