"""`lorakeet chat`, and every command's help."""

import subprocess
import sys

from lorakeet.cli import main
from lorakeet.clients import Client
from tests.support.calls import ask
from tests.support.commands import run

SLOW_MODULES = {"torch", "grpc", "numpy", "pydantic", "transformers", "rich"}


def test_switching_keeps_the_conversation_and_comparing_shows_each(server):
    options = {"temperature": 0, "max_tokens": 5}
    history = [{"role": "user", "content": "one"}]
    first = ask(server, history, **options).text
    history += [{"role": "assistant", "content": first}, {"role": "user", "content": "two"}]
    second = ask(server, history, adapter="r4", **options).text
    history += [{"role": "assistant", "content": second}, {"role": "user", "content": "three"}]
    compared = sum(ask(server, history, adapter=name, **options).usage.generated_tokens for name in ("", "qv"))

    lines = "one\n/adapter missing\n/adapter r4\ntwo\n/adapters\n/compare base qv\nthree\n/quit\nnever\n"
    done = run("chat", "--server", server.address, "--temperature", 0, "--max-tokens", 5, input=lines)
    assert done.exit_code == 0
    for expected in (first, f"r4> {second}", "base qv r17 r4 r4b", "┃ base ", "┃ qv ", f"{compared} tokens in"):
        assert expected.encode() in done.stdout_bytes
    assert "\n┏".encode() in done.stdout_bytes
    assert "NOT_FOUND" in done.stderr


def test_an_adapter_named_base_answers_only_when_it_is_named(server, plain_adapters):
    chat = [{"role": "user", "content": "one"}]
    plain, adapted = (ask(server, chat, adapter=name, temperature=0, max_tokens=5).text for name in ("", "r4"))
    assert plain != adapted

    lines = "one\n/reset\n/adapter base\none\n/adapters\n"
    with Client(server.address) as client:
        client.upload_adapter("base", plain_adapters / "r4")
        try:
            done = run("chat", "--server", server.address, "--temperature", 0, "--max-tokens", 5, input=lines)
        finally:
            client.unload_adapter("base")
    replies = done.stdout_bytes.decode().split("base> ")
    assert replies == ["", f"{plain}\n\n", "", "", f"{adapted}\n\n", "base qv r17 r4 r4b\n", ""]


def test_every_help_has_an_example_and_imports_nothing_slow():
    commands = [[]]
    commands += [[name] for name in main.commands]
    commands += [["adapters", name] for name in main.commands["adapters"].commands]
    for command in commands:
        assert "Example: lorakeet" in run(*command, "--help").output, command

    probe = f"""
import sys
from click.testing import CliRunner
from lorakeet.cli import main
for command in {commands}:
    assert CliRunner().invoke(main, [*command, "--help"]).exit_code == 0
print({SLOW_MODULES} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "set()\n"
