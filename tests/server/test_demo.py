"""The demo's tool-calling adapter on the real model, through the client, `lorakeet generate` and the demo's loop."""

import asyncio
import io
import json
from pathlib import Path

import pytest
from rich.cells import cell_len
from rich.console import Console
from transformers import AutoTokenizer

from lorakeet.cli import demo, demo_display, demo_tools
from lorakeet.cli.answers import Answer
from lorakeet.clients import AsyncClient, Client
from lorakeet.protos import inference_pb2 as pb
from scripts.demo_adapters.tools.scenes import Scenes
from scripts.server import Server
from tests.support.calls import ask
from tests.support.commands import run

GREEDY = {"adapter": "tools", "temperature": 0, "max_tokens": 96}
# Neither the tool, its argument nor the question is in the adapter's training data.
QUESTION = "What is the depth of Loch Ness?"
DEPTH_TOOL = {
    "type": "function",
    "function": {
        "name": "get_depth",
        "description": "Get the depth of a lake.",
        "parameters": {"type": "object", "properties": {"lake": {"type": "string"}}, "required": ["lake"]},
    },
}


@pytest.fixture(scope="module")
def server():
    with Server(demo.MODEL, f"--adapter=tools={demo.ADAPTERS['tools']}") as running:
        yield running


def generate(server, *arguments):
    return run("generate", "--server", server.address, "--adapter", "tools", "--temperature", 0, *arguments)


def test_it_calls_a_new_tool_and_states_the_result(server):
    tools = [*demo_tools.TOOLS, DEPTH_TOOL]
    messages = [{"role": "user", "content": QUESTION}]
    reply = ask(server, messages, tools=tools, **GREEDY)
    (call,) = reply.tool_calls
    assert (call.name, json.loads(call.arguments)) == ("get_depth", {"lake": "Loch Ness"})
    assert reply.finish_reason == pb.FINISH_REASON_TOOL_CALLS

    messages.append({"role": "assistant", "tool_calls": reply.tool_calls})
    messages.append({"role": "tool", "tool_call_id": call.id, "content": "8127 feet"})
    answer = ask(server, messages, tools=tools, **GREEDY)
    assert "8127" in answer.text
    assert answer.finish_reason == pb.FINISH_REASON_STOP


def test_the_demo_shows_a_call_its_result_and_the_answer(server):
    async def lines():
        async with AsyncClient(server.address) as client:
            responses = demo_tools.answer_with_tools(client, demo.TOOL_QUESTION, "tools", demo.MAX_TOKENS)
            return "".join([response.text async for response in responses]).splitlines()

    call, answer = asyncio.run(lines())
    assert call == "It calls multiply(a=1234, b=5678), which returns 7006652."
    assert "7006652" in answer


@pytest.mark.parametrize(("width", "height"), [(80, 24), (40, 16), (200, 60)])
def test_the_display_fits_the_terminal_however_long_the_answers_are(width, height):
    names = ["", *demo.ADAPTERS]
    questions = dict.fromkeys(names, "Why? " * 30) | {"tools": "[bold]How?"}
    answers = [Answer(name, "鳥 squawk\n" * 400, tokens=96, seconds=1) for name in names[:-1]]
    answers.append(Answer("tools", "Short."))
    console = Console(file=io.StringIO(), width=width, height=height)
    console.print(demo_display.fitted(answers, questions, " (cpu)", console))

    lines = console.file.getvalue().splitlines()
    assert len(lines) == height - 1
    assert max(map(cell_len, lines)) <= width
    assert [line.split()[0] for line in lines if line[:1].isalpha()] == ["base", *demo.ADAPTERS]
    assert "> [bold]How?" in lines
    assert "tools      Short." in lines


def test_in_a_pipe_the_display_is_one_plain_line_for_each_answer(capsys):
    async def ask(adapter):
        yield pb.GenerateResponse(text=f"{adapter} says\n" + "so " * 50, token_ids=[1, 2])

    asyncio.run(demo_display.show_answers({"": "Why?", "json": "Why?"}, ask, note=""))
    question, base, adapter, summary = capsys.readouterr().out.split("\n\n")
    assert (question, base, adapter) == ("> Why?", "base: says" + " so" * 50, "json: json says" + " so" * 50)
    assert summary.startswith("4 tokens in")


def test_it_is_served_the_prompts_that_it_was_trained_on(server):
    oracle = AutoTokenizer.from_pretrained(demo.MODEL)
    oracle.chat_template = Path(demo.ADAPTERS["tools"], "chat_template.jinja").read_text()
    scenes = Scenes(seed=0)
    with Client(server.address) as client:
        for _ in range(20):
            tools, conversations = scenes.draw()
            for conversation in conversations:
                asked = conversation.messages[:-1]
                expected = oracle.apply_chat_template(asked, tools, add_generation_prompt=True, return_dict=False)
                assert client.tokenize(asked, adapter="tools", tools=tools) == expected


def test_generate_prints_a_call_as_a_line_of_json(server, tmp_path):
    file = tmp_path / "tools.json"
    file.write_text(json.dumps([*demo_tools.TOOLS, DEPTH_TOOL]))
    chosen = generate(server, QUESTION, "--tools", file)
    assert chosen.stdout == '{"name": "get_depth", "arguments": {"lake": "Loch Ness"}}\n'
    named = generate(server, QUESTION, "--tools", file, "--tool-choice", "get_time")
    assert named.stdout == '{"name": "get_time", "arguments": {}}\n'


@pytest.mark.parametrize(("text", "cause"), [("[{", "is not JSON"), ("{}", "a list of tools"), ("[1]", "JSON object")])
def test_generate_names_a_bad_file_of_tools(server, tmp_path, text, cause):
    file = tmp_path / "tools.json"
    file.write_text(text)
    done = generate(server, QUESTION, "--tools", file)
    assert done.exit_code == 1
    assert str(file) in done.stderr
    assert cause in done.stderr
