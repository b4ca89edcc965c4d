"""The Python client, sync and asyncio."""

import asyncio
import inspect
import subprocess
import sys
from pathlib import Path

import google.protobuf
import grpc
import pytest
import typing_extensions

import lorakeet
from lorakeet.clients import AsyncClient, Client, GenerateOptions, NotFoundError
from lorakeet.protos import inference_pb2 as pb
from tests.support import tiny
from tests.support.calls import GREEDY, ask, join, refused


def test_it_works_with_nothing_but_grpcio_and_protobuf(server, tmp_path):
    (tmp_path / "google").mkdir()
    for package in (lorakeet, grpc, google.protobuf):
        link = tmp_path / package.__name__.replace(".", "/")
        link.symlink_to(Path(package.__file__).parent)
    (tmp_path / "typing_extensions.py").symlink_to(typing_extensions.__file__)  # grpcio needs it.

    code = f"from lorakeet.clients import Client; print(Client({server.address!r}).tokenize([5]))"
    assert subprocess.check_output([sys.executable, "-S", "-c", code], cwd=tmp_path, text=True) == "[5]\n"


def test_failures_have_classes_and_uploads_report_progress(server, plain_adapters):
    with Client(server.address) as client:
        with pytest.raises(NotFoundError):
            client.unload_adapter("missing")
        reports = []
        client.upload_adapter("reported", plain_adapters / "r4", progress=lambda *report: reports.append(report))
        client.unload_adapter("reported")
    assert reports[0][0] < reports[-1][0] == reports[-1][1]


def test_leaving_the_loop_cancels(server):
    async def leave():
        async with AsyncClient(server.address) as client:
            before = (await client.server_info()).generated_tokens
            async for _ in client.generate([5], **GREEDY):
                break
            info = await client.server_info()
            while info.running_requests:
                info = await client.server_info()
            return info.generated_tokens - before

    assert asyncio.run(leave()) < tiny.CONTEXT / 2


def test_both_clients_take_the_same_arguments():
    def arguments(kind):
        methods = inspect.getmembers(kind, inspect.isfunction)
        return {name: inspect.signature(method).parameters for name, method in methods if not name.startswith("_")}

    assert arguments(Client) == arguments(AsyncClient)


def test_every_request_field_is_an_option():
    fields = set()
    for message in (pb.GenerateRequest, pb.Prompt, pb.Chat, pb.Sampling, pb.Stopping):
        fields.update(message.DESCRIPTOR.fields_by_name)
    flat_fields = fields - {"prompt", "messages", "sampling", "stopping"}
    flat_fields -= {field.name for field in pb.Prompt.DESCRIPTOR.oneofs_by_name["input"].fields}
    assert GenerateOptions.__optional_keys__ == flat_fields - {"required_tool"}  # tool_choice sets that.


def test_misspelt_options_are_errors(server):
    with pytest.raises(TypeError, match="max_token"):
        ask(server, "x", max_token=1)
    with pytest.raises(ValueError, match="nmae"):
        ask(server, [{"role": "user", "content": "x", "nmae": "y"}])


def test_asyncio(server, plain_adapters):
    options = {"adapter": "qv", "max_tokens": 9, **GREEDY}

    async def converse():
        async with AsyncClient(server.address) as client:
            assert await client.detokenize(await client.tokenize("fox")) == "<s>fox"
            uploaded = await client.upload_adapter("async", plain_adapters / "r4")
            assert uploaded.name in [adapter.name for adapter in await client.list_adapters()]
            await client.unload_adapter("async")
            with refused("NOT_FOUND"):
                await anext(client.chat("fox", adapter="async"))
            return [response async for response in client.chat("fox", **options)]

    answer = join(asyncio.run(converse()))
    expected = ask(server, [{"role": "user", "content": "fox"}], **options)
    assert answer.text == expected.text
