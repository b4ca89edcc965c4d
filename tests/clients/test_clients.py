import asyncio
import inspect
import subprocess
import sys

import pytest

from lorakeet.clients import AsyncClient, Client, GenerateOptions
from lorakeet.protos import inference_pb2 as pb
from tests.support.calls import GREEDY, ask, join, refused


def test_importing_loads_no_torch():
    code = "import sys, lorakeet.clients; sys.exit(bool({'torch', 'numpy', 'transformers'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-P", "-c", code]).returncode == 0


def test_both_clients_take_the_same_arguments():
    def arguments(kind):
        methods = inspect.getmembers(kind, inspect.isfunction)
        return {name: inspect.signature(method).parameters for name, method in methods if name[0] != "_"}

    assert arguments(Client) == arguments(AsyncClient)


def test_every_request_field_is_an_option():
    fields = {
        name for kind in (pb.GenerateRequest, pb.Sampling, pb.Stopping) for name in kind.DESCRIPTOR.fields_by_name
    }
    assert GenerateOptions.__optional_keys__ == fields - {"prompt", "sampling", "stopping"}


def test_misspelt_options_are_errors(server):
    with pytest.raises(TypeError, match="max_token"):
        ask(server, "x", max_token=1)
    with pytest.raises(ValueError, match="name"):
        ask(server, [{"role": "user", "content": "x", "name": "y"}])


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

    assert join(asyncio.run(converse())).text == ask(server, [{"role": "user", "content": "fox"}], **options).text
